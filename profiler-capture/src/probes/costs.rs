//! Measures what probes cost on this machine, by probing two dummy functions in memprofd itself.

use std::fs::File;
use std::hint::black_box;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use anyhow::{Context, Result};
use profiler_common::probe::flag;
use profiler_common::slot::Work;

use super::{Linker, Slots};
use crate::allocators::{FunctionSpec, ProbeSite};
use crate::arch::{emulated_dummy, stepped_dummy};
use crate::process::{self, MappedFile};

const ROUNDS: usize = 7;
const CALLS: usize = 100;

/// In a real program a trap also evicts cache lines and branch history, which a tight loop hides.
const MARGIN: f64 = 1.3;

/// A trap walks all the links on its instruction, including those of other processes. Each adds
/// this fraction to its cost.
const SHARE_FOR_EACH_OTHER_LINK: f64 = 0.03;

/// The cost of copying a stack into ring memory that is not cached.
const COPY_NS_PER_BYTE: f64 = 0.15;

/// The cost of one Python frame.
const PYTHON_STEP_NS: f64 = 15.0;

/// A sample or its free in the shim's ring, with a share of the unwinding, as a share of a trap.
const RING_RECORD_SHARE: f64 = 0.25;

#[derive(Clone, Copy, Debug, Default)]
pub struct Costs {
    pub trap_ns: f64,
    pub single_step_ns: f64,
    /// Each has a perf event of its own in every watched thread.
    pub processors: usize,
}

/// The counters of [`Work`] at one moment.
#[derive(Clone, Copy, Default)]
pub struct WorkDone([u64; 6]);

impl WorkDone {
    pub fn read(work: &Work) -> Self {
        let Work {
            traps,
            single_steps,
            copied_bytes,
            declined_returns,
            ring_records,
            python_steps,
            ..
        } = work;
        Self(
            [traps, single_steps, copied_bytes, declined_returns, ring_records, python_steps]
                .map(|it| it.load(Relaxed)),
        )
    }
}

impl Costs {
    pub fn measure(
        linker: &Linker,
        slots: &Arc<Slots>,
        avoids_return_probes: bool,
        processors: usize,
    ) -> Result<Self> {
        let file = MappedFile::read(File::open("/proc/self/exe")?)?;
        let mappings = process::executable_mappings(std::process::id())?;
        let dummies: [extern "C" fn(usize) -> usize; 2] = [emulated_dummy, stepped_dummy];
        let FunctionSpec { function, signature } = "dummy:size=0".parse().expect("a valid spec");
        // memprofd itself may run under a seccomp filter, which a return probe could trigger.
        let flags = if avoids_return_probes { flag::BY_EXITS } else { 0 };
        let site = |dummy| {
            let address = dummy as usize as u64;
            let mapping = mappings.iter().find(|it| (it.start..it.end).contains(&address))?;
            let file_offset = address - mapping.start + mapping.file_offset;
            Some(ProbeSite::new(&function, file_offset, signature, flags))
        };
        let sites: Option<Vec<ProbeSite>> = dummies.into_iter().map(site).collect();

        let slot = slots.lease()?;
        slot.is_governed.store(1, Relaxed);
        // No profiled process has this number, so the events are read and dropped.
        slot.process.store(u32::MAX.into(), Relaxed);
        // The top of the stack is put just above this frame, so that the copy is as small as a real
        // one can be.
        slot.main_stack_top.store(&raw const slot as u64, Relaxed);
        let sites = sites.context("cannot find memprofd's own code")?;
        let links = linker.link(None, &file, &sites, std::process::id(), slot.index).context(
            "cannot set a probe; on Linux before 6.6 that needs CAP_SYS_ADMIN, so run memprofd as root",
        )?;
        let [emulated, stepped] = dummies.map(|dummy| {
            let mut rounds = [0.0; ROUNDS].map(|_| {
                let start = Instant::now();
                (0..CALLS).for_each(|_| _ = black_box(dummy(black_box(64))));
                start.elapsed().as_nanos() as f64 / CALLS as f64
            });
            // Take one of the faster rounds, since a round can be preempted.
            rounds.sort_by(f64::total_cmp);
            rounds[ROUNDS / 3]
        });
        std::thread::spawn(move || drop((links, slot)));
        let traps = if avoids_return_probes { 1.0 } else { 2.0 };
        let single_step_ns = (stepped - emulated).max(0.0);
        Ok(Self { trap_ns: emulated / traps, single_step_ns, processors })
    }

    /// The cost of one tick. Under a hypervisor, a timer interrupt takes several VM exits.
    pub fn tick_ns(&self) -> f64 {
        (8.0 * self.trap_ns).max(10_000.0)
    }

    /// The estimates below are multiples of this. Interrupts and timers are no quicker where a trap is.
    fn unit_ns(&self) -> f64 {
        self.trap_ns.max(1000.0)
    }

    /// What a context switch costs more in a thread that has perf events, and perhaps a timer.
    pub fn switch_ns(&self, has_timer: bool) -> f64 {
        self.unit_ns() * if has_timer { 1.6 } else { 0.7 }
    }

    /// The cost of a side-band record, which is mostly that of waking its reader.
    pub fn record_ns(&self) -> f64 {
        8.0 * self.unit_ns()
    }

    /// A new thread copies its creator's perf events, and has records of its start and its end.
    pub fn thread_ns(&self) -> f64 {
        (2.0 * self.processors as f64 + 4.0) * self.unit_ns() + 2.0 * self.record_ns()
    }

    /// To set a probe and to remove it each replace a page of the process's code.
    pub fn page_copies_ns(&self, probes: usize) -> f64 {
        6.0 * self.unit_ns() * probes as f64
    }

    /// What a fork costs more once the process has had a breakpoint.
    pub fn lasting_fork_ns(&self) -> f64 {
        7.0 * self.unit_ns()
    }

    /// What a new thread costs more once its creator has had a perf event.
    pub fn lasting_thread_ns(&self) -> f64 {
        0.3 * self.unit_ns()
    }

    /// What a context switch costs more once its thread has had a perf event.
    pub fn lasting_switch_ns(&self) -> f64 {
        0.2 * self.unit_ns()
    }

    /// Estimates the nanoseconds that probes took between two readings, when `links` processes have
    /// probes on the same file.
    pub fn between(&self, earlier: WorkDone, later: WorkDone, links: u32) -> f64 {
        let [traps, steps, bytes, declined_returns, ring_records, python_steps] =
            [0, 1, 2, 3, 4, 5].map(|at| later.0[at].saturating_sub(earlier.0[at]) as f64);
        let traps = traps + if links > 1 { declined_returns } else { 0.0 };
        let trap_ns =
            self.trap_ns * (1.0 + SHARE_FOR_EACH_OTHER_LINK * f64::from(links.saturating_sub(1)));
        let ring_ns = ring_records * RING_RECORD_SHARE * self.trap_ns;
        let stacks_ns = bytes * COPY_NS_PER_BYTE + python_steps * PYTHON_STEP_NS;
        MARGIN * (traps * trap_ns + ring_ns + steps * self.single_step_ns + stacks_ns)
    }
}
