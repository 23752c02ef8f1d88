//! Whatever reads as a raw profile can be verified, merged, and written and read again.
#![no_main]

use profiler_memprof::raw;

libfuzzer_sys::fuzz_target!(|file: &[u8]| {
    let verdict = raw::verify(file);
    let Ok(profile) = raw::read(file) else {
        return assert!(verdict.is_err());
    };
    let mut sum = raw::RawProfile::default();
    sum.merge(&profile);
    sum.merge(&profile);

    for version in raw::Version::ALL {
        let mut written = Vec::new();
        raw::write(&profile, version, &mut written).unwrap();
        let again = raw::read(&written).unwrap();
        assert_eq!(again.contexts().len(), profile.contexts().len());
        for (a, b) in again.contexts().zip(profile.contexts()) {
            assert!(a.pcs().eq(b.pcs()) && a.mib.total_size == b.mib.total_size);
        }
    }
});
