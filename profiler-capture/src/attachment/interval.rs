//! Sets the shim's interval between samples, and asks it for a ring, without writing to the process.
//!
//! The shim has semaphores for that, each with USDT probes that never run. The kernel raises
//! a semaphore for each of those that is attached, and lowers it again when memprofd leaves or dies.

use std::fs::File;

use nix::fcntl::{FcntlArg, fcntl};
use profiler_profile::file::reopen;

use crate::allocators::{ProbePoints, ProbeSite};
use crate::governor::shim_default;
use crate::process::{self, MappedFile};

/// Gives the least interval that the shim has from `bytes` up, and the probes that set it.
pub(super) fn probes_for(shim: &ProbePoints, bytes: u64) -> (u64, &[ProbeSite]) {
    let default = shim_default(shim.page_table.is_some());
    let wanted = if bytes == 0 { default } else { bytes.next_power_of_two() }.ilog2();
    let doublings = (wanted.saturating_sub(default.ilog2()) as usize).min(shim.wider.len());
    let halvings = (default.ilog2().saturating_sub(wanted) as usize).min(shim.narrower.len());
    let probes = if doublings > 0 { &shim.wider[..doublings] } else { &shim.narrower[..halvings] };
    (default << doublings >> halvings, probes)
}

/// A reader's claim to a process's ring, which can serve only one. A semaphore does not count the readers
/// of a probe, so they see each other by a lock on the shim's file, at an offset that names the process.
pub(super) struct RingClaim {
    _lock: Option<File>,
    is_alone: bool,
}

impl RingClaim {
    pub fn take(pid: u32, shim: &MappedFile) -> Self {
        let take = || {
            let (file, start_ticks) =
                (reopen(&shim.elf.file).ok()?, process::stat(pid).ok()?.starttime);
            let l_start = (start_ticks << 22 | u64::from(*process::pids_of(pid).last()?)) as i64;
            let lock = |kind: i32| libc::flock {
                l_type: kind as i16,
                l_whence: 0,
                l_start,
                l_len: 1,
                l_pid: 0,
            };
            let mut other = lock(libc::F_WRLCK);
            fcntl(&file, FcntlArg::F_OFD_SETLK(&lock(libc::F_RDLCK))).ok()?;
            fcntl(&file, FcntlArg::F_OFD_GETLK(&mut other)).ok()?;
            Some((file, i32::from(other.l_type) == libc::F_UNLCK))
        };
        let (_lock, is_alone) = take().unzip();
        Self { _lock, is_alone: is_alone == Some(true) }
    }

    /// The probes that ask for the ring, or that keep the shim from using another reader's.
    pub fn probes<'a>(&self, pid: u32, shim: &'a ProbePoints) -> &'a [ProbeSite] {
        let (request, veto) = shim.ring_request.split_at_checked(1).unwrap_or_default();
        // A seccomp filter might kill the process for the calls that make a ring. In another time
        // namespace, its records would have other times than its hits.
        let may_make_one = !process::has_seccomp(pid) && process::shares_namespace(pid, "time");
        if self.is_alone && may_make_one { request } else { veto }
    }
}
