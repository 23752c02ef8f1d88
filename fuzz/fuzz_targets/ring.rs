//! Whatever a process writes into its ring gives a snapshot that can be stored and read again.
#![no_main]

use std::io::Cursor;

use profiler_capture::in_process::snapshot_of_ring;
use profiler_profile::snapshot::Snapshot;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let (words, rest) = bytes.as_chunks();
    let words = Vec::from_iter(words.iter().copied().map(u64::from_le_bytes));
    let sample_bytes = rest.first().map_or(0, |bits| 1 << (bits % 31));
    let mut file = Cursor::new(Vec::new());
    snapshot_of_ring(&words, sample_bytes).write_to(&mut file).unwrap();
    Snapshot::read_from(&file.into_inner()[..]).unwrap();
});
