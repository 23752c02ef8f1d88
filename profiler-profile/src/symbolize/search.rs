//! Finds a module's separate debug files. A file is used only if its id or CRC matches.

use std::cell::OnceCell;
use std::collections::VecDeque;
use std::ffi::OsStr;
use std::fs::{self, File};
use std::iter::once_with;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use nix::fcntl::OFlag;

use super::elf::{Elf, Link};
use super::{WorkerOptions, debuginfod, rooted};
use crate::file::descriptor_path;
use crate::snapshot::Module;

pub(super) const SYSTEM_DEBUG_DIR: &str = "/usr/lib/debug";
/// The limit on directory entries to scan for debug files that are not stored by build id.
const MAX_LISTED: usize = 20_000;

/// A file, with the root and path against which its links are resolved.
pub struct FoundFile {
    pub elf: Elf,
    root: Arc<File>,
    path: PathBuf,
}

pub struct Search<'a> {
    module: &'a Module,
    options: &'a WorkerOptions,
    /// Every path that the target controls is resolved inside this directory.
    target_root: Arc<File>,
    own_root: Arc<File>,
    listing: OnceCell<Vec<PathBuf>>,
}

impl<'a> Search<'a> {
    pub fn new(
        module: &'a Module,
        target_root: Option<Arc<File>>,
        options: &'a WorkerOptions,
    ) -> std::io::Result<Self> {
        let own_root = Arc::new(File::open("/")?);
        let target_root = target_root.unwrap_or_else(|| own_root.clone());
        Ok(Self { module, options, target_root, own_root, listing: OnceCell::new() })
    }

    /// The module's own file, which is already open.
    pub fn mapped(&self, elf: Elf) -> FoundFile {
        FoundFile { elf, root: self.target_root.clone(), path: self.module.path.clone() }
    }

    /// The module's own file, if it is still at its recorded path.
    pub fn recorded(&self) -> Option<FoundFile> {
        self.in_target(&self.module.path).filter(|found| self.has_build_id(found))
    }

    /// The first file with the module's DWARF, or else the first with its symbol table.
    pub fn debug_file(&self, own: Option<&Elf>) -> Option<FoundFile> {
        let id = &self.module.build_id;
        let link = own.and_then(Elf::debug_link);
        let by_link = link.into_iter().flat_map(|(name, crc)| {
            // Comparing build ids avoids reading the whole file for its CRC.
            self.by_debug_link(name).filter(move |found| match found.elf.build_id() {
                Some(other) if !id.is_empty() => other == id,
                _ => found.elf.crc() == crc,
            })
        });
        let laid_out = self.by_build_id(id).filter(|found| self.has_build_id(found));
        let anywhere = self.fallbacks(id).filter(|found| self.has_build_id(found));

        let mut with_symbols = None;
        for found in laid_out.chain(by_link).chain(anywhere) {
            if found.elf.has_debug_info() {
                return Some(found);
            }
            with_symbols = with_symbols.or(found.elf.has_section(".symtab").then_some(found));
        }
        with_symbols
    }

    /// The supplementary file that dwz made for `from`.
    pub fn supplement(&self, from: &FoundFile, (name, id): Link) -> Option<FoundFile> {
        let by_name = once_with(|| open(&from.root, &from.real_folder()?.join(path_of(name))));
        let mut candidates =
            by_name.flatten().chain(self.by_build_id(id)).chain(self.fallbacks(id));
        candidates.find(|found| found.elf.is_supplement(id))
    }

    /// The `.dwp` files that may hold the module's split units.
    pub fn packages(&self) -> impl Iterator<Item = FoundFile> {
        let beside = self.module.path.with_added_extension("dwp");
        let in_target =
            [mirrored(&beside), beside].into_iter().filter_map(|it| self.in_target(&it));
        in_target.chain(self.listed(|path| path.extension().is_some_and(|it| it == "dwp")))
    }

    /// The files that may be the `.dwo` that a compiler wrote to `name` while it was in `folder`.
    pub fn split_files(&self, folder: &[u8], name: &[u8]) -> impl Iterator<Item = FoundFile> {
        let written = self.module_folder().join(path_of(folder)).join(path_of(name));
        let file_name = written.file_name().unwrap_or_default().to_owned();
        let beside = self.module_folder().join(&file_name);
        let in_target = [written, beside].into_iter().filter_map(|it| self.in_target(&it));
        in_target.chain(self.listed(move |path| path.file_name() == Some(&file_name)))
    }

