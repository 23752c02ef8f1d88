//! The snapshot's file format.

use std::ffi::OsStr;
use std::io::Cursor;
use std::os::unix::ffi::OsStrExt;

use profiler_common::mib::Field;
use profiler_profile::snapshot::{Ending, Location, Losses, Snapshot, Truncation};

use crate::synthetic;

const CHECKSUM: std::ops::Range<usize> = 12..44;

fn encode(snapshot: &Snapshot) -> Vec<u8> {
    let mut file = Cursor::new(Vec::new());
    snapshot.write_to(&mut file).unwrap();
    file.into_inner()
}

fn error_of(file: &[u8]) -> String {
    Snapshot::read_from(file).unwrap_err().to_string()
}

#[test]
fn every_field_survives_a_round_trip() {
    let mut snapshot = synthetic::app(41);
    snapshot.process.exe = OsStr::from_bytes(b"/bin/\xff\xfe").into();
    snapshot.process.exec_count = 2;
    snapshot.modules[0].path = OsStr::from_bytes(b"/lib/\x80.so").into();
    snapshot.locations.push(Location { module: None, offset: u64::MAX, ..Location::default() });
    (snapshot.capture.unknown_frees, snapshot.capture.failed_allocations) = (5, 6);
    snapshot.mappings = snapshot.contexts[..1].to_vec();
    snapshot.losses = Losses {
        late_probes: 9,
        too_many_blocks: 10,
        ring_full_allocations: 1,
        ring_full_frees: 2,
        ring_full_stacks: 3,
        unpaired_calls: 4,
        evicted_calls: 21,
        outlived_record: 22,
        unseen_allocations: 31,
        uncounted_growth: 32,
        bulk_releases: 33,
        unreported_frees: 12,
        skipped_files: 13,
        unknown: 11,
    };
    let stats = &mut snapshot.contexts[0].stats;
    Field::ALL.iter().for_each(|&field| stats.mib.set(field, u64::MAX - field as u64));
    stats.sizes.record(u64::MAX, 1);
    stats.peak_bytes = 77;

    for (ending, truncation) in [
        (Ending::Running, Truncation::StackTooLarge),
        (Ending::Detached, Truncation::TooManyFrames),
        (Ending::Exited, Truncation::NoUnwindInfo),
        (Ending::Execed, Truncation::UnknownCode),
        (Ending::Execed, Truncation::RingFull),
        (Ending::Execed, Truncation::TooManyContexts),
        (Ending::Unknown, Truncation::Unknown),
    ] {
        (snapshot.capture.ending, snapshot.contexts[0].truncation) = (ending, Some(truncation));
        assert_eq!(Snapshot::read_from(&*encode(&snapshot)).unwrap(), snapshot);
    }
}

#[test]
fn any_truncation_or_altered_byte_is_refused() {
    let file = encode(&synthetic::app(41));
    for at in 0..file.len() {
        let mut altered = file.clone();
        altered[at] ^= 0x10;
        let (when_truncated, when_altered) = match at {
            0..8 => ("not a memprofd snapshot", "not a memprofd snapshot"),
            8..12 => ("cut short", "upgrade memprofd"),
            12..44 => ("cut short", "checksum"),
            _ => ("checksum", "checksum"),
        };
        assert!(error_of(&file[..at]).contains(when_truncated), "cut at {at}");
        assert!(error_of(&altered).contains(when_altered), "altered at {at}");
    }
}

#[test]
fn an_index_out_of_range_is_refused() {
    let mut snapshot = synthetic::app(41);
    snapshot.contexts[0].stack = [0, 4].into();
    assert!(error_of(&encode(&snapshot)).contains("location 4"));
    snapshot.locations[0].module = Some(2);
    assert!(error_of(&encode(&snapshot)).contains("module 2"));
}

#[test]
fn a_record_of_a_later_release_is_skipped() {
    let snapshot = synthetic::app(41);
    let mut file = encode(&snapshot);
    // Three bytes: field 100 with the value 1.
    file.extend([3, 0xa0, 0x06, 1]);
    let checksum = blake3::hash(&file[CHECKSUM.end..]);
    file[CHECKSUM].copy_from_slice(checksum.as_bytes());

    assert_eq!(Snapshot::read_from(&*file).unwrap(), snapshot);
}
