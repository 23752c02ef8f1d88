//! Lets only one memprofd clear a process's accessed bits, since two would hide accesses from each other.
//!
//! The lock is on one byte of the shim's file, which every reader of the process can open, in any
//! namespace. It cannot be opened for writing, so a reader takes a shared lock and looks for another.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;

use nix::fcntl::{FcntlArg, fcntl};

/// The lock lasts while the result is open. Gives `None` if another reader has it.
pub fn take(shim: &File, key: u64) -> io::Result<Option<File>> {
    let own = File::open(format!("/proc/self/fd/{}", shim.as_raw_fd()))?;
    let request = |kind: i32| libc::flock {
        l_type: kind as i16,
        l_whence: libc::SEEK_SET as i16,
        l_start: (key >> 2) as i64,
        l_len: 1,
        l_pid: 0,
    };
    fcntl(&own, FcntlArg::F_OFD_SETLK(&request(libc::F_RDLCK)))?;
    let mut other = request(libc::F_WRLCK);
    fcntl(&own, FcntlArg::F_OFD_GETLK(&mut other))?;
    Ok((other.l_type == libc::F_UNLCK as i16).then_some(own))
}
