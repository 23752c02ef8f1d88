//! Snapshots of programs that never ran.

use memprofd::snapshot::*;
use profiler_common::mib::{BlockLife, MemInfoBlock};

const LIFETIME_MS: u64 = 300_000;

/// A snapshot without contexts.
pub fn process(pid: u32) -> Snapshot {
    Snapshot {
        process: ProcessInfo {
            inner_pid: 7,
            cgroup: "/system.slice/app.service".into(),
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
    let source =
        SourcePosition { file: "app.cc".into(), line, column: 7, decl_line: 1, from_gcc: false };
    Frame { function: function.into(), source: Some(source) }
}

pub fn symbol(function: &str) -> Frame {
    Frame { function: function.into(), source: None }
}

pub fn at(module: u32, offset: u64, frames: &[Frame]) -> Location {
    Location { module: Some(module), offset, frames: frames.to_vec() }
}

pub fn context(stack: &[u32], count: u64, size: u64) -> Context {
    Context { stack: stack.into(), cut: None, stats: blocks(count, size) }
}

/// A C++ program with an inlined frame, a nameless one and a cut stack.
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
            Context { cut: Some(Cut::NoUnwindInfo), ..context(&[3], 2, 16) },
            context(&[0, 1, 2], 10, 4096),
        ],
        ..process(pid)
    }
}

/// Lets ticks have watched the blocks of a context, and seen no access. A large one is then cold.
pub fn watch(stats: &mut ContextStats, size: u64) {
    (0..stats.mib.alloc_count)
        .for_each(|_| _ = stats.evidence.watch(size, LIFETIME_MS * 1000, 1000));
}
