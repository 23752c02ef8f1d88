//! Running other programs, with errors that name them.

use std::process::Command;

use anyhow::{Context, Result, ensure};

pub struct Printed {
    pub stdout: String,
    pub stderr: String,
}

pub trait CommandExt {
    /// Runs to the end, and fails unless the program succeeds.
    fn run(&mut self) -> Result<()>;

    /// Like [`run`](Self::run), but with no input, and returns what the program printed.
    fn capture(&mut self) -> Result<Printed>;

    /// The command line without its environment, for messages.
    fn line(&self) -> String;
}

impl CommandExt for Command {
    fn run(&mut self) -> Result<()> {
        let status = self.status().with_context(|| format!("cannot start `{}`", self.line()))?;
        ensure!(status.success(), "`{}` failed: {status}", self.line());
        Ok(())
    }

    fn capture(&mut self) -> Result<Printed> {
        let output = self.output().with_context(|| format!("cannot start `{}`", self.line()))?;
        let [stdout, stderr] = [output.stdout, output.stderr]
            .map(|bytes| String::from_utf8_lossy(&bytes).trim_end().to_owned());
        ensure!(output.status.success(), "`{}` failed: {}\n{stderr}", self.line(), output.status);
        Ok(Printed { stdout, stderr })
    }

    fn line(&self) -> String {
        let words = std::iter::once(self.get_program()).chain(self.get_args());
        words.map(|word| word.to_string_lossy()).collect::<Vec<_>>().join(" ")
    }
}
