//! `memprofd symbolize`, on recordings of a stripped program that is gone.

use std::fs;
use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::{Child, Command, Output, Stdio};
use std::time::{Duration, Instant};

use profiler_profile::export::{RawVersion, Written, write_profile};
use profiler_profile::history::{self, Entry, Time};
use profiler_profile::snapshot::{EXTENSION, Snapshot};

use crate::programs::BuildDir;

const MEMPROFD: &str = env!("CARGO_BIN_EXE_memprofd");

/// One run, recorded with and without debug info. Afterwards the debug info is only in `debug/`.
struct Recordings {
    dir: BuildDir,
    whole: Written,
    stripped: Written,
}

impl Recordings {
    fn new(strip: &str) -> Self {
        let dir = BuildDir::new();
        dir.run("g++ -O2 -g app.cc library.cc -o app");
        let record = |to| write_profile(&dir.path(to), &dir.profile(), RawVersion::V3).unwrap();
        let whole = record("whole");
        dir.run("mkdir debug");
        dir.run("objcopy --only-keep-debug app debug/app.debug");
        dir.run(&format!("objcopy {strip} app"));
        let stripped = record("out");
        assert_ne!(read(&whole.indexed), read(&stripped.indexed));
        dir.run("mv app gone");
        Self { dir, whole, stripped }
    }

    fn symbolize(&self, arguments: &[&str]) -> Output {
        let mut command = Command::new(MEMPROFD);
        command.env_clear().current_dir(self.dir.path(""));
        command.arg("symbolize").args(arguments).output().unwrap()
    }

    fn contents(written: &Written) -> [Vec<u8>; 4] {
        written.files().map(read)
    }

    #[track_caller]
    fn assert_fully_symbolized(&self, output: Output) {
        assert!(output.status.success(), "{output:?}");
        for (ours, whole) in self.stripped.files().into_iter().zip(self.whole.files()) {
            let is_same = match ours.extension().is_some_and(|it| it == EXTENSION) {
                true => without_flows(ours) == without_flows(whole),
                false => read(ours) == read(whole),
            };
            assert!(is_same, "{ours:?} differs: {output:?}");
        }
    }
}

/// A debug file has no code, so less of the flow is known.
fn without_flows(path: &Path) -> Snapshot {
    let mut snapshot = Snapshot::read(path).unwrap();
    snapshot.locations.iter_mut().for_each(|it| it.flow = None);
    snapshot
}

fn read(path: &Path) -> Vec<u8> {
    fs::read(path).unwrap()
}

#[test]
fn debug_files_alone_give_the_files_of_a_recording_that_had_them() {
    let recordings = Recordings::new("--strip-all");
    fs::remove_file(&recordings.stripped.pprof).unwrap();
    recordings.assert_fully_symbolized(recordings.symbolize(&["out", "--debug-dir", "debug"]));
    recordings.assert_fully_symbolized(recordings.symbolize(&["out"]));
}

#[test]
fn earlier_snapshots_get_names_too_and_keep_their_form() {
    let recordings = Recordings::new("--strip-all");
    let (latest, whole) =
        (&recordings.stripped.snapshot, without_flows(&recordings.whole.snapshot));
    let (folder, stripped) = (history::folder_of(latest), read(latest));
    fs::create_dir(&folder).unwrap();
    let [plain, compressed] = [(1, false), (2, true)].map(|(time, is_compressed)| {
        folder.join(Entry { time: Time(time), is_compressed, ..Entry::default() }.name())
    });
    let each_file = [&plain, &compressed].map(|it| it.to_str().unwrap());
    for paths in [&each_file[..], &["out"]] {
        fs::write(&plain, &stripped).unwrap();
        history::compress(&stripped[..], fs::File::create(&compressed).unwrap()).unwrap();
        for path in paths {
            let output = recordings.symbolize(&[path, "--debug-dir", "debug"]);
            assert!(output.status.success(), "{output:?}");
        }
        assert!(without_flows(&plain) == whole && without_flows(&compressed) == whole, "{paths:?}");
        assert_eq!(fs::read_dir(&folder).unwrap().count(), 2, "{paths:?}");
    }
}

