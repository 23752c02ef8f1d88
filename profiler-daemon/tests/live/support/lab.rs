//! One test's folder: its fixtures, and what memprofd writes about them.

use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{fs, thread};

use tempfile::TempDir;

use super::{Finished, Ledger, Process, Profile, run};
use crate::fixtures;

pub const NOBODY: u32 = 65534;

pub fn memprofd() -> Command {
    Command::new(env!("CARGO_BIN_EXE_memprofd"))
}

/// A temporary folder, which is removed when its test passes and kept when it fails.
pub struct Lab {
    dir: TempDir,
}

/// A finished `memprofd record` of one process.
pub struct Recording {
    pub run: Finished,
    pub profile: Profile,
}

impl Lab {
    pub fn new() -> Self {
        assert!(nix::unistd::geteuid().is_root(), "the live tests need root: run scripts/test");
        Self { dir: TempDir::with_prefix("memprofd-test-").unwrap() }
    }

    pub fn dir(&self) -> &Path {
        self.dir.path()
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.dir().join(name)
    }

    /// Compiles a file of `fixtures/programs`, and returns the program's path.
    pub fn build(&self, compiler: &str, source: &str) -> PathBuf {
        self.build_with(compiler, source, &[])
    }

    pub fn build_with(&self, compiler: &str, source: &str, flags: &[&str]) -> PathBuf {
        let program = self.path(source).with_extension("");
        run(fixtures::compile(compiler, source, &program).args(flags));
        program
    }

    /// Runs a copy of memprofd, since the checkout may be closed to other users.
    pub fn memprofd_as_nobody(&self) -> Command {
        fs::set_permissions(self.dir(), fs::Permissions::from_mode(0o777)).unwrap();
        // `install` makes the copy. If this process wrote it, another test's child could inherit the
        // open descriptor, and running the copy would fail with ETXTBSY.
        let copy = self.path("memprofd");
        run(Command::new("install").arg(memprofd().get_program()).arg(&copy));
        let mut command = Command::new(copy);
        command.current_dir(self.dir()).uid(NOBODY).gid(NOBODY);
        command
    }

    /// `memprofd record OPTIONS -- TARGET`, writing into this folder.
    pub fn record_command(&self, options: &[&str], target: &Command) -> Command {
        let mut record = memprofd();
        record.arg("record").arg("-o").arg(self.output_dir()).args(options).arg("--");
        fixtures::wrap(record, target)
    }

    pub fn record_with(&self, options: &[&str], target: &Command) -> Recording {
        self.run_recording(&mut self.record_command(options, target))
    }

    /// `memprofd record --sample SIZE`, with a shim of its own.
    pub fn sample_command(&self, size: &str, target: &Command) -> Command {
        self.record_command(&["--sample", size, "--shim-dir", self.dir().to_str().unwrap()], target)
    }

    /// Stores the shim in this folder, and returns its path.
    pub fn shim(&self) -> String {
        run(memprofd().args(["shim", "--shim-dir"]).arg(self.dir())).stdout.trim().to_owned()
    }

    /// The same for the build that gives sampled blocks pages of their own.
    pub fn shim_with_pages(&self) -> String {
        run(memprofd().args(["shim", "--watch-pages", "--shim-dir"]).arg(self.dir()))
            .stdout
            .trim()
            .to_owned()
    }

    pub fn record(&self, program: &Path) -> Recording {
        self.run_recording(&mut self.record_command(&[], &Command::new(program)))
    }

    pub fn run_recording(&self, record: &mut Command) -> Recording {
        Recording { run: run(record), profile: self.profile() }
    }

    /// Starts `memprofd attach --exact`, and returns it once its probes are live.
    pub fn attach(&self, target: &Process, options: &[&str]) -> Process {
        let mut attach = memprofd();
        attach.args(["attach", &target.pid().to_string(), "--exact", "-o"]).arg(self.output_dir());
        let mut attach = Process::start(attach.args(options));
        attach.await_stderr("memprofd: attached");
        attach
    }

    pub fn output_dir(&self) -> PathBuf {
        self.path("profiles")
    }

    /// The profile of the one process that was profiled.
    pub fn profile(&self) -> Profile {
        let mut all = self.profiles();
        assert_eq!(all.len(), 1, "profiled: {:?}", Vec::from_iter(all.iter().map(|it| &it.exe)));
        all.remove(0)
    }

    pub fn profiles(&self) -> Vec<Profile> {
        Profile::all_under(&self.output_dir())
    }

    /// The profiles in the order in which their programs started. The pids may have wrapped around.
    pub fn profiles_by_start(&self) -> Vec<Profile> {
        let (mut all, half) = (self.profiles(), procfs::sys::kernel::pid_max().unwrap() as u32 / 2);
        let highest = all.iter().map(|it| it.pid).max().unwrap_or(0);
        all.sort_by_key(|it| (highest - it.pid > half, it.pid, it.exec_count));
        all
    }

    /// The one file that memprofd wrote with this ending.
    pub fn output_file(&self, ending: &str) -> PathBuf {
        let list = |dir: PathBuf| fs::read_dir(dir).unwrap().map(|entry| entry.unwrap().path());
        let files = list(self.output_dir()).filter(|path| path.is_dir()).flat_map(list);
        let mut files: Vec<_> =
            files.filter(|path| path.to_string_lossy().ends_with(ending)).collect();
        assert_eq!(files.len(), 1, "files that end with {ending}: {files:?}");
        files.remove(0)
    }
}

impl Drop for Lab {
    fn drop(&mut self) {
        if thread::panicking() {
            self.dir.disable_cleanup(true);
            eprintln!("this test's files stay in {}", self.dir().display());
        }
    }
}

impl Recording {
    /// Asserts that the profile equals the ledger that the fixture printed, and claims to be exact.
    #[track_caller]
    pub fn assert_true_to_ledger(&self) {
        self.profile.assert_true_to(&Ledger::printed_in(&self.run.stdout));
        assert_eq!(self.profile.unknown_frees, 0, "every block was seen from its start");
    }
}
