//! A large profile stays small in memory. `--nocapture` shows the figures.

use std::io;
use std::time::Instant;

use fastrand::Rng;
use profiler_memprof::Frame;
use profiler_memprof::indexed::{self, Format, Profile};
use profiler_memprof::raw::{self, RawProfile};

use crate::support::memory::peak_of;
use crate::support::{indexed_file, mib};

const CONTEXTS: u64 = 50_000;
const DEPTH: usize = 150;
const MIB: usize = 1 << 20;

/// Frames are drawn at random from 20,000 call sites. No tails are shared, which is the worst case.
fn stack(context: u64) -> impl Iterator<Item = u64> {
    let mut rng = Rng::with_seed(context);
    (0..DEPTH).map(move |_| rng.u64(..20_000))
}

fn frame_at(site: u64) -> Frame {
    let guid = (site / 4).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    Frame { guid, line_offset: site as u32 % 4, column: 1, is_inline: false }
}

#[track_caller]
fn within<T>(limit_mib: usize, step: &str, work: impl FnOnce() -> T) -> T {
    let start = Instant::now();
    let (result, peak) = peak_of(work);
    println!("{step}: {:.0?}, {} MiB", start.elapsed(), peak / MIB);
    assert!(peak <= limit_mib * MIB, "{step} took {} MiB", peak / MIB);
    result
}

#[test]
fn a_large_indexed_profile_takes_tens_of_megabytes() {
    let profile = within(56, "indexed: build", || {
        let mut profile = Profile::default();
        (0..CONTEXTS).for_each(|context| {
            profile.add_context(stack(context).map(frame_at), &mib(1, 8, 0, 0));
        });
        profile
    });
    within(20, "indexed: write", || {
        indexed::write(&profile, &Format::default(), io::sink()).unwrap()
    });
    let file = indexed_file(&profile, &Format::default());
    let read = within(64, "indexed: read", || indexed::read(&file).unwrap());
    assert_eq!(read.contexts().len() as u64, CONTEXTS);
}

#[test]
fn a_large_raw_profile_takes_tens_of_megabytes() {
    let profile = within(56, "raw: build", || {
        let mut profile = RawProfile::default();
        (0..CONTEXTS)
            .for_each(|context| profile.add_context(stack(context), &mib(1, 8, 0, 0), &[]));
        profile
    });
    within(4, "raw: write", || raw::write(&profile, raw::Version::V4, io::sink()).unwrap());
}
