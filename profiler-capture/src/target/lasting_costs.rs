//! The costs that outlast the probes, until the process calls exec or exits.
//!
//! Once a page of its code has been copied for a breakpoint, each fork copies that code's page
//! tables. Once a thread has had a perf event, the kernel keeps a context for it, which slows its
//! context switches and each thread that it starts. Nothing undoes either, so a process that would
//! lose too much by them is never probed.

use std::time::{Duration, Instant};

use super::Target;
use crate::governor::Plan;

/// Before its first probes, a process's forks are counted for this long.
const FIRST_WATCH: Duration = Duration::from_millis(100);

/// The same if it forks at all. The kernel holds up every fork while it sets or removes a probe in any
/// process, so a short count can be far too low.
const FIRST_WATCH_OF_FORKER: Duration = Duration::from_millis(600);

/// With less of a processor than this, it cannot be forking often enough to matter.
const MIN_CPU_SHARE: f64 = 0.01;

/// No fork takes less of the parent's CPU time than this.
const MIN_FORK_SECONDS: f64 = 10e-6;

/// Older counts fade by a factor of e in this many seconds.
const MEMORY_SECONDS: f64 = 20.0;

/// Time without a fork that is added, because a window often ends at one.
const PADDING_SECONDS: f64 = 0.02;

/// Forks are seen only while a process has side-band records.
#[derive(Default)]
pub(super) struct ForkRate {
    forks: f64,
    seconds: f64,
    /// The time of the latest update, with the count of forks then.
    updated: Option<(Instant, u64)>,
    /// Since when it has had records.
    watched_since: Option<Instant>,
}

impl Target {
    /// Call this when its subscription has changed, and now and then.
    pub(super) fn update_fork_rate(&mut self) {
        let (rate, now, count) = (&mut self.fork_rate, Instant::now(), self.tracker.forks());
        let (updated, before) = rate.updated.replace((now, count)).unwrap_or((now, count));
        let elapsed = (now - updated).as_secs_f64();
        let kept = (-elapsed / MEMORY_SECONDS).exp();
        rate.forks = kept * rate.forks + (count - before) as f64;
        rate.seconds = kept * rate.seconds + rate.watched_since.map_or(0.0, |_| elapsed);
        rate.watched_since = self.subscription.as_ref().map(|_| rate.watched_since.unwrap_or(now));
    }

    /// The shares of its time that its forks, its new threads and its context switches lose, or would
    /// once it was probed.
    pub(super) fn lasting_shares(&self) -> [f64; 3] {
        let (costs, rate, cpu_use) = (&self.shared.linking.costs, &self.fork_rate, &self.cpu_use);
        // Its forks are not seen while it has no probes, but its CPU time shows when they have ended.
        let most_forks = cpu_use.cpu_share() / MIN_FORK_SECONDS;
        let forks =
            most_forks.min(rate.forks / (rate.seconds + PADDING_SECONDS)) * costs.lasting_fork_ns();
        let threads = cpu_use.thread_rate * costs.lasting_thread_ns();
        // Threads that run side by side each lose only their own part.
        let switches =
            cpu_use.switch_rate() * costs.lasting_switch_ns() / cpu_use.cpu_share().max(1.0);
        [forks, threads, switches].map(|ns| ns * 1e-9)
    }

    /// Whether its forks allow its links to be made. Gives `None` while they are being counted.
    pub(super) fn forks_allow(&mut self, plan: Plan) -> Option<bool> {
        let Some(limit) =
            plan.max_lasting_share.filter(|_| self.cpu_use.cpu_share() > MIN_CPU_SHARE)
        else {
            return Some(true);
        };
        let watched =
            Some(self.fork_rate.watched_since?.elapsed()).filter(|&it| it >= FIRST_WATCH)?;
        self.update_fork_rate();
        let is_allowed = self.lasting_shares().iter().sum::<f64>() <= limit;
        let is_sure = self.fork_rate.forks == 0.0 || watched >= FIRST_WATCH_OF_FORKER;
        (is_sure || !is_allowed).then_some(is_allowed)
    }
}
