//! The budget as its targets feel it.
//!
//! A machine's speed drifts by more than the budget. So each workload runs as two private copies,
//! finely interleaved on one CPU, and the daemon selects one. A span with no daemon comes first,
//! and gives the bias between the two, which is taken off, and the noise.

mod at_once;
mod batches;
pub mod fairness;
mod in_turn;
pub mod latency;
mod loss;
mod make;
mod nginx;
mod postgres;
mod rated;
mod report;
mod seen;
mod stage;
mod stopped;

use std::time::Duration;

use anyhow::{Context, Result};
use clap::ValueEnum;

use self::in_turn::Asked;
use self::loss::{Control, Loss};
use self::nginx::Nginx;
use self::postgres::Postgres;
use self::report::Report;
use self::seen::Seen;
use self::stage::Stage;
use super::{Bench, Extent};

const USUAL_SECONDS: u64 = 40;
const QUICK_SECONDS: u64 = 2;
/// A starved copy runs only a few times a second, and must do so in each half.
const SHORTEST_CONTROL: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, ValueEnum)]
enum Row {
    Fork,
    Threads,
    Dlopen,
    Switches,
    Starved,
    Tight,
    AmongIdle,
    Stopped,
    Suspended,
    Nginx,
    Postgres,
    Make,
}

impl Row {
    fn title(self) -> &'static str {
        match self {
            Self::Fork => "a fork for each request",
            Self::Threads => "threads that come and go",
            Self::Dlopen => "a dlopen loop",
            Self::Switches => "context switches",
            Self::Starved => "short of CPU",
            Self::Tight => "a tight malloc loop",
            Self::AmongIdle => "the loop among 31 idle processes",
            Self::Stopped => "busy after SIGSTOP to the daemon",
            Self::Suspended => "busy after Ctrl-Z on attach",
            Self::Nginx => "nginx",
            Self::Postgres => "PostgreSQL",
            Self::Make => "make -j",
        }
    }

    fn measure(self, stage: &Stage, lengths: Lengths) -> Result<Outcome> {
        let asked = |mode| in_turn::measure(stage, lengths, |side| Asked::fixture(side, mode));
        match self {
            Self::Fork => asked("fork"),
            Self::Threads => asked("threads"),
            Self::Switches => asked("switches"),
            Self::Dlopen => at_once::dlopen(stage, lengths),
            Self::Starved => at_once::starved(stage, lengths),
            Self::Tight => at_once::tight(stage, lengths),
            Self::AmongIdle => at_once::among_idle(stage, lengths),
            Self::Stopped => stopped::daemon(stage, lengths),
            Self::Suspended => stopped::attach(stage, lengths),
            Self::Nginx => in_turn::measure(stage, lengths, Nginx::start),
            Self::Postgres => in_turn::measure(stage, lengths, Postgres::start),
            Self::Make => {
                let total = lengths.warm_up + lengths.control + lengths.measured;
                in_turn::measure(stage, lengths, |side| make::start(side, total))
            }
        }
    }
}

/// The spans of a row, in their order.
#[derive(Clone, Copy)]
struct Lengths {
    warm_up: Duration,
    control: Duration,
    measured: Duration,
}

struct Outcome {
    control: Control,
    loss: Loss,
    seen: Seen,
    /// The percent that the daemon reports, and the percent measured over the same time.
    reported: Option<(f64, f64)>,
    /// From the signal that stopped memprofd until the copy was back at full speed.
    recovery_seconds: Option<f64>,
}

pub fn run(bench: &Bench, extent: &Extent) -> Result<()> {
    let measured = extent.length(if bench.quick { QUICK_SECONDS } else { USUAL_SECONDS });
    let control = SHORTEST_CONTROL.max(measured / 2);
    let lengths = Lengths { warm_up: measured / 20, control, measured };
    let mut report = Report::new();
    for row in extent.rows::<Row>()? {
        eprintln!("measuring {}", row.title());
        report.add(row, &row.measure(&Stage::new(bench)?, lengths).context(row.title())?);
    }
    println!(
        "\n## Beside a twin: one run of {measured:?}, after {control:?} with no daemon\n{report}"
    );
    Ok(())
}
