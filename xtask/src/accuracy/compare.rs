//! Compares a profile with the instrumented run's counts, context by context.

use anyhow::{Result, ensure};

use super::profile::{Profile, Reported, Thresholds};
use super::programs::Program;
use super::truth::{Counted, Truth};

/// If more than this share of a program's bytes cannot be compared, the rest is not representative.
const MAX_UNPAIRED_SHARE: f64 = 0.01;

pub struct Comparison {
    pub program: &'static Program,
    pub seconds: f64,
    pub hz: u32,
    pub thresholds: Thresholds,
    /// The largest first.
    pub pairs: Vec<Pair>,
    /// Contexts that the instrumented run did not count, such as libc's own.
    pub unpaired: Vec<Reported>,
}

pub struct Pair {
    pub reported: Reported,
    pub counted: Counted,
    /// Measured on the clock of the profiled run.
    pub true_density: f64,
    pub is_truly_cold: bool,
}

impl Pair {
    fn new(reported: Reported, counted: Counted, thresholds: Thresholds) -> Self {
        let true_density = counted.density(reported.lifetime);
        let is_truly_cold =
            true_density < thresholds.density && reported.lifetime >= thresholds.lifetime;
        Self { reported, counted, true_density, is_truly_cold }
    }

    pub fn is_found(&self) -> bool {
        self.is_truly_cold && self.reported.is_cold()
    }

    pub fn is_missed(&self) -> bool {
        self.is_truly_cold && !self.reported.is_cold()
    }

    pub fn is_false_cold(&self) -> bool {
        !self.is_truly_cold && self.reported.is_cold()
    }
}

impl Comparison {
    pub fn new(program: &'static Program, truth: &Truth, profile: Profile) -> Result<Self> {
        let Profile { checksum, seconds, hz, thresholds, contexts } = profile;
        ensure!(checksum == truth.checksum, "the two builds computed different results");
        let (mut pairs, mut unpaired) = (Vec::new(), Vec::new());
        for reported in contexts {
            match truth.contexts.get(&reported.stack) {
                Some(twin) if (twin.count, twin.bytes) == (reported.count, reported.bytes) => {
                    pairs.push(Pair::new(reported, twin.clone(), thresholds));
                }
                _ => unpaired.push(reported),
            }
        }
        pairs.sort_by(|a, b| b.reported.bytes.total_cmp(&a.reported.bytes));

        let comparison = Self { program, seconds, hz, thresholds, pairs, unpaired };
        let true_bytes: f64 = truth.contexts.values().map(|counted| counted.bytes).sum();
        let missing = true_bytes - comparison.bytes(|_| true);
        ensure!(
            missing <= true_bytes * MAX_UNPAIRED_SHARE,
            "{missing} of {true_bytes} bytes are in contexts that the profile lacks or counts otherwise"
        );
        Ok(comparison)
    }

    pub fn bytes(&self, wanted: impl Fn(&Pair) -> bool) -> f64 {
        total_bytes(self.pairs.iter().filter(|pair| wanted(pair)).map(|pair| &pair.reported))
    }
}

pub fn total_bytes<'a>(contexts: impl IntoIterator<Item = &'a Reported>) -> f64 {
    // An empty `sum` would print as -0.
    contexts.into_iter().fold(0.0, |sum, context| sum + context.bytes)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// One block that memprofd calls cold, and whose instrumented run took 1000 s.
    fn called_cold(accesses_per_byte: f64, lifetime: f64) -> Pair {
        let reported = Reported {
            stack: Vec::new(),
            count: 1.0,
            bytes: 64.0,
            lifetime,
            accesses: 0.0,
            class: "cold".to_owned(),
            json: serde_json::Value::Null,
        };
        let density_sum = accesses_per_byte / 1e3;
        let counted = Counted { count: 1.0, lifetime_sum: 1e3, density_sum, ..Counted::default() };
        Pair::new(reported, counted, Thresholds::LLVM)
    }

    #[test]
    fn cold_is_false_for_a_busy_or_a_short_lived_context() {
        assert!(called_cold(9.9, 200.0).is_found());
        assert!(called_cold(10.1, 200.0).is_false_cold());
        assert!(called_cold(0.0, 199.0).is_false_cold());
    }
}
