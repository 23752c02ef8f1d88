//! Ticks: timer samples of each thread of a process, on the thread's own CPU clock.

use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use perf_event_open_sys::bindings as perf;

use super::perf::{event_of_type, open_event};
use super::{Held, Holder, Kernel, syscall};
use crate::process;

const ATTEMPTS: usize = 4;

pub struct Ticker {
    program: OwnedFd,
}

/// The timers of a process. They run until this is dropped.
pub struct Timers {
    events: Held,
    _links: Held,
}

impl Timers {
    /// For how long they have run, with those that later threads have inherited. This includes the
    /// time in which the kernel has throttled them, and can be read after the threads have exited.
    pub fn running_time(&self) -> Option<Duration> {
        let of = |timer: &OwnedFd| {
            let mut count_and_time = [0u64; 2];
            nix::unistd::read(timer, bytemuck::bytes_of_mut(&mut count_and_time)).ok()?;
            Some(Duration::from_nanos(count_and_time[1]))
        };
        self.events.borrow(|timers| timers.iter().filter_map(of).sum())
    }
}

impl Ticker {
    pub fn new(kernel: &Kernel, program: &str) -> Result<Self> {
        Ok(Self { program: kernel.load_program(program, 0)? })
    }

    /// Threads that start later inherit a timer. Child processes do not.
    pub fn start(
        &self,
        holder: Option<&Arc<Holder>>,
        pid: u32,
        hz: u32,
        slot: u32,
    ) -> Result<Timers> {
        let (mut links, mut timed) = (Vec::new(), Vec::new());
        for attempt in 0..2 * ATTEMPTS {
            let mut fresh = process::threads(pid);
            fresh.retain(|thread| timed.binary_search(thread).is_err());
            if fresh.is_empty() {
                break;
            }
            // A thread that started meanwhile may or may not have inherited a timer, so we start
            // over. After a few attempts it gets a timer regardless. A second timer only overcounts
            // accesses, and so cannot make memory look cold.
            if (1..ATTEMPTS).contains(&attempt) {
                links.clear();
                timed.clear();
                fresh = process::threads(pid);
            }
            for &thread in &fresh {
                links.extend(self.time(thread, hz, slot).with_context(|| {
                    format!("cannot sample thread {thread}; --access-hz 0 profiles without ticks")
                })?);
            }
            timed.extend(fresh);
            timed.sort_unstable();
        }
        let (events, links) = links.into_iter().unzip();
        Ok(Timers { events: Held::events(holder, events), _links: Held::events(holder, links) })
    }

    /// Starts a timer on one thread, and gives it with its link. Returns `None` if the thread has exited.
    fn time(&self, thread: u32, hz: u32, slot: u32) -> std::io::Result<Option<(OwnedFd, OwnedFd)>> {
        let mut attributes = cpu_clock();
        attributes.sample_period = 1_000_000_000 / u64::from(hz);
        attributes.read_format = perf::PERF_FORMAT_TOTAL_TIME_RUNNING.into();
        attributes.set_inherit(1);
        attributes.set_inherit_thread(1);
        // A thread that is cloned before the program is linked inherits a timer without the
        // program. The next attempt in `start` finds that thread.
        match open_event(&mut attributes, thread, -1) {
            Err(error) if error.raw_os_error() == Some(libc::ESRCH) => Ok(None),
            Err(error) => Err(error),
            Ok(event) => {
                let link = syscall::link_to_event(&self.program, &event, u64::from(slot) + 1)?;
                Ok(Some((event, link)))
            }
        }
    }
}

/// Whether the kernel lets memprofd open a thread's clock.
pub fn try_own_clock() -> std::io::Result<()> {
    open_event(&mut cpu_clock(), std::process::id(), -1).map(drop)
}

fn cpu_clock() -> perf::perf_event_attr {
    let mut attributes = event_of_type(perf::PERF_TYPE_SOFTWARE);
    attributes.config = perf::PERF_COUNT_SW_CPU_CLOCK.into();
    attributes
}
