//! Runs one release's tools in a scratch folder.

use std::fs;
use std::process::{Command, Output};

use profiler_memprof::indexed::{Container, Format, Version};
use tempfile::TempDir;

/// Where `scripts/fetch-llvm-23` puts the tools.
const LLVM_23: &str = concat!(env!("CARGO_TARGET_TMPDIR"), "/../llvm-23/bin");

pub struct Llvm {
    pub release: u32,
    folder: TempDir,
}

impl Llvm {
    /// The folder starts with the sources of the fixtures.
    pub fn new(release: u32) -> Self {
        let llvm = Self { release, folder: TempDir::new().unwrap() };
        llvm.write("sites.cc", include_bytes!("../../fixtures/sites.cc"));
        llvm.write("tracing_new.cc", include_bytes!("../../fixtures/tracing_new.cc"));
        llvm
    }

    pub fn releases() -> [Self; 2] {
        [19, 22].map(Self::new)
    }

    /// For the tests that show that a release's files are read, and that it uses ours.
    pub fn all_releases() -> [Self; 3] {
        [19, 22, 23].map(Self::new)
    }

    pub fn reads(&self, format: &Format) -> bool {
        match self.release {
            19 => format.container == Container::V12 && format.version != Version::V4,
            22 => format.container != Container::V14,
            _ => true,
        }
    }

    pub fn write(&self, name: &str, bytes: &[u8]) {
        fs::write(self.folder.path().join(name), bytes).unwrap();
    }

    pub fn read(&self, name: &str) -> Vec<u8> {
        fs::read(self.folder.path().join(name)).unwrap()
    }

    /// Runs a line such as `clang++ -c a.cc` with this release's tool, which may fail.
    pub fn attempt(&self, line: &str) -> Output {
        let mut words = line.split_whitespace();
        let tool = match (words.next().unwrap(), self.release) {
            (name, 23) => format!("{LLVM_23}/{name}"),
            (name, release) => format!("{name}-{release}"),
        };
        let output = Command::new(&tool).args(words).current_dir(&self.folder).output();
        output.unwrap_or_else(|error| {
            panic!("cannot run {tool} ({error}); scripts/install-test-tools installs it")
        })
    }

    /// What a successful tool printed, to stdout and then stderr.
    pub fn run(&self, line: &str) -> String {
        let Output { status, stdout, stderr } = self.attempt(line);
        let text = String::from_utf8_lossy(&[stdout, stderr].concat()).into_owned();
        assert!(status.success(), "LLVM {}: `{line}`: {status}\n{text}", self.release);
        text
    }

    /// The stdout of a program built here. LLVM's runtime writes its profile there.
    pub fn run_program(&self, name: &str) -> Vec<u8> {
        let mut command = Command::new(self.folder.path().join(name));
        let output = command.env("MEMPROF_OPTIONS", "log_path=stdout").output().unwrap();
        assert!(output.status.success(), "{name}: {output:?}");
        output.stdout
    }
}
