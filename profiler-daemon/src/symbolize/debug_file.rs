//! Finds a module's separate debug file, where gdb would.

use std::ffi::OsStr;
use std::fs::File;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::Arc;

use super::elf::Elf;
use crate::snapshot::Module;

const DEBUG_DIR: &str = "/usr/lib/debug";

/// Looks in the target's root first. A build id means the same everywhere, so ours comes last.
pub fn find(module: &Module, elf: &Elf, target_root: Option<&File>) -> Option<Elf> {
    let own_root = File::open("/").ok()?;
    let root = target_root.unwrap_or(&own_root);
    by_build_id(elf, root)
        .or_else(|| by_debug_link(module, elf, root))
        .or_else(|| by_build_id(elf, &own_root))
}

fn by_build_id(elf: &Elf, root: &File) -> Option<Elf> {
    let id = elf.build_id()?;
    let (first, rest) = id.split_first()?;
    let path = format!("{DEBUG_DIR}/.build-id/{first:02x}/{}.debug", hex::encode(rest));
    open_debug_file(root, path.as_ref()).filter(|found| found.build_id() == Some(id))
}

fn by_debug_link(module: &Module, elf: &Elf, root: &File) -> Option<Elf> {
    let (name, crc) = elf.debug_link()?;
    let folder = module.path.parent()?;
    let mirror = Path::new(DEBUG_DIR).join(folder.strip_prefix("/").unwrap_or(folder));
    [folder, &folder.join(".debug"), &mirror]
        .into_iter()
        .filter_map(|folder| open_debug_file(root, &folder.join(OsStr::from_bytes(name))))
        .find(|found| match (elf.build_id(), found.build_id()) {
            // Equal ids spare reading the whole file.
            (Some(wanted), Some(id)) => wanted == id,
            _ => crc32(found.bytes()) == crc,
        })
}

/// Opens a path that the target chose: no `..` or symbolic link leads out of `root`.
fn open_debug_file(root: &File, path: &Path) -> Option<Elf> {
    let file = super::rooted::open(root, path)?;
    Elf::map(Arc::new(file)).ok().filter(Elf::has_debug_info)
}

fn crc32(bytes: &[u8]) -> u32 {
    let mut crc = flate2::Crc::new();
    crc.update(bytes);
    crc.sum()
}
