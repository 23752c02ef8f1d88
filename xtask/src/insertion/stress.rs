//! Inserts the sampler into many processes that watch for harm, and kills half of the memprofds.

use std::num::NonZeroUsize;
use std::path::Path;
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Instant;
use std::{fs, thread};

use anyhow::{Context, Result, ensure};
use tempfile::TempDir;

use super::round::{Phase, Round, Timing};
use crate::bench::samples::Samples;
use crate::bench::table::Table;
use crate::random::Random;
use crate::vm::binary::Binary;
use crate::watchful::{self, Variant};
use crate::workspace::Workspace;

#[derive(clap::Args)]
pub struct Options {
    /// How many processes to insert into
    #[arg(long, default_value = "1000")]
    count: NonZeroUsize,

    /// Only the builds and allocators whose names contain this word [default: all]
    #[arg(long, value_name = "WORD")]
    only: Option<String>,

    /// How many rounds run at once
    #[arg(long, default_value = "2")]
    jobs: NonZeroUsize,

    /// Run the targets without memprofd, to see that their checks hold
    #[arg(long)]
    alone: bool,

    #[command(flatten)]
    binary: Binary,
}

#[derive(Clone, Default)]
struct Tally {
    rounds: usize,
    /// By `Phase`.
    kills: [usize; 4],
    failures: usize,
    /// Of the rounds without a kill.
    timings: Vec<Timing>,
}

struct Stress<'a> {
    options: &'a Options,
    memprofd: &'a Path,
    variants: &'a [Variant],
    next_round: AtomicUsize,
    tallies: Mutex<Vec<Tally>>,
}

pub fn run(workspace: &Workspace, options: &Options) -> Result<()> {
    // SAFETY: geteuid takes nothing and cannot fail.
    ensure!(unsafe { libc::geteuid() } == 0, "memprofd loads BPF programs, so run this as root");
    let mut builds = TempDir::with_prefix("memprofd-watchful-")?;
    // A build during the run must not change what is tested.
    let memprofd = builds.path().join("memprofd");
    fs::copy(options.binary.path(workspace)?, &memprofd).context("cannot copy memprofd")?;
    let mut variants = watchful::variants(builds.path())?;
    variants.retain(|it| options.only.as_ref().is_none_or(|word| it.to_string().contains(word)));
    ensure!(!variants.is_empty(), "--only matches no build or allocator");

    let stress = Stress {
        options,
        memprofd: &memprofd,
        variants: &variants,
        next_round: AtomicUsize::new(0),
        tallies: Mutex::new(vec![Tally::default(); variants.len()]),
    };
    let start = Instant::now();
    thread::scope(|scope| {
        let jobs = Vec::from_iter((0..options.jobs.get()).map(|_| scope.spawn(|| stress.work())));
        jobs.into_iter().try_for_each(|it| it.join().expect("it does not panic"))
    })?;

    let tallies = stress.tallies.into_inner().expect("no job panics");
    let total = print_table(&variants, &tallies);
    println!("\n{} rounds took {} s.", total.rounds, start.elapsed().as_secs());
    builds.disable_cleanup(total.failures > 0);
    ensure!(
        total.failures == 0,
        "{} rounds failed; the programs are in {:?}",
        total.failures,
        builds.path()
    );
    let [_, written, mapped, _] = total.kills;
    let is_aimed = total.kills.iter().sum::<usize>() < 10 || written + mapped > 0;
    ensure!(is_aimed, "no kill fell during an insertion");
    Ok(())
}

impl Stress<'_> {
    fn work(&self) -> Result<()> {
        let mut random = Random::unseeded();
        loop {
            let number = self.next_round.fetch_add(1, Relaxed);
            if number >= self.options.count.get() {
                return Ok(());
            }
            let (pass, index) = (number / self.variants.len(), number % self.variants.len());
            let folder = TempDir::with_prefix("memprofd-insertion-")?;
            let result = self.round(index, pass % 2 == 1, folder.path(), &mut random);
            self.update(index, |it| it.rounds += 1);
            if let Err(error) = result {
                self.update(index, |it| it.failures += 1);
                let (variant, kept) = (&self.variants[index], folder.keep());
                eprintln!("round {number}, {variant}, in {}: {error:#}", kept.display());
            }
        }
    }

    fn round(&self, index: usize, kills: bool, folder: &Path, random: &mut Random) -> Result<()> {
        let mut round = Round::start(self.memprofd, &self.variants[index], folder)?;
        let usual =
            self.update(index, |it| it.timings.get(random.below(it.timings.len())).copied());
        if self.options.alone {
            round.await_progress(watchful::COMPARING_PLUGIN)?;
        } else if let Some(usual) = usual.filter(|_| kills) {
            let phase = round.insert_and_kill(usual, random).context("with a kill")?;
            self.update(index, |it| it.kills[phase as usize] += 1);
            round.insert().with_context(|| format!("after a kill in the phase {phase:?}"))?;
        } else {
            let timing = round.insert()?;
            self.update(index, |it| it.timings.push(timing));
        }
        round.finish()
    }

    fn update<T>(&self, index: usize, change: impl FnOnce(&mut Tally) -> T) -> T {
        change(&mut self.tallies.lock().expect("no job panics")[index])
    }
}

/// Returns the sum of the tallies.
fn print_table(variants: &[Variant], tallies: &[Tally]) -> Tally {
    let mut table = Table::new([
        "Target",
        "Rounds",
        "Killed before a write",
        "Before the sampler was mapped",
        "Before the insertion was complete",
        "Afterwards",
        "Insertion, ms",
        "Failures",
    ]);
    let mut add_row = |name: &str, it: &Tally| {
        let times =
            Samples::from_iter(it.timings.iter().map(|it| it.inserting.as_secs_f64() * 1e3));
        let times = if it.timings.is_empty() { "-".into() } else { times.with_spread(0) };
        let kills = |phase: Phase| &it.kills[phase as usize];
        table.row([
            &name,
            &it.rounds,
            kills(Phase::Unwritten),
            kills(Phase::Written),
            kills(Phase::Mapped),
            kills(Phase::Inserted),
            &times,
            &it.failures,
        ]);
    };
    let mut total = Tally::default();
    for (variant, tally) in variants.iter().zip(tallies) {
        add_row(&variant.to_string(), tally);
        total.rounds += tally.rounds;
        total.failures += tally.failures;
        total.timings.extend(&tally.timings);
        total.kills.iter_mut().zip(tally.kills).for_each(|(sum, kills)| *sum += kills);
    }
    add_row("all", &total);
    println!("{table}");
    total
}
