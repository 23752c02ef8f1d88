//! Whatever reads as an indexed profile keeps its bytes when it is folded, written and read again.
#![no_main]

use profiler_memprof::class::Thresholds;
use profiler_memprof::indexed::{self, Format, Limits, Profile, Promoted, Version};
use profiler_profile::matching::RecordIndex;

fn bytes(profile: &Profile) -> u64 {
    profile.contexts().map(|context| context.mib.total_size).fold(0, u64::saturating_add)
}

libfuzzer_sys::fuzz_target!(|file: &[u8]| {
    let (verdict, thresholds) = (indexed::verify(file), Thresholds::default());
    let Ok(profile) = indexed::read(file) else {
        return assert!(verdict.is_err());
    };
    drop(RecordIndex::new(file, &thresholds));

    let mut promoted = Promoted::new(&profile);
    for fold in (Limits { max_depth: 3, min_bytes: 2000 }).folds(&profile) {
        promoted.add(&fold, &fold.sum(&profile, &thresholds));
    }
    assert_eq!(bytes(&promoted.to_profile()), bytes(&profile));

    for version in Version::ALL {
        let mut written = Vec::new();
        indexed::write(&profile, &Format { version, ..Format::default() }, &mut written).unwrap();
        assert_eq!(bytes(&indexed::read(&written).unwrap()), bytes(&profile));
    }
});
