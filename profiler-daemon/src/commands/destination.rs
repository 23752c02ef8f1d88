//! Where a report goes, and whether in colour.

use std::fs::File;
use std::io::{self, BufWriter, IsTerminal, Seek, Write};
use std::path::{Path, PathBuf};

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
            return stream(super::standard_output(), "cannot write to standard output", write);
        };
        let failure = format!("cannot write {path:?}");
        if path.metadata().is_ok_and(|it| !it.is_file()) {
            super::restore_sigpipe();
            return stream(File::create(path).context(failure.clone())?, &failure, write);
        }
        // A failed report leaves an existing file unchanged. It is copied and not renamed, so that
        // the file keeps its owner, its mode and its links.
        let mut draft = unnamed_file_near(path).context(failure.clone())?;
        stream(&draft, &failure, write)?;
        let copied = draft.rewind().and_then(|()| io::copy(&mut draft, &mut File::create(path)?));
        copied.map(drop).context(failure)
    }
}

fn stream(
    out: impl Write,
    failure: &str,
    write: impl FnOnce(&mut dyn Write) -> Result<()>,
) -> Result<()> {
    let mut out = BufWriter::with_capacity(BUFFER_BYTES, out);
    let outcome = write(&mut out);
    // After a failed write the flush fails too, and its error names the destination.
    out.flush().context(failure.to_owned()).and(outcome)
}

/// In the directory of `path` if that can be written, since the temporary one may be in memory.
fn unnamed_file_near(path: &Path) -> io::Result<File> {
    let path = path.canonicalize().or_else(|_| std::path::absolute(path))?;
    tempfile::tempfile_in(path.parent().unwrap_or(&path)).or_else(|_| tempfile::tempfile())
}
