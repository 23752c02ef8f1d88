//! Judges a site by the ages of its survivors, and by the ages at which its other blocks died.
//!
//! A leak's blocks stop dying past some age, and it has survivors of every age from there on.
//! The blocks of a cache or a pool go on dying, or all date from the time when it filled.

use super::{SECOND, Survivor};

/// A block counts only once it has been found intact at this age.
pub(super) const MIN_AGE_NS: u64 = 5 * SECOND;

/// Ages fall into steps that are each √2 times as old as the one before, from the least age on.
const AGE_STEPS: usize = 24;

/// The survivors must come from this many windows.
const MIN_WINDOWS: usize = 5;

/// Their ages must reach this many times the age from which they count.
const MIN_SPAN_PER_AGE: f64 = 3.0;

/// Of the blocks that reach that age, this many may die for each one that survives.
const MAX_DEATHS_PER_SURVIVOR: f64 = 0.1;

/// A site cannot keep more than this many times what its process gains.
const MAX_RATE_PER_GROWTH: f64 = 2.0;

/// The blocks that were lost, by the age at which they were last found intact.
#[derive(Clone, Default)]
pub(super) struct Deaths([DeathsAtAge; AGE_STEPS]);

#[derive(Clone, Copy, Default)]
struct DeathsAtAge {
    /// Both count in blocks that the windows left, whether or not those were followed.
    by_reading: f32,
    /// With all that the recaptures stand for in the gaps.
    by_recapture: f32,
    recaptures: u32,
}

impl Deaths {
    /// For a block that was recaptured, `odds` is the time of gaps for each time of windows.
    pub fn add(&mut self, block: &Survivor, odds: Option<f32>) {
        let Some(step) = step_of(block.intact_age_ns) else { return };
        let at_age = &mut self.0[step];
        match odds {
            None => at_age.by_reading += 1.0 / block.share,
            Some(odds) => {
                at_age.by_recapture += (1.0 + odds) / block.share;
                at_age.recaptures = at_age.recaptures.saturating_add(1);
            }
        }
    }

    /// Where blocks look alike, only the few deaths that fall into a window are seen, and each
    /// stands for many. Where readings show deaths, one recapture is chance, and is left out.
    fn from(&self, step: usize) -> f64 {
        let sum = |of: fn(&DeathsAtAge) -> f64| self.0[step..].iter().map(of).sum::<f64>();
        let recaptures = sum(|it| it.recaptures.into()).max(1.0);
        let by_reading = sum(|it| it.by_reading.into());
        let chance = if by_reading > 0.0 { 1.0 / recaptures } else { 0.0 };
        by_reading + sum(|it| it.by_recapture.into()) * (1.0 - chance)
    }
}

fn step_of(age_ns: u64) -> Option<usize> {
    let step = 2.0 * (age_ns as f64 / MIN_AGE_NS as f64).log2();
    (age_ns >= MIN_AGE_NS).then(|| (step as usize).min(AGE_STEPS - 1))
}

/// The survivors that make a site a candidate.
pub(super) struct Verdict {
    step: usize,
    /// For how long the site has left survivors.
    span_ns: u64,
    /// The part of that time from which they are old enough to count.
    pub seconds: f64,
    pub bytes_per_second: f64,
    /// The lower, the surer.
    doubt: f64,
}

impl Verdict {
    /// `blocks` are the site's survivors, youngest first. `growth` gives the rate at which the
    /// process has grown over a span.
    pub fn of(
        blocks: &[&Survivor],
        deaths: &[&Deaths],
        ns: u64,
        growth: impl Fn(u64) -> Option<f64>,
    ) -> Option<Self> {
        let steps = 0..=step_of(blocks.last()?.age_ns(ns))?;
        let verdicts = steps.filter_map(|step| {
            let deaths = deaths.iter().map(|it| it.from(step)).sum();
            Self::at_age(step, blocks, deaths, ns, &growth)
        });
        verdicts.min_by(|a, b| a.doubt.total_cmp(&b.doubt))
    }

    fn at_age(
        step: usize,
        all: &[&Survivor],
        deaths: f64,
        ns: u64,
        growth: impl Fn(u64) -> Option<f64>,
    ) -> Option<Self> {
        let old = Vec::from_iter(all.iter().filter(|it| step_of(it.intact_age_ns) >= Some(step)));
        let windows = old.chunk_by(|a, b| a.since_ns == b.since_ns);
        let ages = Vec::from_iter(windows.map(|it| it[0].age_ns(ns) as f64));
        let count: f64 = old.iter().map(|it| 1.0 / f64::from(it.share)).sum();
        if ages.len() < MIN_WINDOWS || deaths > MAX_DEATHS_PER_SURVIVOR * count {
            return None;
        }

        // A block is read when its age has grown by half, so the count begins between those ages.
        let least_ns = MIN_AGE_NS as f64 * 2f64.powf(step as f64 / 2.0);
        let (first_ns, sure_ns) = (1.2 * least_ns, 1.5 * least_ns);
        // A few blocks from long before the leak must not stretch its span.
        let span_ns = ages[ages.len() - 1].min(3.0 * ages[ages.len() / 2] - 2.0 * least_ns);
        let pause = (5.0 / ages.len() as f64).clamp(0.2, 0.6);
        let goes_on = ages[0] <= sure_ns + pause * (span_ns - sure_ns)
            && all[0].age_ns(ns) as f64 <= pause * span_ns;
        if span_ns < MIN_SPAN_PER_AGE * least_ns || !goes_on {
            return None;
        }

        let mut verdict = Self {
            step,
            span_ns: span_ns as u64,
            seconds: (span_ns - first_ns) * 1e-9,
            bytes_per_second: 0.0,
            doubt: deaths / count + 1.0 / ages.len() as f64,
        };
        let bytes: f64 = all.iter().filter(|it| verdict.counts(it, ns)).map(|it| it.bytes()).sum();
        verdict.bytes_per_second = bytes / verdict.seconds;
        let least_rate = verdict.bytes_per_second * (1.0 - 1.0 / (ages.len() as f64).sqrt());
        (least_rate <= MAX_RATE_PER_GROWTH * growth(verdict.span_ns)?).then_some(verdict)
    }

    pub fn counts(&self, block: &Survivor, ns: u64) -> bool {
        step_of(block.intact_age_ns) >= Some(self.step) && block.age_ns(ns) <= self.span_ns
    }
}
