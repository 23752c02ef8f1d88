//! `memprofd attach --insert` on the program's processes, at random times and for random lengths.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};

use super::cell::Cell;
use super::evidence::{self, Log};
use super::mode::{Profiler, SAMPLE};
use crate::insertion::{self, ATTACHED, INSERTED};
use crate::prometheus::background::{Background, eventually};
use crate::random::Random;

const REFUSAL: &str = "cannot insert";
const IDLE: &str = "to call its allocator";
/// The chance of a new attach at each look, while there are few.
const START_CHANCE: f64 = 0.5;
const MAX_AT_ONCE: usize = 2;
const MAX_LENGTH: Duration = Duration::from_secs(3);
/// An attach to an idle process never begins, so it is ended after this long.
const MAX_WAIT: Duration = Duration::from_secs(15);
const KILLED_SHARE: f64 = 0.25;

struct Attach {
    memprofd: Background,
    /// When it is to get which signal. `None` once it has.
    end: Option<(Instant, i32)>,
    /// For how long it is to profile, until that has begun.
    length: Option<Duration>,
}

pub struct Inserter {
    memprofd: PathBuf,
    executable: PathBuf,
    profiles: PathBuf,
    random: Random,
    /// By the target's pid.
    running: BTreeMap<u32, Attach>,
    /// The processes that have been seen at a gate.
    gated: BTreeSet<u32>,
    is_at_gate: bool,
    attempts: usize,
    /// The processes in which the sampler was seen.
    inserted: BTreeSet<u32>,
    log: Log,
}

impl Inserter {
    pub fn new(cell: &Cell) -> Result<Self> {
        fs::create_dir_all(cell.profiles())?;
        Ok(Self {
            memprofd: cell.memprofd.clone(),
            executable: cell.program.executable.clone(),
            profiles: cell.profiles(),
            random: Random::unseeded(),
            running: BTreeMap::new(),
            gated: BTreeSet::new(),
            is_at_gate: true,
            attempts: 0,
            inserted: BTreeSet::new(),
            log: Log::default(),
        })
    }

    fn is_target(&self, pid: u32) -> bool {
        fs::read_link(format!("/proc/{pid}/exe")).is_ok_and(|it| it == self.executable)
    }

    /// The cell has a PID namespace of its own, so these are the copies' processes.
    fn targets(&self) -> Result<Vec<u32>> {
        let pids =
            fs::read_dir("/proc")?.filter_map(|it| it.ok()?.file_name().to_str()?.parse().ok());
        Ok(pids.filter(|&pid| self.is_target(pid)).collect())
    }

    fn start(&mut self, pid: u32, length: Duration, signal: i32) -> Result<()> {
        self.attempts += 1;
        let output = self.profiles.join(self.attempts.to_string());
        let mut command = insertion::command(&self.memprofd, pid, &output);
        let log = self.profiles.with_file_name(format!("attach-{}.log", self.attempts));
        let memprofd = Background::start(command.args(["--sample", SAMPLE]), &log)?;
        // A kill may fall at any moment, but an orderly attach gets time for samples.
        let is_killed = signal == libc::SIGKILL;
        let end = Some((Instant::now() + if is_killed { length } else { MAX_WAIT }, signal));
        let length = (!is_killed).then_some(length);
        self.running.insert(pid, Attach { memprofd, end, length });
        Ok(())
    }

    /// Signals those whose time is up, and notes how those that are over have ended.
    fn reap(&mut self) -> Result<()> {
        for (pid, mut attach) in std::mem::take(&mut self.running) {
            let (status, output) = (attach.memprofd.status()?, attach.memprofd.output()?);
            if output.contains(INSERTED) || insertion::has_sampler(pid) {
                self.inserted.insert(pid);
            }
            let Some(status) = status else {
                if let Some(length) = attach.length.take_if(|_| output.contains(ATTACHED)) {
                    attach.end = attach.end.map(|(_, signal)| (Instant::now() + length, signal));
                }
                if let Some((_, signal)) = attach.end.take_if(|it| it.0 <= Instant::now()) {
                    attach.memprofd.signal(signal)?;
                }
                self.running.insert(pid, attach);
                continue;
            };
            let last_words = evidence::own_words(&output).last().unwrap_or_default();
            let remark = match status.code() {
                Some(0) => "an attach left in order".to_owned(),
                None if attach.end.is_none() => "an attach was killed".to_owned(),
                Some(1) if !self.is_target(pid) => {
                    "a process ended before memprofd had attached".to_owned()
                }
                Some(1) if attach.end.is_none() && !output.contains(ATTACHED) => {
                    "an attach was ended before it had begun".to_owned()
                }
                Some(1) if output.contains(REFUSAL) => format!("refused: {last_words}"),
                _ => {
                    self.log.gaps.push(format!("an attach ended with {status}: {output}"));
                    continue;
                }
            };
            self.log.remarks.push(remark);
        }
        Ok(())
    }
}

impl Profiler for Inserter {
    fn observe(&mut self) -> Result<()> {
        self.reap()?;
        if self.is_at_gate || self.running.len() >= MAX_AT_ONCE {
            return Ok(());
        }
        let mut idle = self.targets()?;
        idle.retain(|pid| !self.running.contains_key(pid));
        if idle.is_empty() || self.random.share() > START_CHANCE {
            return Ok(());
        }
        let pid = idle[self.random.below(idle.len())];
        let signal = if self.random.share() < KILLED_SHARE { libc::SIGKILL } else { libc::SIGTERM };
        let length = self.random.part_of(MAX_LENGTH);
        self.start(pid, length, signal)
    }

    /// A quick program would end before a random time. So insertions into the first copy begin at
    /// its gates. A process that does not allocate there runs into its insertion afterwards.
    fn has_probed(&mut self, watched: &[Vec<u32>]) -> Result<bool> {
        for &pid in watched.first().context("no copy")? {
            if self.gated.insert(pid) && !self.running.contains_key(&pid) {
                self.start(pid, MAX_LENGTH, libc::SIGTERM)?;
            }
        }
        let mut is_ready = true;
        for attach in self.running.values() {
            let output = attach.memprofd.output()?;
            let is_idle = !output.contains(INSERTED) && output.contains(IDLE);
            is_ready &= is_idle || output.contains(ATTACHED);
        }
        self.is_at_gate = !is_ready;
        Ok(is_ready)
    }

    fn finish(mut self: Box<Self>) -> Result<Log> {
        // Each ends with its target.
        eventually(|| {
            self.reap()?;
            self.running.is_empty().then_some(()).context("an attach does not end")
        })?;
        let (attempts, inserted) = (self.attempts, self.inserted.len());
        self.log.remarks.push(format!("{attempts} attaches inserted into {inserted} processes"));
        if inserted == 0 {
            self.log.gaps.push("nothing was inserted".into());
        }
        Ok(self.log)
    }
}
