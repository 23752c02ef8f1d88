//! Where a report goes, and whether in colour.

use std::io::{BufWriter, IsTerminal, Write};
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use clap::ColorChoice;

use profiler_profile::terminal::palette::Palette;

const BUFFER_BYTES: usize = 64 << 10;

#[derive(clap::Args)]
pub struct Destination {
    /// Write to this file instead of standard output
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
    /// When to colour text; auto colours only on a terminal, and respects NO_COLOR
    #[arg(long, value_name = "WHEN", default_value = "auto")]
    color: ColorChoice,
}

impl Destination {
    /// Fails if the output would go to a terminal. HTML and pprof are not readable there.
    pub fn refuse_terminal(&self) -> Result<()> {
        let is_terminal = self.output.is_none() && std::io::stdout().is_terminal();
        ensure!(!is_terminal, "this format is not for a terminal; name a file with -o");
        Ok(())
    }

    pub fn palette(&self) -> Palette {
        let is_wanted =
            || anstream::AutoStream::choice(&std::io::stdout()) != anstream::ColorChoice::Never;
        match self.color {
            ColorChoice::Always => Palette::Coloured,
            ColorChoice::Auto if self.output.is_none() && is_wanted() => Palette::Coloured,
            _ => Palette::Plain,
        }
    }

    pub fn write(&self, write: impl FnOnce(&mut dyn Write) -> Result<()>) -> Result<()> {
        let Some(path) = &self.output else {
            let mut out = BufWriter::with_capacity(BUFFER_BYTES, super::standard_output());
            write(&mut out)?;
            return out.flush().context("cannot write to standard output");
        };
        // Render into memory first, so that a failed report leaves an existing file unchanged.
        let mut bytes = Vec::new();
        write(&mut bytes)?;
        std::fs::write(path, bytes).with_context(|| format!("cannot write {path:?}"))
    }
}
