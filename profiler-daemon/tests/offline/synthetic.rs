//! Snapshots of programs that never ran.

use profiler_common::mib::{BlockLife, MemInfoBlock};
use profiler_profile::export::{RawVersion, write_profile_quickly};
use profiler_profile::report::Digest;
use profiler_profile::snapshot::*;

const LIFETIME_MS: u64 = 300_000;

/// A snapshot without contexts.
pub fn process(pid: u32) -> Snapshot {
    Snapshot {
        process: ProcessInfo {
            real_uid: None,
            inner_pid: 7,
            cgroup: "/system.slice/app.service".into(),
            labels: Default::default(),
            is_forked: false,
            boot_id: "boot".into(),
            pid,
            start_ticks: 500,
            exec_count: 0,
            exe: "/usr/bin/app".into(),
            comm: "app".into(),
            uid: 1000,
        },
        capture: Capture {
            started_unix_ns: 1_700_000_000_000_000_000,
            duration_ns: LIFETIME_MS * 1_000_000,
            from_start: true,
            ending: Ending::Exited,
            ..Capture::default()
        },
        ..Snapshot::default()
    }
}

/// `count` blocks of `size` bytes that lived five minutes. One of them is still live.
pub fn blocks(count: u64, size: u64) -> ContextStats {
    let block =
        MemInfoBlock::of_block(BlockLife { size, dealloc_ms: LIFETIME_MS, ..Default::default() });
    let mut stats = ContextStats {
        live_count: 1,
        live_bytes: size,
        peak_bytes: size,
        total_lifetime_us: count * LIFETIME_MS * 1000,
        ..ContextStats::default()
    };
    (0..count).for_each(|_| stats.mib.merge(&block));
    stats.sizes.record(size, count);
    stats.lifetimes.record(LIFETIME_MS * 1000, count);
    stats
}

pub fn module(path: &str, build_id: &[u8]) -> Module {
    Module {
        path: path.into(),
        build_id: build_id.to_vec(),
        is_main: path.ends_with("app"),
        segments: vec![Segment { file_offset: 0x1000, vaddr: 0x2000, size: 0x100_0000 }],
    }
}

pub fn frame(function: &str, line: u32) -> Frame {
    let source = SourcePosition {
        file: "app.cc".into(),
        line,
        column: 7,
        decl_line: 1,
        ..Default::default()
    };
    Frame { function: function.into(), source: Some(source) }
}

pub fn symbol(function: &str) -> Frame {
    Frame { function: function.into(), source: None }
}

pub fn at(module: u32, offset: u64, frames: &[Frame]) -> Location {
    Location { module: Some(module), offset, frames: frames.to_vec(), flow: None }
}

pub fn context(stack: &[u32], count: u64, size: u64) -> Context {
    Context { stack: stack.into(), truncation: None, stats: blocks(count, size) }
}

/// A C++ program with an inlined frame, an unsymbolized frame and a truncated stack.
pub fn app(pid: u32) -> Snapshot {
    Snapshot {
        modules: vec![
            module("/lib/libstdc++.so.6", &[0xcc; 20]),
            module("/usr/bin/app", &[0xab; 20]),
        ],
        locations: vec![
            at(0, 0x1100, &[symbol("_Znwm")]),
            at(1, 0x1200, &[frame("_Z4makei", 4), frame("_Z4growv", 9)]),
            at(1, 0x1300, &[frame("main", 20)]),
            at(0, 0x1abc, &[]),
        ],
        contexts: vec![
            Context { truncation: Some(Truncation::NoUnwindInfo), ..context(&[3], 2, 16) },
            context(&[0, 1, 2], 10, 4096),
        ],
        ..process(pid)
    }
}

/// Records that ticks watched a context's blocks and saw no access. A large block is then cold.
pub fn watch(stats: &mut ContextStats, size: u64) {
    (0..stats.mib.alloc_count).for_each(|_| stats.evidence.watch(size, LIFETIME_MS * 1000, 1000));
}

