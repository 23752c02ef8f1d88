//! The resource use of a process and its children, as the kernel counts it.

use std::fs;

use anyhow::{Context, Result};

/// Fields of `/proc/PID/stat`, counted from the one after the name: utime, stime, cutime, cstime.
const CPU_FIELDS: std::ops::Range<usize> = 11..15;
const TICKS_PER_SECOND: f64 = 100.0;

pub struct Usage {
    pub cpu_seconds: f64,
    pub resident_mb: f64,
    pub descriptors: f64,
}

impl Usage {
    pub fn of(pid: u32) -> Result<Self> {
        let mut usage = Self::alone(pid).with_context(|| format!("process {pid} is gone"))?;
        // A child that has just ended counts in its parent's time instead.
        for id in children(pid) {
            let had_own_memory = has_own_memory(id, pid);
            let Ok(child) = Self::of(id) else { continue };
            usage.cpu_seconds += child.cpu_seconds;
            usage.resident_mb += if had_own_memory { child.resident_mb } else { 0.0 };
            usage.descriptors += child.descriptors;
        }
        Ok(usage)
    }

    fn alone(pid: u32) -> Result<Self> {
        let fields = stat_fields(pid).context("no stat")?;
        let ticks = fields[CPU_FIELDS].iter().map(|field| field.parse::<f64>());
        let status = fs::read_to_string(format!("/proc/{pid}/status"))?;
        Ok(Self {
            cpu_seconds: ticks.sum::<Result<f64, _>>()? / TICKS_PER_SECOND,
            resident_mb: crate::fixtures::figure::<f64>(&status, "VmRSS:")? * 1024.0 / 1e6,
            descriptors: fs::read_dir(format!("/proc/{pid}/fd"))?.count() as f64,
        })
    }
}

/// A child that sets probes, or has yet to call exec, uses its parent's memory.
fn has_own_memory(child: u32, parent: u32) -> bool {
    const KCMP_VM: i32 = 1;
    // SAFETY: this kind of comparison takes no pointer.
    unsafe { libc::syscall(libc::SYS_kcmp, child, parent, KCMP_VM, 0, 0) != 0 }
}

pub fn children(pid: u32) -> Vec<u32> {
    let threads = fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten().flatten();
    let lists =
        threads.filter_map(|thread| fs::read_to_string(thread.path().join("children")).ok());
    lists.collect::<String>().split_whitespace().filter_map(|child| child.parse().ok()).collect()
}

fn stat_fields(pid: u32) -> Option<Vec<String>> {
    let stat = fs::read_to_string(format!("/proc/{pid}/stat")).ok()?;
    Some(stat.rsplit_once(") ")?.1.split(' ').map(str::to_owned).collect())
}
