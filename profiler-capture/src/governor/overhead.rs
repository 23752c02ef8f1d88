//! The share of the last minute that a process has lost.

use std::collections::VecDeque;
use std::time::Duration;

const SPAN: Duration = Duration::from_secs(60);
const MARK_EVERY: Duration = Duration::from_secs(2);

/// A new process's first burst is spread over the time that earns it.
const MIN_SPAN: Duration = Duration::from_secs(5);

#[derive(Default)]
pub(super) struct RecentOverhead {
    /// What it has lost, and the time that it could use, in all.
    totals_ns: (f64, f64),
    /// Earlier totals, with their times.
    marks: VecDeque<(Duration, (f64, f64))>,
}

impl RecentOverhead {
    pub fn add(&mut self, lost_ns: f64, usable_ns: f64, now: Duration) {
        if self.marks.back().is_none_or(|it| now - it.0 >= MARK_EVERY) {
            self.marks.push_back((now, self.totals_ns));
            while self.marks.pop_front_if(|it| now - it.0 > SPAN).is_some() {}
        }
        self.totals_ns = (self.totals_ns.0 + lost_ns, self.totals_ns.1 + usable_ns);
    }

    pub fn share(&self, usable_share: f64, now: Duration) -> f64 {
        let Some(&(since, (lost_ns, usable_ns))) = self.marks.front() else { return 0.0 };
        let padding_ns = MIN_SPAN.saturating_sub(now - since).as_nanos() as f64 * usable_share;
        ((self.totals_ns.0 - lost_ns) / (self.totals_ns.1 - usable_ns + padding_ns).max(1.0))
            .min(1.0)
    }
}
