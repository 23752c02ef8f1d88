//! A directory of stored profiles, and the built `memprofd` run in it.

use std::path::PathBuf;
use std::process::{Command, Output};

use profiler_profile::snapshot::Snapshot;
use serde_json::Value;

use crate::programs::BuildDir;

pub struct ProfileDir(pub BuildDir);

impl ProfileDir {
    /// Each snapshot at its name with `.snapshot` added.
    pub fn of(snapshots: &[(&str, &Snapshot)]) -> Self {
        let dir = BuildDir::new();
        snapshots.iter().for_each(|(name, it)| dir.store(&format!("{name}.snapshot"), it));
        Self(dir)
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path(name)
    }

    /// The arguments are split at their spaces.
    pub fn command(&self, arguments: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_memprofd"));
        command.env_clear().current_dir(self.path("")).args(arguments.split(' '));
        command
    }

    pub fn run(&self, arguments: &str) -> Output {
        self.command(arguments).output().unwrap()
    }

    #[track_caller]
    pub fn text(&self, arguments: &str) -> String {
        let output = self.run(arguments);
        assert!(output.status.success(), "{output:?}");
        String::from_utf8(output.stdout).unwrap()
    }

    #[track_caller]
    pub fn json(&self, arguments: &str) -> Value {
        serde_json::from_str(&self.text(&format!("{arguments} --format json"))).unwrap()
    }

    /// Returns the standard error of a command that must fail before it prints any output.
    #[track_caller]
    pub fn error_of(&self, arguments: &str) -> String {
        let output = self.run(arguments);
        assert!(output.status.code() == Some(1) && output.stdout.is_empty(), "{output:?}");
        String::from_utf8(output.stderr).unwrap()
    }
}

#[track_caller]
pub fn assert_has(text: &str, wanted: &[&str]) {
    wanted.iter().for_each(|part| assert!(text.contains(part), "no {part:?} in:\n{text}"));
}
