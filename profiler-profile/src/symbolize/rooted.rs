//! Opens paths that a target controls, confined to its root directory.

use std::fs::File;
use std::path::Path;
use std::sync::Once;

use nix::errno::Errno;
use nix::fcntl::{OFlag, OpenHow, ResolveFlag, openat2};

use crate::file::reopen;

static FORBIDDEN: Once = Once::new();

/// Opens a regular file, with `flags` added. No `..` or symbolic link leads out of `root`.
pub fn open(root: &File, path: &Path, flags: OFlag) -> Option<File> {
    // O_PATH opens nothing yet, so a FIFO cannot block and a device is not touched.
    let how = OpenHow::new()
        .flags(flags | OFlag::O_PATH | OFlag::O_CLOEXEC)
        .resolve(ResolveFlag::RESOLVE_IN_ROOT | ResolveFlag::RESOLVE_NO_MAGICLINKS);
    let handle = openat2(root, path, how).inspect_err(|&error| {
        if error == Errno::ENOSYS {
            FORBIDDEN.call_once(|| {
                log::warn!(
                    "no debug file can be opened: openat2 is forbidden, as by RestrictSUIDSGID=yes"
                );
            });
        }
    });
    let handle = File::from(handle.ok()?);
    handle.metadata().ok()?.is_file().then_some(())?;
    // Without O_NONBLOCK, the owner could hold us up with a lease.
    reopen(&handle).ok()
}