#[test]
fn the_recorded_path_counts_only_with_the_same_build_id() {
    let recordings = Recordings::new("--strip-debug");
    let before = Recordings::contents(&recordings.stripped);
    recordings.dir.run("g++ -O1 -g app.cc library.cc -o app");

    let output = recordings.symbolize(&["out"]);

    assert!(Recordings::contents(&recordings.stripped) == before, "names were lost or made up");
    let lacking = format!("no debug info for {:?}, build id ", recordings.dir.path("app"));
    assert!(String::from_utf8_lossy(&output.stderr).contains(&lacking), "{output:?}");

    recordings.dir.run("cp debug/app.debug app");
    let file = recordings.stripped.snapshot.to_str().unwrap();
    recordings.assert_fully_symbolized(recordings.symbolize(&[file]));
}

#[test]
fn bad_input_is_named_and_spoils_no_other_snapshot() {
    let recordings = Recordings::new("--strip-all");
    fs::write(recordings.dir.path("out/a.snapshot"), "noise").unwrap();
    for (arguments, cause) in [
        (&["debug"][..], "no *.snapshot file"),
        (&["out", "--debug-dir", "typo"], "cannot list --debug-dir \"typo\""),
        (&["out", "--debug-dir", "debug"], "\"out/a.snapshot\": not a memprofd snapshot"),
    ] {
        let output = recordings.symbolize(arguments);
        assert_eq!(output.status.code(), Some(1));
        assert!(String::from_utf8_lossy(&output.stderr).contains(cause), "{output:?}");
    }
    assert_eq!(read(&recordings.stripped.indexed), read(&recordings.whole.indexed));
}

#[test]
fn a_workers_warning_reaches_the_user() {
    let recordings = Recordings::new("--strip-all");
    recordings.dir.run("cp debug/app.debug twin");
    recordings.dir.run("dwz -m shared debug/app.debug twin");
    recordings.dir.run("rm shared");
    let stderr = recordings.dir.memprofd("symbolize out --debug-dir debug").stderr;
    assert!(stderr.contains("may lack names: cannot read its debug info"), "{stderr}");
}

/// elfutils' server. It listens on every interface, so it gets a network that has only loopback.
struct Server(Child);

impl Server {
    fn start(dir: &BuildDir) -> Self {
        let script = "ip link set lo up && echo up && exec debuginfod -p 8002 -d :memory: -F debug";
        let mut command = Command::new("unshare");
        command.args(["--map-root-user", "--net", "sh", "-c", script]).current_dir(dir.path(""));
        command.env_clear().env("PATH", "/usr/sbin:/usr/bin").env("HOME", dir.path(""));
        let mut server =
            Self(command.stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap());
        let mut line = String::new();
        BufReader::new(server.0.stdout.as_mut().unwrap()).read_line(&mut line).unwrap();
        assert_eq!(line, "up\n", "this test needs user namespaces and iproute2");
        server
    }

    fn client(&self, program: &str, cache: &Path) -> Command {
        let mut command = Command::new("nsenter");
        command.arg(format!("--target={}", self.0.id()));
        command.args(["--user", "--net", "--preserve-credentials", program]);
        command.env_clear().env("PATH", "/usr/bin").env("DEBUGINFOD_CACHE_PATH", cache);
        command.env("DEBUGINFOD_URLS", "http://127.0.0.1:8002");
        command
    }

    /// The client remembers a miss, so each try has a cache of its own.
    fn wait_until_it_serves(&mut self, binary: &Path) {
        let deadline = Instant::now() + Duration::from_secs(30);
        loop {
            let cache = tempfile::tempdir().unwrap();
            let mut find = self.client("debuginfod-find", cache.path());
            let output = find.arg("debuginfo").arg(binary).output().unwrap();
            if output.status.success() {
                return;
            }
            assert_eq!(self.0.try_wait().unwrap(), None, "this test needs debuginfod");
            assert!(Instant::now() < deadline, "{output:?}");
        }
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

#[test]
fn debuginfod_is_asked_only_when_its_variable_is_set() {
    let recordings = Recordings::new("--strip-all");
    let dir = &recordings.dir;
    let mut server = Server::start(dir);
    server.wait_until_it_serves(&dir.path("gone"));
    let symbolize = || {
        let mut command = server.client(MEMPROFD, &dir.path("cache"));
        command.arg("symbolize").arg(dir.path("out"));
        command
    };

    assert!(symbolize().env_remove("DEBUGINFOD_URLS").output().unwrap().status.success());
    assert!(!dir.path("cache").exists());
    recordings.assert_fully_symbolized(symbolize().output().unwrap());
}
