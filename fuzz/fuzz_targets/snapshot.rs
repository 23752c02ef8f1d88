//! Whatever reads as a snapshot can be merged and turned into every file.
#![no_main]

use std::io::{self, Cursor};

use profiler_profile::export::{PprofWriter, indexed_profile, raw_profile};
use profiler_profile::snapshot::{Merger, Snapshot, View};

const CHECKSUM: std::ops::Range<usize> = 12..44;

libfuzzer_sys::fuzz_target!(|file: &[u8]| {
    // Otherwise no mutation would get past the checksum.
    let mut file = file.to_vec();
    if let Some(checksum) = file.get(CHECKSUM.end..).map(blake3::hash) {
        file[CHECKSUM].copy_from_slice(checksum.as_bytes());
    }
    let Ok(snapshot) = Snapshot::read_from(file.as_slice()) else { return };

    let mut written = Cursor::new(Vec::new());
    snapshot.write_to(&mut written).unwrap();
    let again = Snapshot::read_from(written.get_ref().as_slice()).unwrap();
    assert_eq!(again.locations, snapshot.locations);

    let mut merger = Merger::default();
    merger.add(snapshot);
    merger.add(again);
    let view = View::new(merger.sum().unwrap());
    indexed_profile(&view);
    raw_profile(&view);
    PprofWriter::new(io::sink()).add(&view).unwrap();
});
