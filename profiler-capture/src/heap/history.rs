//! Readings of the live bytes over time, in bounded room: as they fill it, their step doubles.

use rustc_hash::FxHashMap;

use profiler_profile::snapshot::{Distribution, SizeLifetimeHistogram, Timeline};

const TIMELINE_STEPS: usize = 256;
const FIRST_TIMELINE_STEP_NS: u64 = 1_000_000;

const READINGS: usize = 32;
const FIRST_READING_STEP_NS: u64 = 250_000_000;

/// From here on the oldest reading is dropped instead, so that a late leak still shows.
const MAX_READING_STEP_NS: u64 = 256_000_000_000;

pub struct History {
    timeline: Timeline,
    lives: FxHashMap<(u8, u8), u64>,
    /// By context, for those that ever had live bytes at a reading.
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
            lives: FxHashMap::default(),
            readings: FxHashMap::default(),
            reading_count: 0,
            step_ns: FIRST_READING_STEP_NS,
            next_reading_ns: 0,
            due_ns: 0,
        }
    }
}

impl History {
    /// Nothing has changed since before `due_ns`, so the given bytes held all along.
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
                self.take_reading(&live);
            }
        }
        self.due_ns = timeline_due_ns.min(self.next_reading_ns);
    }

    fn take_reading(&mut self, live: &FxHashMap<usize, u64>) {
        if self.reading_count == READINGS {
            let doubles = self.step_ns < MAX_READING_STEP_NS;
            for readings in self.readings.values_mut() {
                *readings = match doubles {
                    true => readings.iter().copied().step_by(2).collect(),
                    false => readings[1..].to_vec(),
                };
            }
            (self.reading_count, self.step_ns) = match doubles {
                true => (READINGS / 2, 2 * self.step_ns),
                false => (READINGS - 1, self.step_ns),
            };
        }
        for (context, readings) in &mut self.readings {
            readings.push(live.get(context).copied().unwrap_or(0));
        }
        self.reading_count += 1;
        self.next_reading_ns += self.step_ns;
    }

    /// What was live is censored, so the readings start over.
    pub(super) fn restart(&mut self, ns: u64) {
        self.readings = FxHashMap::default();
        (self.reading_count, self.step_ns) = (0, FIRST_READING_STEP_NS);
        (self.next_reading_ns, self.due_ns) = (ns, ns);
    }

    #[inline]
    pub(super) fn note_total(&mut self, total: u64) {
        if let Some(most) = self.timeline.live_bytes.last_mut() {
            *most = total.max(*most);
        }
    }

    #[inline]
    pub(super) fn note_life(&mut self, size: u64, lifetime_us: u64, weight: u32) {
        let cell = (Distribution::bucket_of(size), Distribution::bucket_of(lifetime_us));
        *self.lives.entry(cell).or_default() += u64::from(weight);
    }

    pub(super) fn readings_of(&self, context: usize) -> Vec<u64> {
        self.readings.get(&context).cloned().unwrap_or_default()
    }

    pub fn timeline(&self) -> Timeline {
        self.timeline.clone()
    }

    pub fn lives(&self) -> SizeLifetimeHistogram {
        let mut lives = SizeLifetimeHistogram::default();
        self.lives.iter().for_each(|(&(size, lifetime), &count)| lives.add(size, lifetime, count));
        lives
    }
}
