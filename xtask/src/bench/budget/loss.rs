//! What a copy lost, from its units of work and its twin's.

use anyhow::{Result, ensure};

use crate::bench::samples::Samples;

/// A unit that takes this many times the median has stalled.
pub const STALL_FACTOR: f64 = 2.0;

/// What one copy did in a span of time. All times are seconds.
#[derive(Default)]
pub struct Work {
    pub units: Vec<f64>,
    /// With its children.
    pub cpu: f64,
    /// The time that it could use.
    pub usable: f64,
}

impl Work {
    pub fn median(&self) -> f64 {
        Samples::from_iter(self.units.iter().copied()).median()
    }

    fn stalled_share(&self) -> f64 {
        let median = self.median();
        let stalls = self.units.iter().filter(|&&unit| unit > STALL_FACTOR * median);
        stalls.map(|unit| unit - median).sum::<f64>() / self.usable
    }
}

pub struct Loss {
    /// The CPU time that the twin would not have needed for the same work.
    pub extra_seconds: f64,
    /// That, of the time that the copy could use.
    pub percent: f64,
    pub stalls_percent: f64,
    /// The median unit, as a multiple of what the twin's predicts.
    pub pace: f64,
}

/// The copy's figures for a unit, as multiples of the twin's.
///
/// With no daemon they can still be a few percent from 1, and stay so while the copies live.
#[derive(Clone, Copy)]
pub struct Ratios {
    pub cpu: f64,
    pub pace: f64,
}

impl Ratios {
    fn of([copy, twin]: &[Work; 2]) -> Result<Self> {
        ensure!(!copy.units.is_empty() && !twin.units.is_empty(), "a copy finished no work");
        let cpu = |work: &Work| work.cpu / work.units.len() as f64;
        Ok(Self { cpu: cpu(copy) / cpu(twin), pace: copy.median() / twin.median() })
    }

    fn loss(self, works: &[Work; 2]) -> Result<Loss> {
        let (now, [copy, twin]) = (Self::of(works)?, works);
        let extra_seconds = copy.cpu * (1.0 - self.cpu / now.cpu);
        Ok(Loss {
            extra_seconds,
            percent: 100.0 * extra_seconds / copy.usable,
            stalls_percent: 100.0 * (copy.stalled_share() - twin.stalled_share()),
            pace: now.pace / self.pace,
        })
    }
}

/// What the two copies did with no daemon.
pub struct Control {
    pub bias: Ratios,
    /// What the second half seems to lose, judged by the first.
    pub noise: Loss,
}

impl Control {
    pub fn of(mut first: [Work; 2], second: [Work; 2]) -> Result<Self> {
        let noise = Ratios::of(&first)?.loss(&second)?;
        for (whole, half) in first.iter_mut().zip(second) {
            whole.units.extend(half.units);
            whole.cpu += half.cpu;
            whole.usable += half.usable;
        }
        Ok(Self { bias: Ratios::of(&first)?, noise })
    }

    /// What the copy lost in a later span, net of the bias.
    pub fn loss(&self, works: &[Work; 2]) -> Result<Loss> {
        self.bias.loss(works)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const ALIKE: [&[f64]; 2] = [&[1.0], &[1.0]];

    fn works(units: [&[f64]; 2]) -> [Work; 2] {
        units.map(|units| {
            let total = units.iter().sum();
            Work { units: units.to_vec(), cpu: total, usable: total }
        })
    }

    fn figures(control: [&[f64]; 2], measured: [&[f64]; 2]) -> [f64; 3] {
        let control = Control::of(works(control), works(control)).unwrap();
        let loss = control.loss(&works(measured)).unwrap();
        [loss.percent, loss.stalls_percent, loss.pace]
    }

    #[test]
    fn stalls_and_pace_show_apart_and_both_count_as_lost() {
        assert_eq!(figures(ALIKE, [&[1.0, 1.0, 1.0, 5.0], &[1.0; 8]]), [50.0, 50.0, 1.0]);
        assert_eq!(figures(ALIKE, [&[4.0; 2], &[1.0; 8]]), [75.0, 0.0, 4.0]);
    }

    #[test]
    fn what_the_twin_suffers_too_is_no_loss() {
        assert_eq!(figures(ALIKE, [&[2.0, 9.0, 2.0], &[9.0, 2.0, 2.0]]), [0.0, 0.0, 1.0]);
    }

    #[test]
    fn a_bias_neither_counts_as_a_loss_nor_hides_one() {
        assert_eq!(figures([&[2.0], &[1.0]], [&[2.0], &[1.0]]), [0.0, 0.0, 1.0]);
        assert_eq!(figures([&[1.0], &[2.0]], [&[2.0], &[2.0]]), [50.0, 0.0, 2.0]);
    }
}
