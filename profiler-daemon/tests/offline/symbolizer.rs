//! The child processes that parse files, their limits, and the cache in front of them.

use std::fs::{self, File};
use std::io::Read;
use std::os::fd::OwnedFd;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::os::unix::net::UnixStream;
use std::process::Command;
use std::time::Duration;

use object::{Object, ObjectSection};
use profiler_profile::snapshot::{Frame, Module, Snapshot};
use profiler_profile::symbolize::{ModuleSource, Settings, Symbolizer, WORKER_COMMAND};

use crate::programs::{self, BuildDir};

/// Whatever the environment says, no server is asked.
pub fn settings() -> Settings {
    let program = env!("CARGO_BIN_EXE_memprofd").into();
    Settings { program, debuginfod_urls: None, ..Settings::new(vec![]) }
}

pub fn symbolize(snapshot: &mut Snapshot, sources: &[ModuleSource]) {
    Symbolizer::with(settings()).symbolize(snapshot, sources);
}

/// Symbolizes addresses of one module.
pub fn frames_at(
    symbolizer: &mut Symbolizer,
    module: &Module,
    source: ModuleSource,
    addresses: &[u64],
) -> Vec<Vec<Frame>> {
    let offsets = addresses.iter().map(|&at| programs::location(0, module, at).offset);
    let mut snapshot = Snapshot::of_offsets(module.clone(), offsets);
    symbolizer.symbolize(&mut snapshot, &[source]);
    snapshot.locations.into_iter().map(|location| location.frames).collect()
}

#[derive(Debug, PartialEq)]
enum Known {
    Nothing,
    Name,
    Source,
}

struct App {
    dir: BuildDir,
    module: Module,
    main: u64,
}

impl App {
    fn new() -> Self {
        let dir = BuildDir::new();
        dir.run("clang++-22 -O2 -g app.cc library.cc -o app");
        let app = dir.path("app");
        Self { module: programs::module(&app), main: programs::address_of(&app, "main"), dir }
    }

    /// What is known of the byte at `inside` in `main`, when the module is read from `file`.
    fn ask(&self, symbolizer: &mut Symbolizer, file: &str, inside: u64) -> Known {
        let source = programs::source(&self.dir.path(file));
        let frames = frames_at(symbolizer, &self.module, source, &[self.main + inside]).remove(0);
        let Some(frame) = frames.last() else { return Known::Nothing };
        assert_eq!(frame.function, "main");
        if frame.source.is_some() { Known::Source } else { Known::Name }
    }
}

#[test]
fn a_child_is_started_only_for_new_offsets() {
    let app = App::new();
    let mut symbolizer = Symbolizer::with(settings());
    for (inside, children) in [(0, 1), (0, 1), (1, 2), (0, 2), (1, 2)] {
        assert_eq!(app.ask(&mut symbolizer, "app", inside), Known::Source);
        assert_eq!(symbolizer.children_started(), children);
    }
    assert!((1 << 20..100 << 20).contains(&symbolizer.peak_child_rss_bytes()));
    let open = fs::read_dir("/proc/self/fd").unwrap().flatten();
    assert!(!open.flat_map(|it| fs::read_link(it.path())).any(|it| it == app.dir.path("app")));

    let mut uncached = Symbolizer::with(Settings { cache_bytes: 100, ..settings() });
    for children in [1, 2] {
        assert_eq!(app.ask(&mut uncached, "app", 0), Known::Source);
        assert_eq!(uncached.children_started(), children);
    }
}

#[test]
fn debug_info_that_appears_later_is_picked_up() {
    let app = App::new();
    app.dir.run("objcopy --only-keep-debug app later");
    app.dir.run("objcopy --strip-debug --add-gnu-debuglink=later app");
    app.dir.run("mv later hidden");
    let mut cached = Symbolizer::with(settings());
    let mut retrying = Symbolizer::with(Settings { retry_after: Duration::ZERO, ..settings() });
    assert_eq!(app.ask(&mut cached, "app", 0), Known::Name);
    assert_eq!(app.ask(&mut retrying, "app", 0), Known::Name);

    app.dir.run("mv hidden later");

    assert_eq!(app.ask(&mut cached, "app", 0), Known::Name);
    assert_eq!(app.ask(&mut retrying, "app", 0), Known::Source);
    assert_eq!(app.ask(&mut retrying, "app", 0), Known::Source);
    assert_eq!((cached.children_started(), retrying.children_started()), (1, 2));
}

#[test]
fn a_file_that_was_overwritten_gives_no_names() {
    let app = App::new();
    app.dir.run("clang++-22 -O2 -g -Wl,--build-id=0x0123456789 app.cc library.cc -o app");
    assert_eq!(app.ask(&mut Symbolizer::with(settings()), "app", 0), Known::Nothing);
}

