//! The part of `memprofd attach --insert` that changes the processes.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;
use std::time::Duration;

use anyhow::{Result, anyhow, ensure};
use profiler_capture::allocators::AllocatorRegistry;
use profiler_capture::insertion::{Insertion, Refusal, Verdict};

use crate::shim::SAMPLER;

/// A process that has made no call for this long is idle.
const IDLE_AFTER: Duration = Duration::from_secs(2);

pub struct Insertions(Vec<(u32, Verdict)>);

impl Insertions {
    /// Fails if any of the processes would be refused.
    pub fn plan(pids: &[u32], registry: &AllocatorRegistry) -> Result<Self> {
        let plan = |&pid: &u32| {
            Ok((pid, Insertion::plan(pid, SAMPLER, registry).map_err(|it| explained(pid, &it))?))
        };
        pids.iter().map(plan).collect::<Result<_>>().map(Self)
    }

    /// A process has `limit` for each call that is waited for. Once one has the sampler, an idle one
    /// such as a server's master is no longer waited for, and probes will do for it.
    pub fn carry_out(self, limit: Option<Duration>, is_leaving: impl Fn() -> bool) -> Result<()> {
        let (has_any, leaves) = (&AtomicBool::new(false), &AtomicBool::new(false));
        let insert = move |(pid, verdict): (u32, Verdict)| {
            let mut has_explained = false;
            let mut waiting = |time: Duration| {
                ensure!(!leaves.load(Relaxed), "left halfway, which does it no harm");
                if time > IDLE_AFTER {
                    let has_time = !has_any.load(Relaxed) && limit.is_none_or(|it| time < it);
                    ensure!(
                        has_time,
                        "it has not called its allocator; try again while it has work"
                    );
                    if !std::mem::replace(&mut has_explained, true) {
                        log::info!(
                            "waiting for process {pid} to call its allocator, as an insertion needs"
                        );
                    }
                }
                Ok(())
            };
            let (insertion, news) = match verdict {
                Verdict::Possible(it) => {
                    (Some(it), "has the sampler now, which sleeps when memprofd leaves")
                }
                Verdict::Present(it) => (Some(it), "has the sampler already"),
                Verdict::Needless => {
                    (None, "samples its allocations already, so nothing is inserted")
                }
            };
            insertion
                .map_or(Ok(()), |it| it.carry_out(&mut waiting))
                .map_err(|it| explained(pid, &it))?;
            log::info!("process {pid} {news}");
            has_any.store(true, Relaxed);
            Ok(())
        };
        let mut errors: Vec<anyhow::Error> = thread::scope(|scope| {
            let threads =
                Vec::from_iter(self.0.into_iter().map(|it| scope.spawn(move || insert(it))));
            while !threads.iter().all(|it| it.is_finished()) {
                leaves.fetch_or(is_leaving(), Relaxed);
                thread::sleep(Duration::from_millis(2));
            }
            threads
                .into_iter()
                .filter_map(|it| it.join().expect("no insertion panics").err())
                .collect()
        });
        let fatal = (!has_any.load(Relaxed) || leaves.load(Relaxed)).then(|| errors.pop());
        errors.iter().for_each(|error| log::warn!("{error}"));
        fatal.map_or(Ok(()), |it| Err(it.unwrap_or_else(|| anyhow!("left before profiling began"))))
    }
}

fn explained(pid: u32, error: &anyhow::Error) -> anyhow::Error {
    let start = format!("cannot insert the sampler into process {pid}");
    match error.downcast_ref::<Refusal>() {
        Some(refusal) => anyhow!("{start}: {refusal}; {}", refusal.instead()),
        None => anyhow!("{start}: {error:#}"),
    }
}
