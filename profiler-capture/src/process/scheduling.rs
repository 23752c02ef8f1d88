//! How the scheduler has treated a process: for how long it ran and waited, and how often it switched.

use std::time::Duration;

use rustc_hash::FxHashMap;

use super::threads::schedstats;

/// What has happened between two readings, to the threads that have not exited.
#[derive(Clone, Copy, Debug, Default)]
pub struct Scheduling {
    pub ran: Duration,
    /// For a CPU or for their cgroup's next period.
    pub waited: Duration,
    pub switches: u64,
}

/// Each thread's totals at the latest reading.
#[derive(Default)]
pub struct SchedulingReader(FxHashMap<u32, Scheduling>);

impl SchedulingReader {
    /// The first reading covers the threads' whole lives.
    pub fn read(&mut self, pid: u32) -> Scheduling {
        let (before, mut sum) = (std::mem::take(&mut self.0), Scheduling::default());
        for (thread, stat) in schedstats(pid) {
            let [ran, waited] = [stat.sum_exec_runtime, stat.run_delay].map(Duration::from_nanos);
            let switches = stat.pcount;
            let before = before.get(&thread).copied().unwrap_or_default();
            sum.ran += ran.saturating_sub(before.ran);
            sum.waited += waited.saturating_sub(before.waited);
            sum.switches += switches.saturating_sub(before.switches);
            self.0.insert(thread, Scheduling { ran, waited, switches });
        }
        sum
    }
}
