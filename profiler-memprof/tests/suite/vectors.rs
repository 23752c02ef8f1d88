//! Known answers, taken from LLVM's tools.

use profiler_memprof::indexed::Format;
use profiler_memprof::raw::counter;
use profiler_memprof::{Frame, hash};
use sha2::{Digest, Sha256};

use crate::support::{indexed_file, mib, profile_of, word_at};

fn frames() -> [Frame; 4] {
    [
        Frame::new("_Z4makei", 3, 4, 13, false),
        Frame::new("_Z9cold_pathv", 7, 7, 34, false),
        Frame::new("main", 10, 11, 13, false),
        Frame::new("_ZL3inlv", 2, 2, 35, true),
    ]
}

#[test]
fn frames_hash_as_in_llvm() {
    assert_eq!(
        frames().map(|frame| (frame.guid, hash::frame_id(&frame), hash::full_stack_id([frame]))),
        [
            (0x09cbfdc6fdfe8cfc, 0xf30889678a4c1bc6, 4162094401385787950),
            (0xfbb72392fd6468f1, 0xed1591483a834e35, 10337412031236001736),
            (0xdb956436e78dd5fa, 0x4efe95449606c532, 8632435727821051414),
            (0x73e5682cf1def5e6, 0xb864a4082cb19127, 2997583796877500243),
        ]
    );
}

#[test]
fn stacks_hash_as_in_llvm() {
    let [stack @ .., _] = frames();
    assert_eq!(crate::support::call_stack_id(stack), 0xe9dfe6703b287447);
    assert_eq!(hash::full_stack_id(stack), 2048703063465508575);
}

#[test]
fn only_the_suffixes_of_optimisation_passes_are_cut() {
    for name in [
        "foo",
        "foo.llvm.123",
        "foo.part.0.llvm.3",
        "foo.memprof.1",
        "foo.llvm.3.memprof.1",
        "foo.memprof.2.llvm.3",
    ] {
        assert_eq!(hash::guid(name), 0x5cf8c24cdb18bdac, "{name}");
    }
    assert_eq!(hash::guid("foo.llvm.3.part.0"), 0xaf180e888045aaec);
    assert_eq!(hash::guid("foo.__uniq.77.llvm.5"), 0xf41b4e5d6665394d);
    for name in
        ["", "llvm.1", "foo.cold", "foo.isra.0", "foo.constprop.1", "foo.llvm.1.cold", "apart.1"]
    {
        assert_eq!(hash::canonical_name(name), name);
    }
}

#[test]
fn version_5_counters_encode_as_in_llvm() {
    for (count, stored, read_back) in [
        (0, 0, 0),
        (4095, 0x0fff, 4095),
        (4096, 0x1800, 4096),
        (4097, 0x1801, 4098),
        (100_000, 0x5c35, 100_000),
        (1 << 40, 0xffff, 134_184_960),
    ] {
        assert_eq!((counter::encode(count), counter::decode(stored)), (stored, read_back));
    }
}

#[test]
fn the_smallest_indexed_file_is_the_golden_one() {
    let profile = profile_of(&[(&frames()[..1], mib(1, 4096, 300_000, 0))]);
    let file = indexed_file(&profile, &Format::default());

    let offsets = [32, 40, 168, 176, 184, 48, 64].map(|at| word_at(&file, at));
    assert_eq!((offsets, file.len()), ([136, 160, 249, 257, 344, 376, 384], 392));
    let digest: String = Sha256::digest(&file).iter().map(|byte| format!("{byte:02x}")).collect();
    assert_eq!(digest, "d157a190b18416b6a8a9a8dcd07aef79b4841224f48952831d0a14b121bbeeca");
}
