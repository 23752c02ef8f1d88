//! Measures how much of their resident memory the processes of one series share.
//!
//! The kernel walks a process's page tables to answer, and keeps it from mapping memory meanwhile.
//! So this has a thread of its own, takes its time, and leaves out very large processes.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use procfs::FromRead;
use procfs::process::SmapsRollup;
use profiler_capture::process;
use profiler_profile::os;

use super::Registry;

/// The walk of a larger process could hold it up for longer than its budget's burst.
const MAX_WALKED_BYTES: u64 = 4 << 30;

const READ_EVERY: Duration = Duration::from_secs(10);
/// In a large group, each process is a small part of the sum, and so is read more rarely.
const READ_EVERY_FOR_EACH: Duration = Duration::from_millis(400);
const PAUSE: Duration = Duration::from_secs(1);

/// The reading takes one part in this many of a CPU, and may run ahead by the burst.
const REST_FACTOR: u32 = 1000;
const BURST: Duration = Duration::from_millis(200);

/// The resident bytes of a process that count for other processes.
#[derive(Clone, Copy)]
pub(super) struct Shared {
    bytes: u64,
    /// The resident bytes at that time.
    resident: u64,
    read: Instant,
}

pub fn start(registry: &Arc<Mutex<Registry>>) -> std::io::Result<()> {
    let registry = Arc::clone(registry);
    let run = move || {
        let mut paid_at = Instant::now();
        loop {
            let due = registry.lock().unwrap().due_for_sharing();
            for pid in due {
                let start = os::thread_cpu_time();
                let (bytes, read) = (shared_bytes(pid).unwrap_or(0), Instant::now());
                registry.lock().unwrap().processes.entry(pid).and_modify(|it| {
                    it.shared = Some(Shared { bytes, resident: it.memory.resident, read })
                });
                paid_at = paid_at.max(read) + REST_FACTOR * (os::thread_cpu_time() - start);
                std::thread::sleep((paid_at - read).saturating_sub(REST_FACTOR * BURST));
            }
            std::thread::sleep(PAUSE);
        }
    };
    std::thread::Builder::new().name("sharing".into()).spawn(run).map(drop)
}

fn shared_bytes(pid: u32) -> Option<u64> {
    let rollup = SmapsRollup::from_file(process::proc_path(pid, "smaps_rollup")).ok()?;
    let sizes = &rollup.memory_map_rollup.0.first()?.extension.map;
    Some(sizes.get("Rss")?.saturating_sub(*sizes.get("Pss")?))
}

impl Registry {
    /// The processes that share a series with others, longest unread first.
    fn due_for_sharing(&self) -> Vec<u32> {
        let groups = (0..self.groupings.len()).flat_map(|it| self.members(it).into_values());
        let mut due = Vec::new();
        for group in groups.filter(|group| group.len() > 1) {
            let period = READ_EVERY.max(READ_EVERY_FOR_EACH * group.len() as u32);
            let is_due = |it: &&super::Process| {
                // Its shared bytes say little once its size has changed.
                let period = |read: Shared| {
                    if read.resident == it.memory.resident { period } else { READ_EVERY }
                };
                it.memory.resident <= MAX_WALKED_BYTES
                    && it.shared.is_none_or(|shared| shared.read.elapsed() >= period(shared))
            };
            due.extend(
                group.into_iter().filter(is_due).map(|it| (it.shared.map(|it| it.read), it.pid)),
            );
        }
        due.sort();
        due.dedup();
        due.into_iter().map(|(_, pid)| pid).collect()
    }
}

/// The resident memory of one series' processes, with each page counted once.
pub(super) fn resident_bytes(processes: &[&super::Process]) -> u64 {
    let (mut sum, mut largest, mut largest_files) = (0, 0, 0);
    for process in processes {
        let process::Memory { resident, anonymous, .. } = process.memory;
        largest = largest.max(resident);
        if resident > MAX_WALKED_BYTES {
            sum += anonymous;
            largest_files = largest_files.max(resident - anonymous);
        } else {
            // One that has not been read yet is new, and a new child shares nearly all its pages.
            sum += process.shared.map_or(0, |it| resident.saturating_sub(it.bytes));
        }
    }
    // The proportional shares leave out what is shared with other programs, such as libc.
    largest.max(sum + largest_files)
}