    /// Build ids are globally unique, so our own root is searched for a container's modules too.
    fn by_build_id(&self, id: &[u8]) -> impl Iterator<Item = FoundFile> {
        let name = build_id_path(id);
        let system = Path::new(SYSTEM_DEBUG_DIR);
        let named = self.options.debug_dirs.iter().map(|folder| (&self.own_root, folder.as_path()));
        let places = named.chain([(&self.target_root, system), (&self.own_root, system)]);
        places.filter_map(move |(root, folder)| open(root, &folder.join(name.as_ref()?)))
    }

    fn by_debug_link(&self, name: &[u8]) -> impl Iterator<Item = FoundFile> {
        let (folder, name) = (self.module_folder(), path_of(name));
        let folders = [folder.to_owned(), folder.join(".debug"), mirrored(folder)];
        let in_target = folders.into_iter().filter_map(move |it| self.in_target(&it.join(name)));
        in_target.chain(self.listed(move |path| path.file_name() == name.file_name()))
    }

    /// Every file in the debug directories, and then what a debuginfod server has for `id`.
    fn fallbacks(&self, id: &[u8]) -> impl Iterator<Item = FoundFile> {
        let fetched = once_with(move || {
            let path = debuginfod::fetch(self.options.debuginfod_urls.as_deref()?, id)?;
            open(&self.own_root, &path)
        });
        let found = (!id.is_empty()).then(|| self.listed(|_| true).chain(fetched.flatten()));
        found.into_iter().flatten()
    }

    fn listed(&self, is_wanted: impl Fn(&Path) -> bool) -> impl Iterator<Item = FoundFile> {
        let paths = once_with(|| self.listing.get_or_init(|| list(&self.options.debug_dirs)));
        paths.flatten().filter(move |it| is_wanted(it)).filter_map(|it| open(&self.own_root, it))
    }

    fn in_target(&self, path: &Path) -> Option<FoundFile> {
        open(&self.target_root, path)
    }

    fn has_build_id(&self, found: &FoundFile) -> bool {
        found.elf.build_id().is_some_and(|id| !id.is_empty() && id == self.module.build_id)
    }

    fn module_folder(&self) -> &Path {
        self.module.path.parent().unwrap_or("/".as_ref())
    }
}

impl FoundFile {
    /// The file's directory inside its root, with symbolic links resolved. Distributions put such
    /// links into `.build-id`, and dwz's relative paths start from the real file.
    fn real_folder(&self) -> Option<PathBuf> {
        let real = || {
            let root = fs::read_link(descriptor_path(&self.root)).ok()?;
            Some(Path::new("/").join(fs::read_link(self.elf.path()).ok()?.strip_prefix(root).ok()?))
        };
        Some(real().as_ref().unwrap_or(&self.path).parent()?.to_owned())
    }
}

fn open(root: &Arc<File>, path: &Path) -> Option<FoundFile> {
    let elf = Elf::map(Arc::new(rooted::open(root, path, OFlag::empty())?)).ok()?;
    Some(FoundFile { elf, root: root.clone(), path: path.to_owned() })
}

/// Lists files breadth first. Skips `.build-id` and does not follow symbolic links to directories.
pub(super) fn list(tops: &[PathBuf]) -> Vec<PathBuf> {
    let (mut folders, mut files) = (VecDeque::from(tops.to_vec()), vec![]);
    let mut remaining = MAX_LISTED;
    while let Some(folder) = folders.pop_front() {
        for entry in fs::read_dir(&folder).into_iter().flatten().flatten().take(remaining) {
            remaining -= 1;
            if !entry.file_type().is_ok_and(|kind| kind.is_dir()) {
                files.push(entry.path());
            } else if entry.file_name() != ".build-id" || !tops.contains(&folder) {
                folders.push_back(entry.path());
            }
        }
    }
    files
}

/// Where a debug folder keeps the file with this build id. `None` for an empty id.
pub(super) fn build_id_path(id: &[u8]) -> Option<PathBuf> {
    let (first, rest) = id.split_first()?;
    Some(format!(".build-id/{first:02x}/{}.debug", hex::encode(rest)).into())
}

pub(super) fn mirrored(path: &Path) -> PathBuf {
    Path::new(SYSTEM_DEBUG_DIR).join(path.strip_prefix("/").unwrap_or(path))
}

fn path_of(bytes: &[u8]) -> &Path {
    OsStr::from_bytes(bytes).as_ref()
}
