//! Builds, runs and symbolizes `sites.cc`.

use std::collections::BTreeMap;

use profiler_memprof::indexed::Profile;
use profiler_memprof::raw::{RawProfile, Segment};
use profiler_memprof::{Frame, MemInfoBlock};

use super::tools::Llvm;

/// The sizes that tell the fixture's contexts apart.
pub mod size {
    pub const BUSY: u64 = 64;
    pub const INLINED: u64 = 200;
    pub const UNROLLED: u64 = 300;
    pub const EARLY_INLINED: u64 = 500;
    pub const TOUCHED: u64 = 1024;
    pub const COLD: u64 = 4096;
}

pub const COMPILE: &str = "clang++ -O2 -g -fno-optimize-sibling-calls sites.cc";
const BUILD_ID: [u8; 8] = [0xab; 8];

/// What `tracing_new.cc` saw of one run.
pub struct Trace {
    text: Segment,
    pub blocks: Vec<Block>,
}

pub struct Block {
    pub size: u64,
    /// 0 for a plain `new`.
    pub hint: u64,
    pcs: Vec<u64>,
}

impl Trace {
    /// Builds `app` without instrumentation, and runs it.
    pub fn of_build(llvm: &Llvm, flags: &str) -> Self {
        llvm.run("clang++ -O2 -c tracing_new.cc");
        let build_id: String = BUILD_ID.iter().map(|byte| format!("{byte:02x}")).collect();
        llvm.run(&format!(
            "{COMPILE} tracing_new.o -fuse-ld=lld -Wl,--build-id=0x{build_id} -o app {flags}"
        ));
        let output = String::from_utf8(llvm.run_program("app")).unwrap();
        let mut lines = output
            .lines()
            .map(|line| line.split(' ').map(|word| word.parse().unwrap()).collect::<Vec<u64>>());
        let [start, end, offset] = lines.next().unwrap().try_into().unwrap();
        Self {
            text: Segment { start, end, offset, build_id: BUILD_ID.to_vec() },
            blocks: lines
                .map(|line| Block { size: line[0], hint: line[1], pcs: line[2..].to_vec() })
                .collect(),
        }
    }

    /// The run's stacks, with the block and histogram that `statistics` gives for each size.
    pub fn profile(
        &self,
        mut statistics: impl FnMut(u64) -> (MemInfoBlock, Vec<u64>),
    ) -> RawProfile {
        let mut profile = RawProfile::new(vec![self.text.clone()]);
        for block in &self.blocks {
            let (mib, histogram) = statistics(block.size);
            profile.add_context(block.pcs.iter().copied(), &mib, &histogram);
        }
        profile
    }
}

/// `profile` with the frames that `llvm-symbolizer` finds in `sites.cc`.
pub fn symbolize(llvm: &Llvm, profile: &RawProfile) -> Profile {
    let app = &profile.segments[0];
    let (mut known, mut symbolized) = (BTreeMap::new(), Profile::default());
    for context in profile.contexts() {
        let in_app = context.pcs().filter(|pc| (app.start..app.end).contains(pc));
        let frames = in_app.flat_map(|pc| {
            known.entry(pc).or_insert_with(|| frames_at(llvm, pc - app.offset)).clone()
        });
        symbolized.add_context(frames, context.mib);
    }
    symbolized
}

fn frames_at(llvm: &Llvm, address: u64) -> Vec<Frame> {
    let output =
        llvm.run(&format!("llvm-symbolizer --obj=app --verbose --no-demangle {address:#x}"));
    let lines: Vec<_> = output.trim_end().lines().collect();
    // A function's name, then indented facts.
    let entries = lines.chunk_by(|_, next| next.starts_with(' '));
    let frame = |entry: &[&str]| {
        let number = |key| {
            entry.iter().find_map(|line| line.trim().strip_prefix(key)?.parse().ok()).unwrap()
        };
        Frame::new(
            entry[0],
            number("Function start line: "),
            number("Line: "),
            number("Column: "),
            true,
        )
    };
    let mut frames: Vec<_> =
        entries.filter(|entry| entry[1].ends_with("sites.cc")).map(frame).collect();
    if let Some(real_function) = frames.last_mut() {
        real_function.is_inline = false;
    }
    frames
}