/// `count` blocks of `size` bytes, all freed after `lifetime_us`.
pub fn freed_blocks(count: u64, size: u64, lifetime_us: u64) -> ContextStats {
    let life = BlockLife { size, dealloc_ms: lifetime_us / 1000, ..Default::default() };
    let mut stats = ContextStats { total_lifetime_us: count * lifetime_us, ..Default::default() };
    (0..count).for_each(|_| stats.mib.merge(&MemInfoBlock::of_block(life)));
    stats.sizes.record(size, count);
    stats.lifetimes.record(lifetime_us, count);
    stats
}

/// A running service, in which each measure is led by a function of its own.
///
/// `main` calls `archive` and `serve`, which calls the other five.
pub fn service(pid: u32) -> Snapshot {
    const MIB: u64 = 1 << 20;
    let names = ["main", "serve", "archive", "remember", "burst", "copy", "token", "scratch"];
    let location =
        |(name, index): (&str, u32)| at(0, 0x1000 + u64::from(index), &[frame(name, 10 * index)]);
    let served = |leaf, stats| Context { stack: [leaf, 1, 0].into(), truncation: None, stats };

    let mut archive = context(&[2, 0], 1, 8 * MIB);
    archive.stats.evidence.watch(8 * MIB, LIFETIME_MS * 1000, 1000);
    let mut remember =
        ContextStats { live_count: 10_240, live_bytes: 10 * MIB, ..blocks(10_240, 1024) };
    remember.history = (0..10).map(|step| step * MIB).collect();
    remember.evidence.watch(1024, LIFETIME_MS * 1000, 1000);
    (remember.evidence.operand_ticks, remember.mib.total_access_count) = (3, 300);
    remember.histograms.add(0, 1024, 200);
    remember.histograms.add(512, 1024, 100);

    let mut snapshot = Snapshot {
        modules: vec![module("/usr/bin/app", &[0xab; 20])],
        locations: names.into_iter().zip(1..).map(location).collect(),
        contexts: vec![
            archive,
            served(3, remember),
            served(4, ContextStats { peak_bytes: 20 * MIB, ..freed_blocks(1, 20 * MIB, 5000) }),
            served(5, freed_blocks(60, MIB, 5000)),
            served(6, freed_blocks(65_536, 16, 5000)),
            served(7, freed_blocks(1024, 1024, 3)),
        ],
        ..process(pid)
    };
    let capture = &mut snapshot.capture;
    (capture.ending, capture.ticks.hz, capture.history_step_ns) =
        (Ending::Running, 1000, 30_000_000_000);
    capture.timeline =
        Timeline { step_ns: 100_000_000_000, live_bytes: vec![8 * MIB, 28 * MIB, 18 * MIB] };
    capture.size_lifetimes.add(11, 2, 1024);
    capture.size_lifetimes.add(5, 13, 65_536);
    snapshot
}

/// `token` leaks through two stacks, each more slowly than `copy` does.
pub fn service_with_candidates(pid: u32) -> Snapshot {
    let mut snapshot = service(pid);
    snapshot.contexts.push(Context { stack: [6, 0].into(), ..snapshot.contexts[4].clone() });
    for (context, survivors) in [(3, 40), (4, 20), (6, 30)] {
        let bytes_per_second = (survivors * 1024 / 10) as f64;
        let candidate = LeakCandidate { survivors, bytes_per_second, age_seconds: 90.0 };
        snapshot.contexts[context].stats.leak_candidate = Some(candidate.into());
    }
    snapshot
}

/// Writes a profile as `record` does, and gives what its summary is made from.
pub fn digest(dir: &std::path::Path, snapshot: &Snapshot) -> Digest {
    let (written, view, digest) =
        write_profile_quickly(dir, snapshot, RawVersion::V4, Digest::new).unwrap();
    digest.with_files(&view, written)
}
