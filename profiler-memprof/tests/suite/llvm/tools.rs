//! Runs one release's tools in a scratch folder.

use std::fs;
use std::process::{Command, Output};

use tempfile::TempDir;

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

    pub fn write(&self, name: &str, bytes: &[u8]) {
        fs::write(self.folder.path().join(name), bytes).unwrap();
    }

    pub fn read(&self, name: &str) -> Vec<u8> {
        fs::read(self.folder.path().join(name)).unwrap()
    }

    /// Runs a line such as `clang++ -c a.cc` with this release's tool, which may fail.
    pub fn attempt(&self, line: &str) -> Output {
        let mut words = line.split_whitespace();
        let tool = format!("{}-{}", words.next().unwrap(), self.release);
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
