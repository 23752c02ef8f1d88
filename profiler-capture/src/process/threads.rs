//! A process's threads. The main thread may exit while the others go on, and its entries in `/proc`
//! then show no memory, executable or root.

use std::time::Duration;
use std::{fs, io};

use procfs::FromRead;
use procfs::process::{Schedstat, Stat, StatFlags};

use super::{Status, cpu_ns, numbers_in, thread_path};

/// The ids of a process's threads, oldest first, without a main thread that has exited.
pub fn threads(pid: u32) -> Vec<u32> {
    let mut all = listed(pid);
    all.retain(|&thread| thread != pid || is_live(pid, pid));
    all
}

fn listed(pid: u32) -> Vec<u32> {
    numbers_in(&thread_path(pid, "task"))
}

/// Whether a thread still has its process's memory.
pub fn is_live(pid: u32, thread: u32) -> bool {
    let exe = fs::read_link(thread_path(pid, &format!("task/{thread}/exe")));
    !exe.is_err_and(|it| {
        it.kind() == io::ErrorKind::NotFound || it.raw_os_error() == Some(libc::ESRCH)
    })
}

/// The oldest thread that has not exited, or `pid` if there is none.
pub fn live_thread(pid: u32) -> u32 {
    match is_live(pid, pid) {
        true => pid,
        false => listed(pid).into_iter().find(|&it| is_live(pid, it)).unwrap_or(pid),
    }
}

/// Whether the process goes on after `thread` has exited. When a whole process ends, the kernel kills
/// every thread but the one that has asked for that.
pub fn outlives(pid: u32, thread: u32) -> bool {
    let has_survivor = || {
        for other in listed(pid) {
            let Ok(stat) = Stat::from_file(thread_path(pid, &format!("task/{other}/stat"))) else {
                continue;
            };
            let flags = StatFlags::from_bits_truncate(stat.flags);
            if flags.contains(StatFlags::PF_SIGNALED) || stat.signal >> (libc::SIGKILL - 1) & 1 != 0
            {
                return false;
            }
            if other != thread && !flags.contains(StatFlags::PF_EXITING) {
                return true;
            }
        }
        false
    };
    // A thread may take its signal between the kernel's reading of the two fields.
    has_survivor() && has_survivor()
}

/// The seccomp mode of each thread that has not exited. It is 0 on a kernel without seccomp.
pub fn seccomp_modes(pid: u32) -> io::Result<Vec<u32>> {
    let mut modes = Vec::new();
    for thread in threads(pid) {
        match fs::read(thread_path(pid, &format!("task/{thread}/status"))) {
            Ok(bytes) => {
                let status = Status(String::from_utf8_lossy(&bytes).into_owned());
                modes.push(status.numbers("Seccomp:").next().unwrap_or(0));
            }
            Err(_) if !is_live(pid, thread) => {}
            Err(error) => return Err(error),
        }
    }
    Ok(modes)
}

/// The CPU time of all threads, past and present. `None` once the process has been reaped.
pub fn cpu_time(pid: u32) -> Option<Duration> {
    Some(Duration::from_nanos(cpu_ns(pid))).filter(|it| !it.is_zero())
}

/// Each thread's id, with the scheduler's totals.
pub(super) fn schedstats(pid: u32) -> impl Iterator<Item = (u32, Schedstat)> {
    threads(pid).into_iter().filter_map(move |thread| {
        let path = thread_path(pid, &format!("task/{thread}/schedstat"));
        Some((thread, Schedstat::from_file(path).ok()?))
    })
}

/// The least and the most CPU time that the threads which have exited can have had. The others run
/// on while they are read. `None` once they all have exited.
pub fn exited_cpu_time(pid: u32) -> Option<[Duration; 2]> {
    let before = cpu_time(pid)?;
    let live = Duration::from_nanos(schedstats(pid).map(|(_, it)| it.sum_exec_runtime).sum());
    let totals = [before, cpu_time(pid)?];
    is_live(pid, live_thread(pid)).then(|| totals.map(|total| total.saturating_sub(live)))
}
