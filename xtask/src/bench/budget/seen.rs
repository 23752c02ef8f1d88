//! What memprofd captured of a workload, and what it says that this cost.

use std::collections::BTreeMap;

use anyhow::Result;

use super::stage::Stage;
use crate::bench::governed_shares::Profile;
use crate::bench::status::{self, Process};
use crate::prometheus::daemon::Daemon;

pub struct Seen {
    /// `None` without a daemon to ask.
    pub processes: Option<Vec<Process>>,
    pub profile: Profile,
}

impl Seen {
    /// Ends the daemon, which makes it write its profiles.
    pub fn by(daemon: Daemon, stage: &Stage) -> Result<Self> {
        let mut processes = status::ask(&stage.memprofd, &daemon)?;
        let selected = stage.selected.folder.canonicalize()?;
        processes.retain(|it| it.exe.starts_with(&selected));
        daemon.process.stop()?;
        let profile = Profile::read(&stage.memprofd, &daemon.state_dir.join("profiles"))?;
        Ok(Self { processes: Some(processes), profile })
    }

    /// The sum over all processes, or the figure of one.
    pub fn reported_percent(&self, only: Option<u32>) -> Option<f64> {
        let processes = self.processes.as_ref()?.iter();
        let processes = processes.filter(|it| only.is_none_or(|pid| pid == it.pid));
        Some(100.0 * processes.filter_map(|it| it.overhead).fold(0.0, |sum, it| sum + it))
    }

    pub fn allocations(&self) -> u64 {
        match &self.processes {
            Some(processes) => processes.iter().filter_map(|it| it.alloc_count).sum(),
            None => self.profile.alloc_count(),
        }
    }

    pub fn windows(&self) -> Option<u64> {
        Some(self.processes.as_ref()?.iter().filter_map(|it| it.windows).sum())
    }

    /// How many processes ended in each state, and why.
    pub fn states(&self) -> String {
        let Some(processes) = &self.processes else { return "-".into() };
        let mut counts = BTreeMap::<_, usize>::new();
        for Process { comm, state, reason, windows, .. } in processes {
            let never = if *windows > Some(0) { "" } else { ", **never probed**" };
            let reason = reason.as_ref().map_or(String::new(), |it| format!(" ({it})"));
            *counts.entry(format!("{comm} {state}{never}{reason}")).or_default() += 1;
        }
        let states = Vec::from_iter(counts.iter().map(|(state, count)| format!("{count} {state}")));
        if states.is_empty() { "**none found**".into() } else { states.join("; ") }
    }
}
