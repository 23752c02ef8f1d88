//! Two busy copies share one CPU, so the scheduler interleaves them every few milliseconds.

use std::process::Command;

use anyhow::Result;

use super::batches::{self, let_pass, within};
use super::seen::Seen;
use super::stage::Stage;
use super::{Lengths, Outcome, rated};
use crate::command::CommandExt;
use crate::fixtures;
use crate::prometheus::background::Background;

/// With the loop, these fill the default quota of links on a file.
const IDLE_NEIGHBOURS: usize = 31;

pub fn tight(stage: &Stage, lengths: Lengths) -> Result<Outcome> {
    measure(stage, lengths, stage.both(|side| batches::start(side, &[], &[]))?)
}

pub fn among_idle(stage: &Stage, lengths: Lengths) -> Result<Outcome> {
    stage.selected.compile("rated")?;
    let start = || rated::start(&stage.selected, IDLE_NEIGHBOURS, "pairs", 1);
    let _idle = stage.cpus.elsewhere(start)?;
    tight(stage, lengths)
}

pub fn dlopen(stage: &Stage, lengths: Lengths) -> Result<Outcome> {
    let copies = stage.both(|side| {
        let mut compile = fixtures::compile("gcc", "small_unit.c", &side.path("small.so"));
        compile.args(["-shared", "-fPIC"]).run()?;
        batches::start(side, &[], &["./small.so"])
    })?;
    measure(stage, lengths, copies)
}

pub fn starved(stage: &Stage, lengths: Lengths) -> Result<Outcome> {
    // The copies run too seldom for drift to cancel, so their work is of a kind that drifts little.
    let copies = stage.both(|side| batches::start(side, &["nice", "-n", "19"], &["mixed"]))?;
    let mut hog = Command::new("sh");
    let _hog = Background::start(hog.args(["-c", "while :; do :; done"]), &stage.twin.path("hog"))?;
    measure(stage, lengths, copies)
}

fn measure(stage: &Stage, lengths: Lengths, copies: [Background; 2]) -> Result<Outcome> {
    let_pass(lengths.warm_up);
    let control = let_pass(lengths.control);
    let daemon = stage.start_daemon()?;
    let measured = let_pass(lengths.measured);
    let seen = Seen::by(daemon, stage)?;
    let reported = seen.reported_percent(Some(copies[0].pid()));

    let batches = batches::finish(copies)?;
    let control = batches::control(&batches, &control)?;
    // A probed batch of a starved copy can take seconds, so the one under way at the end counts.
    let under_way = batches[0].iter().find(|it| it.end >= measured.end);
    let end = under_way.map_or(measured.end, |it| it.end.next_up());
    let loss = control.loss(&within(&batches, &(measured.start..end)))?;
    let reported = reported.map(|it| (it, loss.percent));
    Ok(Outcome { control, loss, seen, reported, recovery_seconds: None })
}
