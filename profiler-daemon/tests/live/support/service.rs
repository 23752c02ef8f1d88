//! A running `service.c`.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::process::Command;

use super::{Ledger, Process};
use crate::fixtures;

/// The process, and the address of its `malloc`.
pub struct Service(pub Process, u64);

impl Service {
    pub fn start(program: &Path) -> Self {
        Self::start_with(&mut Command::new(program))
    }

    pub fn start_with(command: &mut Command) -> Self {
        let mut process = Process::start(command);
        let malloc = fixtures::figure(process.await_stdout("ready"), "ready").unwrap();
        Self(process, malloc)
    }

    pub fn pid(&self) -> u32 {
        self.0.pid()
    }

    /// Sends a command letter, waits until it is carried out, and returns all output so far.
    pub fn obey(&mut self, letter: char) -> &str {
        self.0.send(&letter.to_string());
        self.0.await_stdout("done")
    }

    pub fn keep_blocks(&mut self) -> Ledger {
        Ledger::printed_in(self.obey('k'))
    }

    pub fn has_breakpoint(&self) -> bool {
        let mut code = [0; 8];
        let memory = File::open(format!("/proc/{}/mem", self.pid())).unwrap();
        memory.read_exact_at(&mut code, self.1).unwrap();
        code.contains(&0xcc)
    }
}
