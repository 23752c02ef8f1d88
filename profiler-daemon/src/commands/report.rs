//! `memprofd report`

use std::num::NonZeroUsize;
use std::path::PathBuf;

use anyhow::Result;

use super::destination::Destination;
use super::options::ColdOptions;
use profiler_profile::history::Time;
use profiler_profile::import;
use profiler_profile::report::{self, Filter, Format, Measure, Options, Selection};
use profiler_profile::snapshot::WrapperNames;

#[derive(clap::Args)]
pub struct Arguments {
    /// A snapshot, a raw or indexed MemProf file, or a directory, searched recursively
    path: PathBuf,
    /// Show the daemon's latest snapshots at or before this time, such as 6h, 22:00, 'yesterday 22:00' or RFC 3339
    #[arg(long, value_name = "TIME", allow_hyphen_values = true)]
    at: Option<Time>,
    #[arg(long, value_enum, default_value = "text")]
    format: Format,
    /// Rank only by this measure [default: text ranks by each, html by live or peak, and the rest by allocated]
    #[arg(long, value_name = "MEASURE")]
    sort: Option<Measure>,
    /// The number of rows in each list of the text format, or of contexts for each process in JSON [default: 10 sites and 5 stacks, or all in JSON]
    #[arg(short = 'n', long, value_name = "N")]
    limit: Option<NonZeroUsize>,
    #[command(flatten)]
    destination: Destination,
    #[command(flatten)]
    selection: SelectionOptions,
}

#[derive(clap::Args)]
pub struct SelectionOptions {
    #[command(flatten, next_help_heading = "LLVM's files")]
    input: import::Options,
    #[command(flatten, next_help_heading = "Filters")]
    filter: Filter,
    #[command(flatten, next_help_heading = "Sites")]
    wrappers: WrapperNames,
    #[command(flatten, next_help_heading = "Cold thresholds, overriding those of the recording")]
    cold: ColdOptions,
}

impl From<SelectionOptions> for Selection {
    fn from(SelectionOptions { input, filter, wrappers, cold }: SelectionOptions) -> Self {
        Self { input, filter, wrappers, cold_rule: Some(Box::new(move |rule| cold.over(rule))) }
    }
}

pub fn run(arguments: Arguments) -> Result<()> {
    let Arguments { path, at, format, sort, limit, destination, selection } = arguments;
    if matches!(format, Format::Html | Format::Pprof) {
        destination.refuse_terminal()?;
    }
    let options =
        Options { format, sort, limit: limit.map(Into::into), palette: destination.palette(), at };
    destination.write(|out| report::run(&path, &selection.into(), &options, out))
}
