//! The live bytes over time, for the process and for each context. Memory use is bounded: when a
//! series is full, it is thinned out and its step doubles.

use rustc_hash::FxHashMap;

use profiler_profile::snapshot::{Distribution, SizeLifetimeHistogram, Timeline};

const TIMELINE_STEPS: usize = 256;
const FIRST_TIMELINE_STEP_NS: u64 = 1_000_000;

const READINGS: usize = 32;
const FIRST_READING_STEP_NS: u64 = 250_000_000;

/// At this step the oldest reading is dropped instead, so that a leak that starts late still shows.
const MAX_READING_STEP_NS: u64 = 256_000_000_000;

pub struct History {
    timeline: Timeline,
    /// Counts of freed blocks, by size bucket and lifetime bucket.
    size_lifetimes: Vec<Vec<u64>>,
    /// The readings of each context that had live bytes at any reading.
    readings: FxHashMap<usize, Vec<u64>>,
    reading_count: usize,
    pub step_ns: u64,
    next_reading_ns: u64,
    /// When the timeline or the readings next need [`Self::advance`].
    pub(super) due_ns: u64,
}

impl Default for History {
    fn default() -> Self {
        Self {
            timeline: Timeline { step_ns: FIRST_TIMELINE_STEP_NS, live_bytes: vec![0] },
            size_lifetimes: Vec::new(),
            readings: FxHashMap::default(),
            reading_count: 0,
            step_ns: FIRST_READING_STEP_NS,
            next_reading_ns: 0,
            due_ns: 0,
        }
    }
}

impl History {
    /// Takes the readings that are due up to `ns`. The heap has not changed since before `due_ns`,
    /// so the given live bytes apply to all of them.
    pub(super) fn advance(&mut self, ns: u64, total: u64, by_context: impl Iterator<Item = u64>) {
        let Timeline { step_ns, live_bytes } = &mut self.timeline;
        while live_bytes.len() as u64 * *step_ns <= ns {
            if live_bytes.len() == TIMELINE_STEPS {
                *live_bytes = live_bytes.chunks(2).map(|pair| pair[0].max(pair[1])).collect();
                *step_ns *= 2;
            }
            live_bytes.push(total);
        }
        let timeline_due_ns = live_bytes.len() as u64 * *step_ns;

        if self.next_reading_ns <= ns {
            let live: FxHashMap<usize, u64> =
                by_context.enumerate().filter(|&(_, bytes)| bytes > 0).collect();
            for &context in live.keys() {
                self.readings.entry(context).or_insert_with(|| vec![0; self.reading_count]);
            }
            while self.next_reading_ns <= ns {
                if self.step_ns == MAX_READING_STEP_NS {
                    // After a long gap, skip the readings that later ones would push out.
                    let missed = (ns - self.next_reading_ns) / self.step_ns;
                    self.next_reading_ns += missed.saturating_sub(READINGS as u64) * self.step_ns;
                }
                self.take_reading(&live);
            }
        }
        self.due_ns = timeline_due_ns.min(self.next_reading_ns);
    }

    fn take_reading(&mut self, live: &FxHashMap<usize, u64>) {
        if self.reading_count == READINGS && self.step_ns < MAX_READING_STEP_NS {
            let halve = |all: &mut Vec<u64>| *all = all.iter().copied().step_by(2).collect();
            self.readings.values_mut().for_each(halve);
            (self.reading_count, self.step_ns) = (READINGS / 2, 2 * self.step_ns);
        } else if self.reading_count == READINGS {
            self.readings.values_mut().for_each(|all| _ = all.remove(0));
            self.reading_count -= 1;
        }
        for (context, readings) in &mut self.readings {
            readings.push(live.get(context).copied().unwrap_or(0));
        }
        self.reading_count += 1;
        self.next_reading_ns += self.step_ns;
    }

    /// Starts the readings over, after the live blocks have been censored.
    pub(super) fn restart(&mut self, ns: u64) {
        // A reading walks every context, so an event with an old time must not make one due again.
        let ns = ns.max(self.next_reading_ns.saturating_sub(self.step_ns));
        // The first reading is the empty one at `ns`.
        (self.readings, self.reading_count) = (FxHashMap::default(), 1);
        (self.step_ns, self.next_reading_ns) = (FIRST_READING_STEP_NS, ns + FIRST_READING_STEP_NS);
        self.due_ns = self.due_ns.min(self.next_reading_ns);
    }

    /// Starts the readings over with the heap as it is, so that adopted blocks are no growth.
    pub fn start_from_level(&mut self, ns: u64) {
        (self.readings, self.reading_count) = (FxHashMap::default(), 0);
        (self.step_ns, self.next_reading_ns, self.due_ns) = (FIRST_READING_STEP_NS, ns, ns);
    }

    #[inline]
    pub(super) fn note_total(&mut self, total: u64) {
        if let Some(most) = self.timeline.live_bytes.last_mut() {
            *most = total.max(*most);
        }
    }

    #[inline]
    pub(super) fn record_lifetime(&mut self, size: u64, lifetime_us: u64, weight: u32) {
        let count = cell(cell(&mut self.size_lifetimes, size), lifetime_us);
        *count = count.saturating_add(weight.into());
    }

    pub(super) fn readings(&self) -> impl Iterator<Item = (usize, &[u64])> {
        self.readings.iter().map(|(&context, readings)| (context, &readings[..]))
    }

    /// From the first reading until `now_ns`.
    pub(super) fn span_ns(&self, now_ns: u64) -> std::ops::Range<u64> {
        self.next_reading_ns.saturating_sub(self.reading_count as u64 * self.step_ns)..now_ns
    }

    pub(super) fn readings_of(&self, context: usize) -> Vec<u64> {
        self.readings.get(&context).cloned().unwrap_or_default()
    }

    pub fn timeline(&self) -> Timeline {
        self.timeline.clone()
    }

    pub fn size_lifetimes(&self) -> SizeLifetimeHistogram {
        let mut histogram = SizeLifetimeHistogram::default();
        for (row, size) in self.size_lifetimes.iter().zip(0..) {
            row.iter()
                .zip(0..)
                .filter(|it| *it.0 > 0)
                .for_each(|(&count, lifetime)| histogram.add(size, lifetime, count));
        }
        histogram
    }
}

/// The entry for a value's bucket.
#[inline(always)]
fn cell<T: Default>(entries: &mut Vec<T>, value: u64) -> &mut T {
    let index = usize::from(Distribution::bucket_of(value));
    if entries.len() <= index {
        std::hint::cold_path();
        entries.resize_with(index + 1, T::default);
    }
    &mut entries[index]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn restarts_at_old_times_do_not_repeat_the_readings() {
        let mut random = fastrand::Rng::with_seed(2);
        let (mut history, now_ns, mut walks) = (History::default(), 1 << 62, 0);
        for _ in 0..10_000 {
            history.restart(random.u64(..now_ns));
            history.advance(now_ns, 1, std::iter::once(1).inspect(|_| walks += 1));
        }
        assert!(walks < 10, "{walks}");
    }

    #[test]
    fn a_long_gap_keeps_the_readings_on_their_grid() {
        let [mut stepped, mut jumped] = [(); 2].map(|()| History::default());
        let end_ns = 100_000 * 1_000_000_000;
        (0..=end_ns).step_by(1_000_000_000).for_each(|ns| stepped.advance(ns, 7, [7].into_iter()));
        jumped.advance(end_ns, 7, [7].into_iter());
        let state = |it: History| (it.readings_of(0), it.step_ns, it.next_reading_ns);
        assert_eq!(state(jumped), state(stepped));
    }
}
