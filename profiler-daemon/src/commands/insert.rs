//! The part of `memprofd attach --insert` that changes the processes.

use std::time::Duration;

use anyhow::{Result, anyhow, ensure};
use profiler_capture::allocators::AllocatorRegistry;
use profiler_capture::insertion::{Insertion, Refusal, Verdict};

use crate::shim::SAMPLER;

const EXPLAIN_AFTER: Duration = Duration::from_secs(2);

/// No process is written to unless all of them can get the sampler. A process has `limit` for
/// each of its calls that an insertion waits for.
pub fn into_all(
    pids: &[u32],
    registry: &AllocatorRegistry,
    limit: Option<Duration>,
    is_leaving: impl Fn() -> bool,
) -> Result<()> {
    let plan = |&pid: &u32| {
        Insertion::plan(pid, SAMPLER, registry)
            .map(|it| (pid, it))
            .map_err(|it| explained(pid, &it))
    };
    for (pid, verdict) in pids.iter().map(plan).collect::<Result<Vec<_>>>()? {
        let mut has_explained = false;
        let mut waiting = |time: Duration| {
            if time > EXPLAIN_AFTER && !std::mem::replace(&mut has_explained, true) {
                log::info!(
                    "waiting for process {pid} to call its allocator, as an insertion needs"
                );
            }
            ensure!(!is_leaving(), "left while waiting for it to call its allocator");
            ensure!(
                limit.is_none_or(|it| time < it.max(EXPLAIN_AFTER)),
                "it has not called its allocator within --duration; try again while it has work"
            );
            Ok(())
        };
        let (insertion, news) = match verdict {
            Verdict::Possible(it) => {
                (Some(it), "has the sampler now, which sleeps when memprofd leaves")
            }
            Verdict::Present(it) => (Some(it), "has the sampler already"),
            Verdict::Needless => (None, "samples its allocations already, so nothing is inserted"),
        };
        insertion
            .map_or(Ok(()), |it| it.carry_out(&mut waiting))
            .map_err(|it| explained(pid, &it))?;
        log::info!("process {pid} {news}");
    }
    Ok(())
}

fn explained(pid: u32, error: &anyhow::Error) -> anyhow::Error {
    let start = format!("cannot insert the sampler into process {pid}");
    match error.downcast_ref::<Refusal>() {
        Some(refusal) => anyhow!("{start}: {refusal}; {}", refusal.instead()),
        None => anyhow!("{start}: {error:#}"),
    }
}
