//! Finds the bursts of allocations in a window.
//!
//! A window closes when its budget is spent, so it tends to close in the middle of a burst. How
//! much of that burst was missed can be judged only from the bursts that were seen to end.

use std::collections::VecDeque;

/// Together these cover more allocations than a full budget pays for.
const MAX_CHECKPOINTS: usize = 256;
const MAX_STRIDE: u32 = 64;

/// Only what comes faster than this multiple of the window's mean rate is part of a burst.
const BURST_RATE: f64 = 2.0;

/// A longer pause is the program's own, and not a wait for a CPU.
const MAX_STALL_NS: u64 = 200_000_000;

/// The times of a window's latest allocations.
#[derive(Default)]
pub(super) struct Arrivals {
    /// The time of the allocation before the first checkpoint's, or the start of the window.
    start_ns: u64,
    /// The time of every `stride`th allocation.
    checkpoints: VecDeque<u64>,
    stride: u32,
    since_checkpoint: u32,
    count: u64,
}

/// The sizes are in allocations that were seen, so they are not scaled for sampling.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) struct Bursts {
    /// The allocations of the whole window.
    pub all: f64,
    /// Those that were searched for bursts.
    pub searched: f64,
    /// The largest burst that both began and ended in the window.
    pub largest_whole: f64,
    /// What was seen of the burst that was going on at the end.
    pub unfinished: f64,
    /// How much of that a steady program could have saved up in the pause just before it.
    pub catching_up: f64,
}

impl Arrivals {
    pub fn since(start_ns: u64) -> Self {
        Self { start_ns, stride: 1, ..Self::default() }
    }

    #[inline]
    pub fn note(&mut self, ns: u64) {
        self.since_checkpoint += 1;
        if self.since_checkpoint >= self.stride {
            self.add_checkpoint(ns);
        }
    }

    #[inline(never)]
    fn add_checkpoint(&mut self, ns: u64) {
        self.count += u64::from(std::mem::take(&mut self.since_checkpoint));
        self.checkpoints.push_back(ns);
        if self.checkpoints.len() < MAX_CHECKPOINTS {
        } else if self.stride < MAX_STRIDE {
            self.checkpoints = self.checkpoints.iter().copied().skip(1).step_by(2).collect();
            self.stride *= 2;
        } else {
            self.start_ns = self.checkpoints.pop_front().unwrap_or(ns);
        }
    }

    /// A burst's size is the backlog of a queue that is served at [`BURST_RATE`]. A pause in which
    /// the thread was preempted therefore does not end it.
    pub fn bursts(&self, end_ns: u64) -> Bursts {
        let (stride, rest) = (f64::from(self.stride), f64::from(self.since_checkpoint));
        let searched = self.checkpoints.len() as f64 * stride + rest;
        let served_per_ns =
            BURST_RATE * searched / end_ns.saturating_sub(self.start_ns).max(1) as f64;
        let mut bursts = Bursts { all: self.count as f64 + rest, searched, ..Bursts::default() };
        // The peak is unknown for a burst that began before the window.
        let (mut before_ns, mut peak, mut earlier) = (self.start_ns, None, 0.0);
        for (ns, count) in self.checkpoints.iter().map(|&ns| (ns, stride)).chain([(end_ns, rest)]) {
            let pause_ns = ns.saturating_sub(before_ns);
            let served = pause_ns as f64 * served_per_ns;
            (before_ns, bursts.unfinished) = (ns, (bursts.unfinished + count - served).max(0.0));
            peak = peak.map(|it: f64| it.max(bursts.unfinished));
            if bursts.unfinished == 0.0 {
                bursts.largest_whole = bursts.largest_whole.max(peak.replace(0.0).unwrap_or(0.0));
                let rate = earlier / ns.saturating_sub(self.start_ns).max(1) as f64;
                bursts.catching_up = BURST_RATE * rate * pause_ns.min(MAX_STALL_NS) as f64;
            }
            earlier += count;
        }
        bursts
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each part is a number of allocations and the time before each.
    fn bursts(parts: &[(u64, u64)]) -> (u64, u64) {
        let (mut arrivals, mut ns) = (Arrivals::since(0), 0);
        for &(count, apart_ns) in parts {
            for _ in 0..count {
                ns += apart_ns;
                arrivals.note(ns);
            }
        }
        let bursts = arrivals.bursts(ns);
        assert_eq!(bursts.all as u64, parts.iter().map(|it| it.0).sum::<u64>());
        let thousands = |count: f64| (count / 1000.0).round() as u64;
        (thousands(bursts.largest_whole), thousands(bursts.unfinished))
    }

    #[test]
    fn a_burst_after_a_stall_may_only_be_catching_up() {
        let is_catching_up = |stall_ns: u64| {
            let mut arrivals = Arrivals::since(0);
            (1..=1000).for_each(|call| arrivals.note(call * 50_000));
            (0..400).for_each(|call| arrivals.note(50_000_000 + stall_ns + call * 5000));
            let bursts = arrivals.bursts(52_000_000 + stall_ns);
            bursts.catching_up >= bursts.unfinished
        };
        assert!(is_catching_up(20_000_000) && !is_catching_up(0));
    }

    #[test]
    fn a_burst_is_whole_only_if_both_its_ends_were_seen() {
        let (calm, burst) = ((500, 10_000_000), (3000, 5000));
        assert_eq!(bursts(&[(100_000, 50_000)]), (0, 0));
        assert_eq!(bursts(&[calm, burst, calm]), (3, 0));
        assert_eq!(bursts(&[burst, calm]), (0, 0));
        assert_eq!(bursts(&[(100_000, 10_000_000), burst]), (0, 3));
        assert_eq!(bursts(&[calm, burst, (1, 10_000_000), burst]), (0, 6));
    }
}
