//! Judges from a process's CPU time how many allocations a burst in a gap could have made.

use std::collections::VecDeque;

/// No allocator makes and frees a block in less time.
const MIN_CALL_NS: f64 = 10.0;

/// The usual share of a CPU is the median of this many gaps.
const RECENT_GAPS: usize = 7;

/// A mostly idle process has had a burst if a gap took this many times its usual CPU time, and the
/// noise on top. In a busier process, a burst cannot be told from its other work.
const SPIKE: f64 = 2.5;
const NOISE_NS: f64 = 2e6;
const MOSTLY_IDLE: f64 = 0.1;

/// After a burst is known to have begun, only this much of the usual CPU time counts as other work.
const SURELY_USUAL: f64 = 0.75;

/// Above this share of a CPU, a burst takes the place of other work instead of adding to it.
const BUSY: f64 = 0.5;

#[derive(Default)]
pub(super) struct GapActivity {
    /// The shares of a CPU in the latest gaps that began outside a burst.
    recent: VecDeque<f64>,
    window_ns: f64,
    window_cpu_ns: f64,
    /// The length and the CPU time of the gaps that began in a burst, until the usual share is known.
    unjudged: (f64, f64),
    /// The CPU time that bursts may have used after they closed a window.
    cut_off_ns: f64,
    /// The most allocations that bursts could have made which no window saw.
    pub hidden_calls: f64,
}

impl GapActivity {
    pub fn add_window(&mut self, length_ns: f64, cpu_ns: f64) {
        self.window_ns += length_ns;
        self.window_cpu_ns += cpu_ns;
    }

    /// The most allocations that bursts could have made after they closed a window.
    pub fn cut_off_calls(&self) -> f64 {
        (self.cut_off_ns + self.unjudged.1) / MIN_CALL_NS
    }

    pub fn add_gap(&mut self, length_ns: f64, cpu_ns: f64, begins_in_burst: bool) {
        if begins_in_burst {
            self.unjudged = (self.unjudged.0 + length_ns, self.unjudged.1 + cpu_ns);
        } else {
            // The windows show what is usual where every gap has a burst.
            let in_windows = self.window_cpu_ns / self.window_ns.max(1.0);
            let usual = self.usual_share().unwrap_or(in_windows).min(in_windows);
            if usual < MOSTLY_IDLE && cpu_ns > SPIKE * usual * length_ns + NOISE_NS {
                self.hidden_calls += (cpu_ns - usual * length_ns) / MIN_CALL_NS;
            }
            self.recent.truncate(RECENT_GAPS - 1);
            self.recent.push_front(cpu_ns / length_ns.max(1.0));
        }
        if let Some(usual) = self.usual_share() {
            let (length_ns, cpu_ns) = std::mem::take(&mut self.unjudged);
            let other_work_ns = if usual < BUSY { SURELY_USUAL * usual * length_ns } else { 0.0 };
            self.cut_off_ns += (cpu_ns - other_work_ns).max(0.0);
        }
    }

    fn usual_share(&self) -> Option<f64> {
        let mut shares = Vec::from_iter(self.recent.iter().copied());
        shares.sort_by(f64::total_cmp);
        shares.get(shares.len() / 2).copied()
    }
}
