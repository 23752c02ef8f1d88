//! The tables of the budget section.

use std::fmt;

use super::stopped::GRACE;
use super::{Outcome, Row};
use crate::bench::table::{Scorecard, Table, Target};

const MOST_LOST_PERCENT: f64 = 1.5;
/// Below this, a factor between two overheads means nothing.
const NEGLIGIBLE_PERCENT: f64 = 0.3;
const SEVERAL_CONTEXTS: f64 = 3.0;

pub struct Report {
    losses: Table<9>,
    captured: Table<6>,
    scorecard: Scorecard,
}

impl Report {
    pub fn new() -> Self {
        Self {
            losses: Table::new([
                "Workload",
                "Lost, %",
                "Stalls, %",
                "Pace",
                "Reported, %",
                "Bias taken off, %",
                "Noise: lost, %",
                "Noise: stalls, %",
                "Noise: pace",
            ]),
            captured: Table::new([
                "Workload",
                "Allocations",
                "Windows",
                "Contexts",
                "With named frames",
                "Processes at the end",
            ]),
            scorecard: Scorecard::new(),
        }
    }

    pub fn add(&mut self, row: Row, outcome: &Outcome) {
        let (name, Outcome { control, loss, seen, reported, .. }) = (row.title(), outcome);
        self.losses.row([
            &name,
            &format!("{:.2}", loss.percent),
            &format!("{:.2}", loss.stalls_percent),
            &format!("{:.3}", loss.pace),
            &reported.map_or("-".into(), |(reported, _)| format!("{reported:.2}")),
            &format!("{:.2}", 100.0 * (control.bias.cpu - 1.0)),
            &format!("{:.2}", control.noise.percent),
            &format!("{:.2}", control.noise.stalls_percent),
            &format!("{:.3}", control.noise.pace),
        ]);
        self.captured.row([
            &name,
            &seen.allocations(),
            &seen.windows().map_or("-".into(), |it| it.to_string()),
            &seen.profile.contexts(),
            &seen.profile.named_contexts(),
            &seen.states(),
        ]);
        self.judge(row, outcome);
    }

    fn judge(&mut self, row: Row, outcome: &Outcome) {
        let (card, figure) = (&mut self.scorecard, |what| format!("{}: {what}", row.title()));
        let most_lost = Target::AtMost(MOST_LOST_PERCENT);
        card.judge(&figure("percent lost"), outcome.loss.percent, 2, most_lost);
        if let Some((reported, measured)) = outcome.reported {
            card.record(
                &figure("percent reported, and measured"),
                &format!("{reported:.2} and {measured:.2}"),
                &format!("within a factor of 2, or both under {NEGLIGIBLE_PERCENT}"),
                agree(reported, measured),
            );
        }
        if let Some(seconds) = outcome.recovery_seconds {
            let target = Target::AtMost(GRACE.as_secs_f64());
            card.judge(&figure("seconds until full speed"), seconds, 2, target);
        }
        if matches!(row, Row::Nginx | Row::Postgres) {
            let named = outcome.seen.profile.named_contexts() as f64;
            let target = Target::AtLeast(SEVERAL_CONTEXTS);
            card.judge(&figure("contexts with named frames"), named, 0, target);
        }
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}\n{}\n{}", self.losses, self.captured, self.scorecard)
    }
}

fn agree(reported: f64, measured: f64) -> bool {
    let (less, more) = (reported.min(measured), reported.max(measured));
    more < NEGLIGIBLE_PERCENT || more <= 2.0 * less
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn overheads_agree_within_a_factor_of_two_or_when_both_are_small() {
        assert!(agree(0.5, 1.0) && agree(1.0, 0.5) && agree(0.2, -0.1));
        assert!(!agree(0.4, 1.0) && !agree(1.0, 0.4) && !agree(0.4, -0.1));
    }
}
