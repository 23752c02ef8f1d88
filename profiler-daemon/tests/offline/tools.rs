//! Runs `memprofd` and LLVM's instrumented programs in a build directory.

use std::fs;
use std::process::Command;

use profiler_memprof::indexed::{self, Profile};
use profiler_profile::snapshot::Snapshot;

use crate::programs::BuildDir;

pub const RELEASES: [u32; 2] = [19, 22];

/// What `memprofd` printed.
pub struct Printed {
    pub stdout: String,
    pub stderr: String,
}

impl BuildDir {
    /// Runs `memprofd` with arguments that are split at their spaces. It must succeed.
    pub fn memprofd(&self, line: &str) -> Printed {
        self.memprofd_with_status(line, 0)
    }

    /// Like [`Self::memprofd`], but it must fail.
    pub fn error_of(&self, line: &str) -> Printed {
        self.memprofd_with_status(line, 1)
    }

    fn memprofd_with_status(&self, line: &str, status: i32) -> Printed {
        let mut command = Command::new(env!("CARGO_BIN_EXE_memprofd"));
        command.args(line.split_whitespace()).current_dir(self.path(""));
        let output = command.output().unwrap();
        let [stdout, stderr] =
            [output.stdout, output.stderr].map(|it| String::from_utf8(it).unwrap());
        assert_eq!(output.status.code(), Some(status), "memprofd {line}:\n{stdout}{stderr}");
        Printed { stdout, stderr }
    }

    /// Builds `app` with LLVM's instrumentation, and runs it once for each raw file.
    pub fn run_instrumented(&self, release: u32, flags: &str, raw_files: &[&str]) {
        self.run(&format!(
            "clang++-{release} -O2 -g -fmemory-profile -fno-omit-frame-pointer \
             -fno-optimize-sibling-calls -Wl,--build-id {flags} -o app"
        ));
        for raw in raw_files {
            self.write(raw, &self.run("env MEMPROF_OPTIONS=log_path=stdout ./app").stdout);
        }
    }

    pub fn write(&self, name: &str, bytes: &[u8]) {
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        fs::write(self.path(name), bytes).unwrap();
    }

    pub fn read(&self, name: &str) -> Vec<u8> {
        fs::read(self.path(name)).unwrap()
    }

    pub fn store(&self, name: &str, snapshot: &Snapshot) {
        let mut file = std::io::Cursor::new(Vec::new());
        snapshot.write_to(&mut file).unwrap();
        self.write(name, file.get_ref());
    }

    pub fn indexed(&self, name: &str) -> Profile {
        indexed::read(&self.read(name)).unwrap()
    }

    /// The lines of clang's match report for allocations, sorted.
    pub fn clang_matches(&self, release: u32, profile: &str, flags: &str) -> Vec<String> {
        let report = self.run(&format!(
            "clang++-{release} -O2 -g -c {flags} -fmemory-profile-use={profile} \
             -mllvm -memprof-print-match-info"
        ));
        match_lines(&String::from_utf8(report.stderr).unwrap())
    }
}

pub fn match_lines(report: &str) -> Vec<String> {
    let lines = report.lines().filter(|line| line.contains(" context with id "));
    let mut lines: Vec<_> = lines.map(str::to_owned).collect();
    lines.sort();
    lines
}
