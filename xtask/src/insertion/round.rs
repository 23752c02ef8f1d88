//! One round of the stress run: a fresh target, and the insertions into it.

use std::io::{self, PipeWriter, Write};
use std::path::Path;
use std::process::Command;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use serde_json::Value;

use super::writes::Writes;
use super::{ATTACHED, INSERTED, has_sampler};
use crate::command::CommandExt;
use crate::prometheus::background::{Background, eventually_every};
use crate::random::Random;
use crate::watchful::{COMPARING_PLUGIN, PLAIN_PLUGIN, SLOW_DOWN, Variant};

/// Small, so that every thread and child is in the sampler often.
const SAMPLE: &str = "8KiB";
/// The default would widen the interval for a target that forks and switches this often.
const BUDGET: &str = "100%";
const POLL: Duration = Duration::from_millis(1);
/// The shares of the kills that are aimed before and after the insertion.
const EARLY_SHARE: f64 = 0.05;
const LATE_SHARE: f64 = 0.15;

/// How long memprofd took until its first write, from then until it had inserted, and from then
/// until it had attached.
#[derive(Clone, Copy)]
pub struct Timing {
    pub preparing: Duration,
    pub inserting: Duration,
    pub attaching: Duration,
}

/// How far memprofd had come when it died.
#[derive(Clone, Copy, Debug)]
pub enum Phase {
    Unwritten,
    Written,
    Mapped,
    Inserted,
}

pub struct Round<'a> {
    memprofd: &'a Path,
    folder: &'a Path,
    target: Background,
    input: PipeWriter,
    commands: usize,
}

impl<'a> Round<'a> {
    pub fn start(memprofd: &'a Path, variant: &Variant, folder: &'a Path) -> Result<Self> {
        let ((reader, input), log) = (io::pipe()?, folder.join("target.log"));
        let target = Background::start_with_input(&mut variant.command(), reader.into(), &log)?;
        let mut round = Self { memprofd, folder, target, input, commands: 0 };
        await_output(&mut round.target, |it| it.contains("ready\n")).context("the target")?;
        Ok(round)
    }

    /// Fails unless the profile has samples from the sampler.
    pub fn insert(&mut self) -> Result<Timing> {
        let (writes, start) = (Writes::watch(self.target.pid())?, Instant::now());
        let mut attach = self.attach("whole")?;
        await_write(&writes, &mut attach)?;
        let preparing = start.elapsed();
        await_output(&mut attach, |it| it.contains(INSERTED)).context("memprofd")?;
        let inserting = start.elapsed() - preparing;
        self.send(SLOW_DOWN);
        await_output(&mut attach, |it| it.contains(ATTACHED)).context("memprofd")?;
        let attaching = start.elapsed() - preparing - inserting;
        self.await_progress(PLAIN_PLUGIN)?;
        self.await_progress(COMPARING_PLUGIN)?;
        self.send(SLOW_DOWN);
        ensure!(has_sampler(self.target.pid()), "the sampler is not mapped");
        attach.signal(libc::SIGTERM)?;
        await_success(&mut attach).context("memprofd")?;

        let mut report = Command::new(self.memprofd);
        report.args(["report", "--format", "json"]).arg(self.folder.join("whole"));
        let report: Value = serde_json::from_str(&report.capture()?.stdout)?;
        let mut processes = report["processes"].as_array().into_iter().flatten();
        let own = processes.find(|it| it["pid"] == self.target.pid()).context("no profile")?;
        ensure!(own["source"] == "shim", "the profile's source is {}", own["source"]);
        ensure!(own["alloc_count"].as_u64() > Some(0), "the profile is empty");
        Ok(Timing { preparing, inserting, attaching })
    }

    /// Aims by the `usual` timing.
    pub fn insert_and_kill(&mut self, usual: Timing, random: &mut Random) -> Result<Phase> {
        let writes = Writes::watch(self.target.pid())?;
        let mut attach = self.attach("killed")?;
        let aim = random.share();
        let delay = if aim < EARLY_SHARE {
            random.part_of(usual.preparing)
        } else if aim < EARLY_SHARE + LATE_SHARE {
            await_output(&mut attach, |it| it.contains(INSERTED)).context("memprofd")?;
            random.part_of(2 * usual.attaching)
        } else {
            await_write(&writes, &mut attach)?;
            // The first steps are the quickest.
            usual.inserting.mul_f64(random.share().powi(2))
        };
        thread::sleep(delay);
        ensure!(attach.is_running()?, "memprofd ended by itself:\n{}", attach.output()?);
        attach.signal(libc::SIGKILL)?;
        let was_mapped = has_sampler(self.target.pid());
        eventually_every(POLL, || attach.status()?.context("SIGKILL did not end memprofd"))?;
        self.await_progress(PLAIN_PLUGIN)?;
        Ok(if attach.output()?.contains(INSERTED) {
            Phase::Inserted
        } else if was_mapped {
            Phase::Mapped
        } else if writes.have_begun(Duration::ZERO) {
            Phase::Written
        } else {
            Phase::Unwritten
        })
    }

    /// Has each of the target's threads take more steps, with this plugin.
    pub fn await_progress(&mut self, plugin: &str) -> Result<()> {
        self.commands += 1;
        self.send(plugin);
        let is_done = |output: &str| output.matches("done\n").count() == self.commands;
        await_output(&mut self.target, is_done).context("the target")
    }

    /// Fails if the target has noticed anything.
    pub fn finish(mut self) -> Result<()> {
        drop(self.input);
        await_success(&mut self.target).context("the target")?;
        let (output, done) = (self.target.output()?, "done\n".repeat(self.commands));
        ensure!(output == format!("ready\n{done}unharmed\n"), "the target printed:\n{output}");
        Ok(())
    }

    fn send(&mut self, command: &str) {
        // If the target has died, its output says more than the broken pipe.
        let _ = self.input.write_all(command.as_bytes());
    }

    fn attach(&self, name: &str) -> Result<Background> {
        let output = self.folder.join(name);
        let mut attach = super::command(self.memprofd, self.target.pid(), &output);
        Background::start(
            attach.args(["--sample", SAMPLE, "--budget", BUDGET]),
            &output.with_extension("log"),
        )
    }
}

/// A second attach may have nothing left to write.
fn await_write(writes: &Writes, attach: &mut Background) -> Result<()> {
    eventually_every(Duration::ZERO, || {
        let is_over =
            |it: &mut Background| anyhow::Ok(!it.is_running()? || it.output()?.contains(INSERTED));
        ensure!(writes.have_begun(5 * POLL) || is_over(attach)?, "memprofd writes nothing");
        Ok(())
    })
}

fn await_output(process: &mut Background, is_there: impl Fn(&str) -> bool) -> Result<()> {
    let (ended, output) = eventually_every(2 * POLL, || {
        let (ended, output) = (process.status()?, process.output()?);
        ensure!(ended.is_some() || is_there(&output), "it has printed only:\n{output}");
        Ok((ended, output))
    })?;
    match ended {
        Some(status) => bail!("it ended with {status}:\n{output}"),
        None => Ok(()),
    }
}

fn await_success(process: &mut Background) -> Result<()> {
    let status = eventually_every(10 * POLL, || process.status()?.context("it does not end"))?;
    ensure!(status.success(), "it ended with {status}:\n{}", process.output()?);
    Ok(())
}
