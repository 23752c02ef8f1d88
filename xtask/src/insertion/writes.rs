//! Notices writes to a process's memory. An insertion is a short part of memprofd's run, and it
//! begins with such a write.

use std::ffi::CString;
use std::io;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::time::Duration;

use anyhow::{Result, ensure};

pub struct Writes(OwnedFd);

impl Writes {
    pub fn watch(pid: u32) -> Result<Self> {
        // SAFETY: it takes no pointer.
        let inotify = unsafe { libc::inotify_init1(libc::IN_CLOEXEC) };
        ensure!(inotify >= 0, "inotify: {}", io::Error::last_os_error());
        // SAFETY: the descriptor is new, and nothing else owns it.
        let writes = Self(unsafe { OwnedFd::from_raw_fd(inotify) });
        let path = CString::new(format!("/proc/{pid}/mem"))?;
        // SAFETY: the path is a C string that outlives the call.
        let watch = unsafe { libc::inotify_add_watch(inotify, path.as_ptr(), libc::IN_MODIFY) };
        ensure!(watch >= 0, "cannot watch {path:?}: {}", io::Error::last_os_error());
        Ok(writes)
    }

    /// Whether there has been a write, or one comes within `wait`.
    pub fn have_begun(&self, wait: Duration) -> bool {
        let mut wanted = libc::pollfd { fd: self.0.as_raw_fd(), events: libc::POLLIN, revents: 0 };
        // SAFETY: the pointer is to one local entry.
        unsafe { libc::poll(&mut wanted, 1, wait.as_millis() as i32) > 0 }
    }
}
