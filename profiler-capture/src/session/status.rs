//! What a session shows of itself and of its processes.

use std::time::{Duration, Instant};

use super::{RestCause, Session};
use crate::probes::{Costs, LinkKind};
use crate::source::SnapshotHandle;
use crate::target::Target;

/// A tracker that is busy with a large snapshot is not waited for longer than this.
const SUMMARY_TIME: Duration = Duration::from_millis(200);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ProbeState {
    Probed,
    /// Between two windows.
    Resting,
    /// For the quota, or for its start to be over.
    Waiting,
}

impl ProbeState {
    pub fn name(self) -> &'static str {
        match self {
            Self::Probed => "probed",
            Self::Resting => "resting",
            Self::Waiting => "waiting",
        }
    }
}

pub struct ManagedProcess<'a> {
    pub target: &'a Target,
    pub state: ProbeState,
    /// `None` if its own budget would allow a window.
    pub rest_cause: Option<RestCause>,
    /// The share of its usable time in the last minute that it lost.
    pub overhead: f64,
}

impl Session {
    pub fn processes(&self) -> impl Iterator<Item = ManagedProcess<'_>> {
        self.targets.iter().map(|(&pid, target)| {
            let state = match self.governor.has_grant(pid) {
                _ if target.is_probed() => ProbeState::Probed,
                true if target.windows > 0 => ProbeState::Resting,
                _ => ProbeState::Waiting,
            };
            let rest_cause = self.governor.rest_cause(pid).filter(|_| state != ProbeState::Probed);
            ManagedProcess { target, state, rest_cause, overhead: self.governor.overhead(pid) }
        })
    }

    /// Brings each target's summary up to date.
    pub fn refresh_summaries(&mut self) {
        for target in self.targets.values_mut().filter(|it| it.windows > 0) {
            target.tracker.ask_for_summary();
            target.flush();
        }
        let is_done =
            |session: &Self| session.targets.values().all(|it| it.unanswered_flushes == 0);
        self.take_reports_until(Some(Instant::now() + SUMMARY_TIME), is_done);
    }

    /// For `top`: gives the process priority for a while, and its snapshot if it has been probed.
    pub fn watch(&mut self, pid: u32) -> Option<SnapshotHandle> {
        self.governor.watch(pid, profiler_profile::os::monotonic());
        self.target(pid)?.snapshot()
    }

    pub fn link_kind(&self) -> LinkKind {
        self.shared.linking.linker.kind()
    }

    pub fn costs(&self) -> Costs {
        self.shared.linking.costs
    }

    /// Whether a young process could be probed now.
    pub fn affords_young(&self) -> bool {
        self.governor.affords_young()
    }

    /// The time that probes, ticks and changes of links have taken, for each processor.
    pub fn spent_ns_per_processor(&self) -> f64 {
        self.governor.spent_ns() / self.governor.processors as f64
    }
}
