//! Tells when further windows would add little to a process's profile, so that they can be rare.

use std::time::Duration;

use super::Usage;

/// A profile has settled when nothing has changed for this long.
const SETTLE_AFTER: Duration = Duration::from_secs(30);

/// The mean gap is this part of the time without a change. With its jitter it stays under a tenth,
/// past which the totals would be a lower bound.
const GAP_DIVISOR: u32 = 16;

/// With its jitter, a gap is shorter than the ten seconds after which the metrics have no rate.
const MAX_MEAN_GAP: Duration = Duration::from_secs(6);

/// Memory is level while it stays within this share of what it was, or this many bytes.
const LEVEL_SHARE: f64 = 0.03;
const LEVEL_BYTES: f64 = (1 << 20) as f64;

/// CPU use has changed if it has doubled or halved, and by this much of a processor more.
const CPU_NOISE: f64 = 0.02;

/// A window may find new contexts in this share of its samples.
const NEW_CONTEXTS_SHARE: f64 = 0.03;

/// A short window's rate says little, so those of about these many windows are compared.
const POOLED_WINDOWS: [f64; 2] = [4.0, 20.0];
const RATE_FACTOR: f64 = 3.0;

#[derive(Default)]
pub(super) struct Settling {
    /// When it last changed, and its memory and CPU use then.
    changed: Duration,
    anonymous_bytes: f64,
    cpu_share: f64,
    contexts: usize,
    /// The allocations and the nanoseconds of the latest windows, and of more of them.
    pools: [(f64, f64); 2],
}

impl Settling {
    pub fn note_change(&mut self, usage: &Usage, now: Duration) {
        (self.changed, self.cpu_share) = (now, usage.cpu_share);
        self.anonymous_bytes = usage.anonymous_bytes as f64;
    }

    /// Looks at what can be seen without probes.
    pub fn observe(&mut self, usage: &Usage, now: Duration) {
        let growth = (usage.anonymous_bytes as f64 - self.anonymous_bytes).abs();
        let (less, more) =
            (usage.cpu_share.min(self.cpu_share), usage.cpu_share.max(self.cpu_share));
        if growth > LEVEL_BYTES.max(LEVEL_SHARE * self.anonymous_bytes)
            || more > 2.0 * less + CPU_NOISE
            || usage.windows == 0
        {
            self.note_change(usage, now);
        }
    }

    /// Looks at a window that has closed, which sampled about this many blocks.
    pub fn review(&mut self, usage: &Usage, samples: u64, now: Duration) {
        let known = std::mem::replace(&mut self.contexts, usage.contexts);
        let new_contexts = usage.contexts.saturating_sub(known) as f64;
        for (pool, windows) in self.pools.iter_mut().zip(POOLED_WINDOWS) {
            let kept = 1.0 - 1.0 / windows;
            *pool = (
                kept * pool.0 + usage.last_window.0 as f64,
                kept * pool.1 + usage.last_window_ns as f64,
            );
        }
        let [latest, usual] = self.pools.map(|(count, ns)| (count + 1.0) / ns);
        if latest.max(usual) > RATE_FACTOR * latest.min(usual) {
            self.pools[1] = self.pools[0];
            self.note_change(usage, now);
        } else if new_contexts > 1.0 + NEW_CONTEXTS_SHARE * samples as f64 {
            self.note_change(usage, now);
        }
    }

    /// The mean time between its windows, once it has settled.
    pub fn gap(&self, now: Duration) -> Option<Duration> {
        let calm = now - self.changed;
        (calm >= SETTLE_AFTER).then(|| MAX_MEAN_GAP.min(calm / GAP_DIVISOR))
    }
}
