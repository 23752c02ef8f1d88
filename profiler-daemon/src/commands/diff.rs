//! `memprofd diff`

use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;

use super::destination::Destination;
use super::report::SelectionOptions;
use crate::units;
use profiler_profile::history::Time;
use profiler_profile::report::Measure;
use profiler_profile::report::diff::{Diff, Format, Verdict};

/// The exit statuses for `--fail-above`. 1 means an error, and 2 a wrong command line.
const GREW_TOO_MUCH: u8 = 3;
const CANNOT_TELL: u8 = 4;

#[derive(clap::Args)]
pub struct Arguments {
    /// A snapshot, a raw or indexed MemProf file, or a directory, searched recursively
    old: PathBuf,
    /// The profile to compare it with, from a later time, another run or another build
    #[arg(required_unless_present = "since")]
    new: Option<PathBuf>,
    /// Instead of NEW: compare the daemon's snapshots of this time in OLD with its newest, such as 6h, 22:00, 'yesterday 22:00' or RFC 3339
    #[arg(long, value_name = "TIME", allow_hyphen_values = true, conflicts_with = "new")]
    since: Option<Time>,
    #[arg(long, value_enum, default_value = "text")]
    format: Format,
    /// The measure to compare [default: live, or allocated for LLVM's files]
    #[arg(long, value_name = "MEASURE")]
    sort: Option<Measure>,
    /// Exit with status 3 if the total grew by more than this, such as 10MiB, or 500 for a count,
    /// and with 4 if the profiles cannot tell
    #[arg(long, value_name = "SIZE", value_parser = units::size)]
    fail_above: Option<u64>,
    /// The number of rows in each list of the text format, or of contexts in JSON [default: 10, or all in JSON]
    #[arg(short = 'n', long, value_name = "N")]
    limit: Option<NonZeroUsize>,
    #[command(flatten)]
    destination: Destination,
    #[command(flatten)]
    selection: SelectionOptions,
}

pub fn run(arguments: Arguments) -> Result<ExitCode> {
    let Arguments { old, new, since, format, sort, fail_above, limit, destination, selection } =
        arguments;
    if format == Format::Html {
        destination.refuse_terminal()?;
    }
    let selection = selection.into();
    let diff = match (new, since) {
        (Some(new), _) => Diff::new([&old, &new], &selection, sort)?,
        (None, since) => Diff::since(&old, since.expect("clap requires one"), &selection, sort)?,
    };
    destination.write(|out| {
        diff.write(format, limit.map(Into::into), destination.palette(), &selection, out)
    })?;

    let Some(allowed) = fail_above else { return Ok(ExitCode::SUCCESS) };
    let (measure, growth) = (diff.measure(), u64::try_from(diff.growth()).unwrap_or(0));
    let (verdict, noun) = (diff.judge(allowed), measure.noun());
    let [growth, allowed] = [growth, allowed].map(|amount| measure.cell(amount));
    Ok(match verdict {
        Verdict::Within => ExitCode::SUCCESS,
        Verdict::Above => {
            log::error!("the {noun} grew by {growth}, which is above {allowed}");
            ExitCode::from(GREW_TOO_MUCH)
        }
        Verdict::Unknown(why) => {
            log::error!("cannot tell whether the {noun} grew by more than {allowed}: {why}");
            ExitCode::from(CANNOT_TELL)
        }
    })
}
