//! `memprofd report`

use std::io::{BufWriter, Write};
use std::path::PathBuf;

use anyhow::{Context, Result};

use super::options::ColdOptions;
use crate::report::{self, Format};

#[derive(clap::Args)]
pub struct Arguments {
    /// A snapshot, or any folder above some
    path: PathBuf,
    #[arg(long, value_enum, default_value = "text")]
    format: Format,
    /// Write to this file instead of standard output
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
    #[command(
        flatten,
        next_help_heading = "Classes, where they are to differ from the recording's"
    )]
    cold: ColdOptions,
}

pub fn run(arguments: Arguments) -> Result<()> {
    let write = |out: &mut dyn Write| {
        let mut out = BufWriter::new(out);
        let cold_rule = |stored| arguments.cold.over(stored);
        report::run(&arguments.path, arguments.format, &cold_rule, &mut out)?;
        anyhow::Ok(out.flush()?)
    };
    match &arguments.output {
        Some(path) => {
            // In memory first, so that a failed report leaves an earlier file as it was.
            let mut bytes = Vec::new();
            write(&mut bytes)?;
            std::fs::write(path, bytes).with_context(|| format!("cannot write {path:?}"))
        }
        None => write(&mut super::standard_output()),
    }
}