#[test]
fn debug_info_past_the_memory_limit_leaves_the_symbol_table() {
    let app = App::new();
    app.dir.run("objcopy --dump-section .debug_str=strings app");
    File::options().write(true).open(app.dir.path("strings")).unwrap().set_len(40 << 20).unwrap();
    app.dir.run("objcopy --update-section .debug_str=strings app large");
    app.dir.run("objcopy --compress-debug-sections=zstd large");

    assert_eq!(app.ask(&mut Symbolizer::with(settings()), "large", 0), Known::Source);
    let mut tight = Symbolizer::with(Settings { memory_bytes: 32 << 20, ..settings() });
    assert_eq!(app.ask(&mut tight, "large", 0), Known::Name);
    assert_eq!(app.ask(&mut tight, "app", 0), Known::Source);
}

#[test]
fn a_snapshot_past_its_deadline_starts_no_child() {
    let mut symbolizer = Symbolizer::with(Settings { time: Duration::ZERO, ..settings() });
    assert_eq!(App::new().ask(&mut symbolizer, "app", 0), Known::Nothing);
    assert_eq!(symbolizer.children_started(), 0);
}

#[test]
fn a_child_that_hangs_or_crashes_is_not_started_again() {
    let app = App::new();
    for (name, act) in [("hangs", "exec sleep 600"), ("crashes", "kill -BUS $$")] {
        // Written by another process, so that no thread of ours forks with it open for writing.
        fs::write(app.dir.path("script"), format!("#!/bin/sh\n{act}\n")).unwrap();
        app.dir.run(&format!("cp script {name}"));
        let program = app.dir.path(name);
        fs::set_permissions(&program, fs::Permissions::from_mode(0o700)).unwrap();
        let time = Duration::from_millis(100);
        let mut symbolizer = Symbolizer::with(Settings { program, time, ..settings() });
        for inside in 0..5 {
            assert_eq!(app.ask(&mut symbolizer, "app", inside), Known::Nothing);
        }
        assert_eq!(symbolizer.children_started(), 2, "whole, and symbol tables alone");
    }
}

#[test]
fn a_damaged_file_costs_only_its_own_names() {
    let app = App::new();
    let whole = fs::read(app.dir.path("app")).unwrap();
    let elf = object::File::parse(&*whole).unwrap();
    let mut parts = vec![0..0x400, whole.len() - 64 * elf.sections().count()..whole.len()];
    for name in [".debug_info", ".debug_abbrev", ".debug_line", ".debug_addr", ".symtab"] {
        let (start, size) = elf.section_by_name(name).unwrap().file_range().unwrap();
        parts.push(start as usize..(start + size) as usize);
    }
    let addresses: Vec<_> =
        programs::functions(&app.dir.path("app")).into_iter().flat_map(|it| it.1).collect();
    let mut symbolizer = Symbolizer::with(settings());
    let mut read = |file: &str| {
        frames_at(&mut symbolizer, &app.module, programs::source(&app.dir.path(file)), &addresses)
    };
    let truth = read("app");

    let mut changed = 0;
    for seed in 0..96 {
        let (mut random, mut bytes) = (fastrand::Rng::with_seed(seed), whole.clone());
        match parts.get(seed as usize % (parts.len() + 1)) {
            Some(part) => (0..16).for_each(|_| bytes[random.usize(part.clone())] = random.u8(..)),
            None => bytes.truncate(random.usize(..whole.len())),
        }
        fs::write(app.dir.path(&format!("damaged-{seed}")), bytes).unwrap();
        changed += usize::from(read(&format!("damaged-{seed}")) != truth);
    }

    assert!(changed > 48, "only {changed} kinds of damage reached the parsers");
    app.dir.run("cp app sound");
    assert_eq!(read("sound"), truth);
}

#[test]
fn a_worker_leaves_no_core() {
    let (mut socket, theirs) = UnixStream::pair().unwrap();
    // The /proc files of a process that is not dumpable go to root's group, so it needs another.
    let group = if nix::unistd::getegid().as_raw() == 0 { "--regid=1 --clear-groups" } else { "" };
    let mut command = Command::new("setpriv");
    command.args(group.split_whitespace()).arg(settings().program);
    command.args([WORKER_COMMAND, "--memory-bytes=1000000000"]).stdin(OwnedFd::from(theirs));
    let mut worker = command.spawn().unwrap();
    drop(command);
    socket.read_exact(&mut [0]).unwrap();
    let status = fs::metadata(format!("/proc/{}/status", worker.id())).unwrap();
    worker.kill().and_then(|()| worker.wait()).unwrap();
    assert_eq!(status.gid(), 0);
}
