//! A quiet, probed process turns busy just after memprofd was stopped.

use std::fs;
use std::ops::Range;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result, ensure};

use super::batches::{self, Batch, let_pass, within};
use super::loss::STALL_FACTOR;
use super::seen::Seen;
use super::stage::Stage;
use super::{Lengths, Outcome};
use crate::bench::governed_shares::Profile;
use crate::prometheus::background::Background;

/// How long the probes may stay. The loss is measured from then on.
pub const GRACE: Duration = Duration::from_secs(1);
/// From the first breakpoint until all are set.
const SETTLING: Duration = Duration::from_millis(500);
/// It is back at full speed when this many batches in a row have not stalled.
const GOOD_BATCHES: usize = 20;

pub fn daemon(stage: &Stage, lengths: Lengths) -> Result<Outcome> {
    let mut scene = Scene::quiet(stage, lengths)?;
    let mut daemon = stage.start_daemon()?;
    let quiet = scene.await_probes()?;
    daemon.process.signal(libc::SIGSTOP)?;
    let busy = scene.turn_busy(&daemon.process, lengths)?;
    daemon.process.signal(libc::SIGCONT)?;
    // It needs a moment to learn what it missed.
    let end = let_pass(GRACE).end;
    scene.finish(Seen::by(daemon, stage)?, quiet.start..end, busy)
}

pub fn attach(stage: &Stage, lengths: Lengths) -> Result<Outcome> {
    let mut scene = Scene::quiet(stage, lengths)?;
    let [output, no_daemon, log] = ["out", "run", "attach.log"].map(|it| stage.selected.path(it));
    let mut command = Command::new(&stage.memprofd);
    command.args(["attach", &scene.copies[0].pid().to_string(), "-o"]).arg(&output);
    // A shell gives a job its own group, and Ctrl-Z goes to all of that.
    command.arg("--runtime-dir").arg(no_daemon).process_group(0);
    let mut attach = stage.cpus.elsewhere(|| Background::start(&mut command, &log))?;
    let group = attach.pid().cast_signed();
    // SAFETY: killpg takes no pointer, and the group is ours until we have waited for its leader.
    let signal_job = |signal| unsafe { libc::killpg(group, signal) };

    let quiet = scene.await_probes().with_context(|| attach.output().unwrap_or_default())?;
    signal_job(libc::SIGTSTP);
    let busy = scene.turn_busy(&attach, lengths)?;
    signal_job(libc::SIGCONT);
    attach.terminate()?;
    let seen = Seen { processes: None, profile: Profile::read(&stage.memprofd, &output)? };
    scene.finish(seen, quiet.start..busy.end, busy)
}

struct Scene {
    copies: [Background; 2],
    control: Range<f64>,
}

impl Scene {
    fn quiet(stage: &Stage, lengths: Lengths) -> Result<Self> {
        let copies = stage.both(|side| batches::start(side, &[], &[]))?;
        let_pass(lengths.warm_up);
        let mut scene = Self { copies, control: let_pass(lengths.control) };
        scene.toggle().map(|()| scene)
    }

    fn toggle(&mut self) -> Result<()> {
        self.copies.iter_mut().try_for_each(|copy| copy.signal(libc::SIGUSR1))
    }

    fn await_probes(&mut self) -> Result<Range<f64>> {
        let start = batches::now();
        self.copies[0].await_line("probed").ok().context("it was never probed")?;
        Ok(start..let_pass(SETTLING).end)
    }

    fn turn_busy(&mut self, memprofd: &Background, lengths: Lengths) -> Result<Range<f64>> {
        let start = batches::now();
        self.toggle()?;
        let end = let_pass(GRACE + lengths.measured).end;
        let status = fs::read_to_string(format!("/proc/{}/status", memprofd.pid()))?;
        ensure!(status.contains("State:\tT"), "memprofd did not stop:\n{}", memprofd.output()?);
        Ok(start..end)
    }

    /// What memprofd reports covers all the time that it `watched`, the first second included.
    fn finish(self, seen: Seen, watched: Range<f64>, busy: Range<f64>) -> Result<Outcome> {
        let batches = batches::finish(self.copies)?;
        let control = batches::control(&batches, &self.control)?;
        let all = within(&batches, &watched);
        let usable = all[0].usable + (busy.start - watched.start);
        let lost_in_all = 100.0 * control.loss(&all)?.extra_seconds / usable;
        Ok(Outcome {
            loss: control.loss(&within(&batches, &(busy.start + GRACE.as_secs_f64()..busy.end)))?,
            reported: seen.reported_percent(None).map(|it| (it, lost_in_all)),
            recovery_seconds: Some(recovery(&batches[0], &busy, all[1].median())),
            control,
            seen,
        })
    }
}

/// Infinite if it was slow for as long as memprofd was stopped.
fn recovery(batches: &[Batch], busy: &Range<f64>, usual: f64) -> f64 {
    let batches = Vec::from_iter(batches.iter().filter(|it| busy.contains(&it.end)));
    let is_fast = |run: &&[&Batch]| run.iter().all(|it| it.usable <= STALL_FACTOR * usual);
    batches.windows(GOOD_BATCHES).find(is_fast).map_or(f64::INFINITY, |run| run[0].end - busy.start)
}
