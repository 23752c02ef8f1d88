//! Tells from a process's footprint over time whether its memory grows, and how fast.

use std::collections::VecDeque;

use super::SECOND;
use crate::process::Footprint;

/// Growth is looked for over this span, and over each double of it up to the longest.
const MIN_SPAN_NS: u64 = 12 * SECOND;
const MAX_SPAN_NS: u64 = 64 * MIN_SPAN_NS;

/// The loop sends a reading about once a second.
const MAX_READINGS: usize = 1024;

/// Less than this is no growth, however long it took.
const MIN_RISE_BYTES: u64 = 256 << 10;

/// Memory grows in steps, so it counts as growing for this long after the last sign of it.
const LINGER_NS: u64 = 60 * SECOND;

#[derive(Default)]
pub(super) struct Trend {
    /// Each holds until the next.
    readings: VecDeque<(u64, Footprint)>,
    /// The most anonymous bytes so far, to within a rise.
    record: Option<u64>,
    growing_until_ns: u64,
}

impl Trend {
    pub fn note(&mut self, ns: u64, footprint: Footprint) {
        let ns = ns.max(self.readings.back().map_or(0, |it| it.0));
        self.readings.push_back((ns, footprint));
        while self.readings.len() > MAX_READINGS
            || self.readings.get(1).is_some_and(|it| ns - it.0 > MAX_SPAN_NS)
        {
            self.readings.pop_front();
        }
        // A record shows at once. Rising floors take longer, but an earlier peak does not hide them.
        let record = self.record.get_or_insert(footprint.anonymous);
        let is_record = footprint.anonymous.saturating_sub(*record) >= MIN_RISE_BYTES;
        if is_record {
            *record = footprint.anonymous;
        }
        if is_record || spans().any(|span| self.rise::<4>(ns, span, |it| it.anonymous).is_some()) {
            self.growing_until_ns = ns.saturating_add(LINGER_NS);
        }
    }

    pub fn is_growing(&self, ns: u64) -> bool {
        ns < self.growing_until_ns
    }

    /// The bytes a second that the process has gained in about the last `span_ns`, if it has
    /// gained them steadily.
    pub fn rate(&self, ns: u64, span_ns: u64) -> Option<f64> {
        let span_ns = span_ns.min(MAX_SPAN_NS);
        let rates = [span_ns / 2, span_ns, 2 * span_ns].into_iter().filter_map(|span_ns| {
            let resident = self.rise::<3>(ns, span_ns, |it| it.anonymous)?;
            // The parts of a block that were never written are not resident.
            Some(self.rise::<3>(ns, span_ns, |it| it.data).map_or(resident, |it| it.max(resident)))
        });
        rates.reduce(f64::max)
    }

    /// The rate in the span up to `ns`, if each part of it has a higher floor than the one before.
    /// Floors ignore bursts, and the garbage that waits for a collector.
    fn rise<const PARTS: usize>(
        &self,
        ns: u64,
        span_ns: u64,
        bytes: fn(&Footprint) -> u64,
    ) -> Option<f64> {
        let start_ns = ns.saturating_sub(span_ns).max(self.readings.front()?.0);
        let part_ns = ns.checked_sub(start_ns).filter(|&it| it >= MIN_SPAN_NS)? / PARTS as u64;
        let floors: [u64; PARTS] = std::array::from_fn(|part| {
            let from_ns = start_ns + part as u64 * part_ns;
            let first = self.readings.partition_point(|it| it.0 <= from_ns) - 1;
            let readings = self.readings.range(first..).take_while(|it| it.0 < from_ns + part_ns);
            readings.map(|it| bytes(&it.1)).min().unwrap_or(0)
        });
        let rise = floors[PARTS - 1].saturating_sub(floors[0]);
        let is_steady = floors.windows(2).all(|it| it[1].saturating_sub(it[0]) > rise / 10);
        let seconds = ((PARTS as u64 - 1) * part_ns) as f64 * 1e-9;
        (is_steady && rise >= MIN_RISE_BYTES).then(|| rise as f64 / seconds)
    }
}

fn spans() -> impl Iterator<Item = u64> {
    std::iter::successors(Some(MIN_SPAN_NS), |it| Some(2 * it)).take_while(|&it| it <= MAX_SPAN_NS)
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: u64 = 1 << 20;

    /// Whether it grows after that many seconds, and its rate in the last two minutes.
    fn judge(seconds: u64, bytes: impl Fn(u64) -> u64) -> (bool, Option<f64>) {
        let mut trend = Trend::default();
        for second in 0..=seconds {
            trend.note(second * SECOND, Footprint { anonymous: bytes(second), data: 0 });
        }
        (trend.is_growing(seconds * SECOND), trend.rate(seconds * SECOND, 120 * SECOND))
    }

    #[test]
    fn a_leak_shows_in_steps_under_garbage_and_below_an_earlier_peak() {
        let shapes: [fn(u64) -> u64; 4] = [
            |second| 100_000 * second,
            |second| second / 20 * 2_000_000,
            |second| 100_000 * second + second % 10 * 5 * MIB,
            |second| if second < 20 { 900 * MIB } else { 100_000 * second },
        ];
        for (index, shape) in shapes.into_iter().enumerate() {
            let (is_growing, rate) = judge(300, shape);
            assert!(is_growing && (8e4..12e4).contains(&rate.unwrap()), "{index}: {rate:?}");
        }
        assert!(judge(3, shapes[0]).0);
        assert!(judge(2000, |second| 1000 * second).0);
    }

    #[test]
    fn what_levels_off_or_comes_and_goes_is_no_growth() {
        assert_eq!(judge(300, |second| MIB * second.min(60)), (false, None));
        assert_eq!(judge(300, |second| second % 7 * MIB), (false, None));
        assert_eq!(judge(300, |second| if second < 200 { MIB } else { 50 * MIB }), (false, None));
    }
}
