//! `memprofd match`

use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use profiler_memprof::class::Thresholds;
use profiler_memprof::indexed::{self, Format};

use super::options::ColdOptions;
use crate::units;
use profiler_profile::import::{self, FileKind, ProfileFile, Reader};
use profiler_profile::matching::{self, ColdHint, ColdVerdict, RecordIndex};
use profiler_profile::merge::{self, Inputs};
use profiler_profile::snapshot::ColdRule;

#[derive(clap::Args)]
#[command(mut_arg("binaries", |binary| binary.required(true).help("The build to match against; may be repeated")))]
pub struct Arguments {
    /// An indexed or raw MemProf file, a snapshot, or a directory, searched recursively
    profile: PathBuf,
    #[command(flatten)]
    input: import::Options,
    /// Fail if less than this share of the bytes matches, such as 90%
    #[arg(long, value_name = "SHARE", value_parser = units::share)]
    fail_below: Option<f64>,
    /// Fail unless the binary passes the cold hint for this share of the hintable cold bytes
    #[arg(long, value_name = "SHARE", value_parser = units::share)]
    fail_cold_below: Option<f64>,
    /// Count only this hint as cold; the same as LLVM's -cold-new-hint-value [default: any below 128]
    #[arg(long, value_name = "N")]
    cold_hint_value: Option<u8>,
    #[command(flatten, next_help_heading = "The thresholds that clang will use")]
    cold: ColdOptions,
    /// Classify hot contexts, as clang does with -memprof-use-hot-hints and LLVM 19 always does
    #[arg(long)]
    hot_hints: bool,
}

pub fn run(arguments: Arguments) -> Result<()> {
    let mut reader = Reader::new(&arguments.input)?;
    let cold_rule = &|stored| arguments.cold.over(stored);
    // An indexed file is read as clang would read it. Anything else is first converted as by
    // `merge`.
    let mut convert = |sources: &[ProfileFile]| match sources {
        [source @ ProfileFile { kind: FileKind::Indexed, .. }] => {
            anyhow::Ok((source.bytes()?, 0, cold_rule(ColdRule::default()).thresholds()))
        }
        sources => {
            let sum = merge::to_indexed(Inputs { sources, reader: &mut reader, cold_rule }, None)?;
            let mut file = Vec::new();
            indexed::write(&sum.profile, &Format::default(), &mut file)?;
            Ok((file, sum.dropped_bytes, sum.thresholds))
        }
    };
    let paths = std::slice::from_ref(&arguments.profile);
    let (((file, dropped_bytes, thresholds), sources), skipped) =
        import::skipping_damaged(paths, &arguments.input, None, |it, _| Ok((convert(&it)?, it)))?;
    let thresholds = Thresholds { use_hot_hints: arguments.hot_hints, ..thresholds };
    let index = RecordIndex::new(&file, &thresholds).with_context(|| sources[0].cannot_read())?;

    let hint = arguments.cold_hint_value.map_or(ColdHint::BelowNotCold, ColdHint::Exactly);
    let out = &mut super::standard_output();
    let verdict = matching::run(&index, dropped_bytes, hint, &mut reader, out)?;
    let least = arguments.fail_below.unwrap_or(0.0);
    ensure!(least == 0.0 || skipped.is_empty(), "--fail-below cannot pass, as files are left out");
    ensure!(verdict.matched >= least, "less than {}% of the bytes match", percent(least));
    let Some(least) = arguments.fail_cold_below else { return Ok(()) };
    let obstacle = match verdict.cold {
        _ if !skipped.is_empty() => "files are left out",
        ColdVerdict::NothingCold => "the profile has no cold bytes",
        ColdVerdict::NothingHintable => "none of the cold bytes can be hinted",
        ColdVerdict::NoHints => "the binary passes no hint",
        ColdVerdict::Arrived(share) if share >= least => return Ok(()),
        ColdVerdict::Arrived(_) => {
            bail!("less than {}% of the hintable cold bytes get the cold hint", percent(least))
        }
    };
    bail!("--fail-cold-below cannot pass, as {obstacle}")
}

fn percent(share: f64) -> f64 {
    (share * 1e4).round() / 100.0
}
