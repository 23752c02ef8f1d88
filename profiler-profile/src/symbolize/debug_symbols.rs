//! Finds the debug file that holds a stripped file's symbol table, so that its allocator can be
//! probed. Unlike the symbolizer's search, it maps no file and asks no server.

use std::ffi::{CStr, OsStr};
use std::fs::File;
use std::io::{self, Read};
use std::iter::once_with;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use nix::fcntl::OFlag;

use super::rooted;
use super::search::{SYSTEM_DEBUG_DIR, build_id_path, list, mirrored};
use crate::elf::ElfFile;
use crate::file::reopen;

/// The user's folders are listed again at most this often.
const LISTING_AGE: Duration = Duration::from_secs(60);

/// A larger file without a build id is not read for its CRC.
const MAX_CRC_BYTES: u64 = 2 << 30;
const MAX_LINK_BYTES: u64 = 4096;

/// The ELF files in the user's folders, with their build ids.
type Listing = Arc<Vec<(PathBuf, Vec<u8>)>>;

#[derive(Clone, Debug, Default)]
pub struct DebugSymbols {
    debug_dirs: Vec<PathBuf>,
    listing: Arc<Mutex<Option<(Instant, Listing)>>>,
}

impl DebugSymbols {
    pub fn new(debug_dirs: Vec<PathBuf>) -> Self {
        let debug_dirs = debug_dirs.iter().filter_map(|it| std::path::absolute(it).ok()).collect();
        Self { debug_dirs, listing: Arc::default() }
    }

    /// `stripped` is at `path` inside `root`.
    pub fn find(&self, stripped: &ElfFile, root: &File, path: &Path) -> Option<ElfFile> {
        let (own_root, id, link) =
            (&File::open("/").ok()?, &stripped.build_id, debug_link(stripped));
        let (system, mut places) = (Path::new(SYSTEM_DEBUG_DIR), Vec::new());
        if let Some(name) = build_id_path(id) {
            let named = self.debug_dirs.iter().map(|folder| (own_root, folder.as_path()));
            let folders = named.chain([(root, system), (own_root, system)]);
            places.extend(folders.map(|(root, folder)| (root, folder.join(&name))));
        }
        if let Some(((name, _), folder)) = link.as_ref().zip(path.parent()) {
            let folders = [folder.to_owned(), folder.join(".debug"), mirrored(folder)];
            places.extend(folders.map(|folder| (root, folder.join(name))));
        }
        let is_wanted = |(path, other): &&(PathBuf, Vec<u8>)| match id.is_empty() {
            true => link.as_ref().is_some_and(|(name, _)| path.file_name() == name.file_name()),
            false => other == id,
        };
        let listed = once_with(|| {
            let listing = self.listing(own_root);
            Vec::from_iter(listing.iter().filter(is_wanted).map(|it| (own_root, it.0.clone())))
        });
        let candidates = places.into_iter().chain(listed.flatten());
        candidates.filter_map(|(root, path)| open(root, &path)).find(|debug| {
            let is_same_build = || match build_id(debug) {
                other if !other.is_empty() && !id.is_empty() => other == *id,
                _ => link.as_ref().is_some_and(|&(_, wanted)| crc(debug) == Some(wanted)),
            };
            is_trusted(debug, stripped)
                && debug.section(".symtab").is_some()
                && debug.addresses_of(".text") == stripped.addresses_of(".text")
                && is_same_build()
        })
    }

    fn listing(&self, own_root: &File) -> Listing {
        let mut cached = self.listing.lock().unwrap();
        cached.take_if(|(listed, _)| listed.elapsed() > LISTING_AGE);
        let with_id = |path: PathBuf| Some((path.clone(), build_id(&open(own_root, &path)?)));
        let read = || Arc::new(list(&self.debug_dirs).into_iter().filter_map(with_id).collect());
        Arc::clone(&cached.get_or_insert_with(|| (Instant::now(), read())).1)
    }
}

fn open(root: &File, path: &Path) -> Option<ElfFile> {
    ElfFile::read(rooted::open(root, path, OFlag::empty())?).ok()
}

/// The symbols decide where breakpoints go in every user's process. So they must come from someone
/// who could have changed the code itself.
fn is_trusted(debug: &ElfFile, stripped: &ElfFile) -> bool {
    let (Ok(debug), Ok(stripped)) = (debug.file.metadata(), stripped.file.metadata()) else {
        return false;
    };
    [0, stripped.uid()].contains(&debug.uid()) && debug.mode() & libc::S_IWOTH == 0
}

/// A debug file may keep the program headers of the original, so this reads the section.
fn build_id(debug: &ElfFile) -> Vec<u8> {
    const NOTE_HEADER_BYTES: usize = 16;
    let note = small_section(debug, ".note.gnu.build-id");
    note.and_then(|it| Some(it.get(NOTE_HEADER_BYTES..)?.to_vec()))
        .unwrap_or(debug.build_id.clone())
}

/// The name and the CRC of the debug file.
fn debug_link(stripped: &ElfFile) -> Option<(PathBuf, u32)> {
    let link = small_section(stripped, ".gnu_debuglink")?;
    let name = OsStr::from_bytes(CStr::from_bytes_until_nul(&link).ok()?.to_bytes());
    Some((name.into(), u32::from_le_bytes(*link.last_chunk()?)))
}

fn small_section(elf: &ElfFile, name: &str) -> Option<Vec<u8>> {
    elf.bytes(elf.section(name).filter(|it| it.size <= MAX_LINK_BYTES)?).ok()
}

fn crc(debug: &ElfFile) -> Option<u32> {
    (debug.file.metadata().ok()?.len() <= MAX_CRC_BYTES).then_some(())?;
    let mut reader = flate2::CrcReader::new(reopen(&debug.file).ok()?.take(MAX_CRC_BYTES));
    io::copy(&mut reader, &mut io::sink()).ok()?;
    Some(reader.crc().sum())
}
