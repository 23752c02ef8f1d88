//! What ticks cost a program that is being recorded anyway.

use anyhow::Result;

use super::Subject;
use super::profile::Memprofd;
use super::samples::Samples;
use super::table::{Scorecard, Table, Target};

const HZ: u32 = 1000;

pub fn print<'a>(
    memprofd: &Memprofd,
    subjects: impl Iterator<Item = &'a Subject>,
    repeats: u32,
    scorecard: &mut Scorecard,
) -> Result<()> {
    let mut table = Table::new(["Program", "Seconds without ticks", "% slower with ticks"]);
    let mut medians = Samples::default();
    for subject in subjects {
        eprintln!("timing {}", subject.program.name);
        let seconds = |hz| memprofd.seconds_of_work(&subject.binary, hz);
        let [mut baseline, mut percent]: [Samples; 2] = Default::default();
        for repeat in 0..repeats {
            // The order alternates, so that drift in the machine's speed favours neither.
            let (without, with) = if repeat % 2 == 0 {
                (seconds(0)?, seconds(HZ)?)
            } else {
                let with = seconds(HZ)?;
                (seconds(0)?, with)
            };
            baseline.push(without);
            percent.push((with / without - 1.0) * 100.0);
        }
        table.row([&subject.program.name, &baseline.with_spread(2), &percent.with_spread(1)]);
        medians.push(percent.median());
    }
    println!(
        "\n### Slowdown at {HZ} Hz\n\nAgainst `--access-hz 0`, by the program's own clock. Medians \
         of {repeats} interleaved pairs, with the least and the most.\n{table}"
    );
    for (which, percent) in [("median", medians.median()), ("worst", medians.most())] {
        let figure = format!("% slower at {HZ} Hz, {which} program");
        scorecard.judge(&figure, percent, 1, Target::AtMost(2.5));
    }
    Ok(())
}
