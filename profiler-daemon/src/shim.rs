//! The preload library, which is part of this binary.

use std::ffi::{OsStr, OsString};
use std::fs::{self, Permissions};
use std::io::Write;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use nix::sys::statvfs::{FsFlags, statvfs};

use profiler_profile::export::write_atomically;

pub const SYSTEM_FOLDER: &str = "/var/lib/memprofd-shim";

/// One of the shim's two builds.
pub struct Library {
    name: &'static str,
    bytes: &'static [u8],
}

macro_rules! library {
    ($name:literal) => {
        Library { name: $name, bytes: include_bytes!(concat!(env!("OUT_DIR"), "/", $name)) }
    };
}

pub static PLAIN: Library = library!("libmemprofd_shim.so");
pub static WITH_PAGES: Library = library!("libmemprofd_shim_pages.so");

/// The third build, which `attach --insert` puts into a running process.
pub static SAMPLER: &[u8] = &ALIGNED.0;

#[repr(C, align(8))]
struct Aligned<T: ?Sized>(T);

static ALIGNED: &Aligned<[u8]> =
    &Aligned(*include_bytes!(concat!(env!("OUT_DIR"), "/libmemprofd_sampler.so")));

impl Library {
    pub fn path_in(&self, folder: &Path) -> Result<PathBuf> {
        let path = std::path::absolute(folder)?.join(self.name);
        let is_plain = path.as_os_str().as_bytes().iter().all(|byte| !b" \t\n:$".contains(byte));
        ensure!(
            is_plain,
            "LD_PRELOAD cannot name {path:?}; choose a --shim-dir without spaces, colons or $"
        );
        Ok(path)
    }

    /// Stores the library where every user can load it. Running processes keep the version they loaded.
    pub fn store(&self, folder: &Path) -> Result<PathBuf> {
        let path = self.path_in(folder)?;
        if fs::read(&path).ok().as_deref() != Some(self.bytes) {
            let store = || {
                if !folder.exists() {
                    fs::create_dir_all(folder)?;
                    fs::set_permissions(folder, Permissions::from_mode(0o755))?;
                }
                write_world_readable(&path, self.bytes)
            };
            store().with_context(|| {
                format!("cannot store the shim in {folder:?}; use sudo, or another --shim-dir")
            })?;
        }
        let is_loadable = !statvfs(&path)?.flags().contains(FsFlags::ST_NOEXEC);
        ensure!(is_loadable, "{folder:?} is mounted noexec; choose another --shim-dir");
        Ok(path)
    }

    /// Stores the library in the first place that will do. It stays there, since a process that outlives
    /// `record` passes `LD_PRELOAD` on.
    pub fn store_anywhere(&self) -> Result<PathBuf> {
        let user = nix::unistd::geteuid().as_raw();
        let in_temporary = || {
            let folder = std::env::temp_dir().join(format!("memprofd-shim-{user}"));
            let _may_exist = fs::create_dir(&folder);
            // Another user may have made it, to have us load a library of theirs.
            let is_own =
                fs::symlink_metadata(&folder).is_ok_and(|it| it.is_dir() && it.uid() == user);
            ensure!(is_own, "{folder:?} cannot be made, or is not your own folder");
            fs::set_permissions(&folder, Permissions::from_mode(0o755))?;
            self.store(&folder)
        };
        let in_home = || {
            self.store(&std::env::home_dir().context("there is no home")?.join(".cache/memprofd"))
        };
        let stored = self.store(SYSTEM_FOLDER.as_ref()).or_else(|_| in_temporary());
        stored
            .or_else(|error| in_home().or(Err(error)))
            .context("found no place for the shim; name one with --shim-dir")
    }
}

pub(crate) fn write_world_readable(path: &Path, contents: &[u8]) -> Result<()> {
    write_atomically(path, |out| {
        out.get_ref().set_permissions(Permissions::from_mode(0o644))?;
        out.write_all(contents)
    })
}

/// A value for `LD_PRELOAD`. The shim must come before any allocator.
pub fn in_front_of(library: &Path, preloads: &OsStr) -> OsString {
    let others = preloads.as_bytes().split(|byte| b" :".contains(byte)).map(OsStr::from_bytes);
    let is_shim =
        |path: &OsStr| [&PLAIN, &WITH_PAGES].iter().any(|it| Path::new(path).ends_with(it.name));
    let others = others.filter(|it| !it.is_empty() && !is_shim(it));
    Vec::from_iter([library.as_os_str()].into_iter().chain(others)).join(":".as_ref())
}
