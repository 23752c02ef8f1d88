//! The daemon's merged profiles against the truth, context by context.

use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{BufWriter, Write};
use std::path::Path;
use std::process::Command;

use anyhow::Result;

use super::found::RUNS;
use super::profile::{self, Context, Profile};
use super::program::Program;
use super::truth::Truth;
use crate::bench::Bench;
use crate::bench::table::{Scorecard, Table, Target};
use crate::command::CommandExt;

/// All bytes are those of LLVM's profile.
#[derive(Debug, Default, PartialEq)]
struct Score {
    hintable_cold_bytes: u64,
    found_bytes: u64,
    false_bytes: u64,
    /// Our cold contexts that LLVM's profile lacks.
    unpaired: u64,
}

impl Score {
    fn of(truth: &Truth, ours: &Profile) -> Self {
        let mut score = Self::default();
        for (id, context) in &truth.profile {
            let called_cold = ours.get(id).is_some_and(Context::is_cold);
            if !context.is_cold()
                && (called_cold || ours.get(id).is_some_and(|it| it.has_cold_part))
            {
                score.false_bytes += context.bytes;
            } else if context.is_cold() && truth.hintable.contains(id) {
                score.hintable_cold_bytes += context.bytes;
                score.found_bytes += if called_cold { context.bytes } else { 0 };
            }
        }
        let unpaired =
            ours.iter().filter(|(id, it)| it.is_cold() && !truth.profile.contains_key(id));
        Self { unpaired: unpaired.count() as u64, ..score }
    }

    fn percent_found(&self) -> f64 {
        100.0 * self.found_bytes as f64 / self.hintable_cold_bytes.max(1) as f64
    }
}

pub fn run(bench: &Bench, programs: &[Program]) -> Result<()> {
    let mut table = Table::new([
        "Program",
        "LLVM's cold MB",
        "Hintable",
        "% of that found, by run and then merged",
        "False cold bytes",
        "Our cold contexts that LLVM lacks",
    ]);
    let mut scorecard = Scorecard::new();
    for program in programs {
        let truth = Truth::read(program)?;
        let mut files =
            (1..=RUNS).map(|run| program.our_profile(run)).collect::<Result<Vec<_>>>()?;
        let mut merge = Command::new(bench.memprofd());
        merge.arg("merge").args(files.iter().filter_map(|it| it.parent()));
        merge.arg("-o").arg(program.merged_profile()).run()?;
        files.push(program.merged_profile());
        let runs = files.iter().map(|file| {
            let ours = profile::read(file)?;
            Ok(profile::paired_with(&truth.profile, ours, |guid| truth.names.contains_key(&guid)))
        });
        let runs = runs.collect::<Result<Vec<_>>>()?;
        let listing = program.path("contexts.txt");
        write_listing(&listing, &truth, &runs)?;
        eprintln!("wrote {}", listing.display());

        let scores = Vec::from_iter(runs.iter().map(|ours| Score::of(&truth, ours)));
        let by_run =
            |cell: fn(&Score) -> String| Vec::from_iter(scores.iter().map(cell)).join(", ");
        let megabytes = |bytes: u64| format!("{:.1}", bytes as f64 / 1e6);
        table.row([
            &program.name,
            &megabytes(truth.profile.values().filter(|it| it.is_cold()).map(|it| it.bytes).sum()),
            &megabytes(scores[0].hintable_cold_bytes),
            &by_run(|it| format!("{:.1}", it.percent_found())),
            &by_run(|it| it.false_bytes.to_string()),
            &by_run(|it| it.unpaired.to_string()),
        ]);
        let least = scores.iter().map(Score::percent_found).fold(f64::INFINITY, f64::min);
        let false_bytes = scores.iter().map(|it| it.false_bytes).sum::<u64>() as f64;
        let figure = |text| format!("{}: {text}", program.name);
        scorecard.judge(&figure("least percent found in a run"), least, 1, Target::AtLeast(90.0));
        scorecard.judge(
            &figure("false cold bytes in all runs"),
            false_bytes,
            0,
            Target::AtMost(0.0),
        );
    }
    println!("\n## Cold bytes that the daemon finds\n{table}\n{scorecard}");
    Ok(())
}

/// Lists every context that any profile has, the cold ones first and then the largest.
fn write_listing(path: &Path, truth: &Truth, runs: &[Profile]) -> Result<()> {
    let profiles = Vec::from_iter([&truth.profile].into_iter().chain(runs));
    let ids = BTreeSet::from_iter(profiles.iter().flat_map(|it| it.keys()));
    let views = |id| profiles.iter().filter_map(move |it| it.get(id));
    let mut ids = Vec::from_iter(ids);
    ids.sort_by_key(|id| {
        Reverse((views(*id).any(Context::is_cold), views(*id).map(|it| it.bytes).max()))
    });

    let mut out = BufWriter::new(File::create(path)?);
    for id in ids {
        let theirs = truth.profile.get(id);
        let hintable = truth.hintable.contains(id);
        writeln!(out, "context {id}, {}", if hintable { "hintable" } else { "not hintable" })?;
        writeln!(out, "  LLVM:  {}", describe(theirs))?;
        for (ours, run) in runs.iter().map(|it| it.get(id)).zip(1..) {
            let verdict = match (theirs.map(Context::is_cold), ours.is_some_and(Context::is_cold)) {
                (Some(true), false) if hintable => " MISSED",
                (Some(false), true) => " FALSE",
                (None, true) => " UNPAIRED",
                _ => "",
            };
            writeln!(out, "  run {run}: {}{verdict}", describe(ours))?;
        }
        for frame in views(id).take(1).flat_map(|it| &it.frames) {
            let name = truth.names.get(&frame.guid).cloned();
            let name = name.unwrap_or_else(|| format!("{:#x}", frame.guid));
            writeln!(out, "    {name} +{}:{}", frame.line_offset, frame.column)?;
        }
    }
    out.flush()?;
    let mut demangle = Command::new("llvm-cxxfilt-22");
    let readable = demangle.arg("--no-params").stdin(File::open(path)?).capture()?.stdout;
    Ok(fs::write(path, readable + "\n")?)
}

fn describe(context: Option<&Context>) -> String {
    let Some(it) = context else { return "absent".into() };
    let class = if it.is_cold() { "cold" } else { "notcold" };
    let (seconds, density) = (it.mean_seconds(), it.density());
    format!(
        "{class}, {} bytes in {} blocks, life {seconds:.1} s, density {density:.3}",
        it.bytes, it.count
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each context has as many bytes as its id.
    fn profile(cold: &[u64], not_cold: &[u64]) -> Profile {
        let context =
            |bytes, lifetime_ms| Context { count: 1, bytes, lifetime_ms, ..Context::default() };
        let cold = cold.iter().map(|&id| (id, context(id, 300_000)));
        cold.chain(not_cold.iter().map(|&id| (id, context(id, 1)))).collect()
    }

    #[test]
    fn only_hintable_bytes_are_found_but_any_can_be_false() {
        let truth = Truth {
            profile: profile(&[1, 2, 4, 8], &[16, 32, 64]),
            hintable: [1, 2, 4, 16, 64].into(),
            names: [].into(),
        };
        let ours = profile(&[1, 8, 16, 32, 128], &[2, 64, 256]);
        let expected =
            Score { hintable_cold_bytes: 7, found_bytes: 1, false_bytes: 48, unpaired: 1 };
        assert_eq!(Score::of(&truth, &ours), expected);
    }
}
