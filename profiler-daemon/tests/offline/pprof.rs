//! pprof files, decoded by field number without the writer's message types.

use std::fs::File;
use std::io::Read;

use flate2::read::GzDecoder;
use profiler_profile::export::{RawVersion, Scrapes, write_profile};
use profiler_profile::snapshot::{Ending, Snapshot};
use prost::encoding::decode_varint;

use crate::profile_dir::ProfileDir;
use crate::synthetic;

#[derive(Clone, Copy)]
struct Message<'a>(&'a [u8]);

impl<'a> Message<'a> {
    /// The bytes of each occurrence of a field.
    fn all(self, field: u64) -> Vec<Self> {
        let (mut rest, mut found) = (self.0, vec![]);
        while !rest.is_empty() {
            let key = decode_varint(&mut rest).unwrap();
            let start = rest;
            let number = decode_varint(&mut rest).unwrap();
            let value = match key & 7 {
                0 => &start[..start.len() - rest.len()],
                2 => rest.split_off(..number as usize).unwrap(),
                other => panic!("wire type {other}"),
            };
            found.extend((key >> 3 == field).then_some(Self(value)));
        }
        found
    }

    fn numbers(self, field: u64) -> Vec<u64> {
        let packed: Vec<u8> = self.all(field).iter().flat_map(|it| it.0).copied().collect();
        let mut rest = &*packed;
        std::iter::from_fn(|| decode_varint(&mut rest).ok()).collect()
    }

    fn number(self, field: u64) -> u64 {
        self.numbers(field).pop().unwrap_or(0)
    }

    fn by_id(self, field: u64, id: u64) -> Self {
        let found: Vec<_> = self.all(field).into_iter().filter(|it| it.number(1) == id).collect();
        assert_eq!(found.len(), 1, "id {id} of field {field}");
        found[0]
    }

    fn string(self, index: u64) -> &'a str {
        str::from_utf8(self.all(6)[index as usize].0).unwrap()
    }
}

fn gunzip(file: impl Read) -> Vec<u8> {
    let mut bytes = Vec::new();
    GzDecoder::new(file).read_to_end(&mut bytes).unwrap();
    bytes
}

#[test]
fn a_profile_has_four_measures_build_ids_and_inlined_lines() {
    let dir = tempfile::tempdir().unwrap();
    let written = write_profile(dir.path(), &synthetic::app(41), RawVersion::V4).unwrap();
    let bytes = gunzip(File::open(written.pprof).unwrap());
    let profile = Message(&bytes);

    assert_eq!(profile.string(0), "");
    let types: Vec<_> = profile.all(1).iter().map(|it| profile.string(it.number(1))).collect();
    assert_eq!(types, ["alloc_objects", "alloc_space", "inuse_objects", "inuse_space"]);
    let sample = profile.all(2)[0];
    assert_eq!(sample.numbers(2), [10, 40960, 1, 4096]);

    let leaf = profile.by_id(4, sample.numbers(1)[0]);
    let line = |line: Message| {
        let function = profile.by_id(5, line.number(1));
        (profile.string(function.number(2)), profile.string(function.number(4)), line.number(2))
    };
    let lines: Vec<_> = leaf.all(4).into_iter().map(line).collect();
    assert_eq!(lines, [("make(int)", "app.cc", 4), ("grow()", "app.cc", 9)]);

    let executable = profile.all(3)[0];
    assert_eq!((leaf.number(2), leaf.number(3)), (executable.number(1), 0x2200));
    assert_eq!(profile.string(executable.number(5)), "/usr/bin/app");
    assert_eq!(profile.string(executable.number(6)), "ab".repeat(20));
}

#[test]
fn a_report_of_two_processes_is_one_profile_with_pid_labels() {
    let dir = ProfileDir::of(&[("a", &synthetic::app(41)), ("b", &synthetic::app(42))]);
    let file = dir.run("report . --format pprof").stdout;
    let bytes = gunzip(&*file);
    let profile = Message(&bytes);

    let describe = |sample: &Message| {
        let leaf = profile.by_id(4, sample.numbers(1)[0]);
        let file = profile.by_id(3, leaf.number(2)).number(5);
        (profile.string(sample.all(3)[0].number(2)), profile.string(file))
    };
    let (app, library) = ("/usr/bin/app", "/lib/libstdc++.so.6");
    let samples: Vec<_> = profile.all(2).iter().map(describe).collect();
    assert_eq!(samples, [("41", app), ("41", library), ("42", app), ("42", library)]);
}

#[test]
fn a_scrape_has_its_own_time_no_duration_and_totals_that_never_fall() {
    let mut scrapes = Scrapes::default();
    let mut scrape = |snapshot: &Snapshot| {
        let file = scrapes.next_profile([snapshot.clone()].into_iter(), 77, "inuse_space");
        let bytes = gunzip(&*file.unwrap());
        let profile = Message(&bytes);
        assert_eq!((profile.numbers(9), profile.numbers(10)), (vec![77], vec![]));
        let period_type = [1, 2].map(|field| profile.string(profile.all(11)[0].number(field)));
        assert_eq!(period_type, ["space", "bytes"]);
        assert_eq!(profile.string(profile.number(14)), "inuse_space");
        let sample = profile.all(2)[0];
        let labels = sample.all(3).into_iter().map(|it| profile.string(it.number(2)));
        (Vec::from_iter(labels).join(" "), sample.numbers(2))
    };
    let mut snapshot = synthetic::app(41);
    snapshot.capture.ending = Ending::Running;
    assert_eq!(scrape(&snapshot), ("41 app 0".into(), vec![10, 40960, 1, 4096]));

    let mib = &mut snapshot.contexts[1].stats.mib;
    (mib.alloc_count, mib.total_size) = (9, 50000);
    assert_eq!(scrape(&snapshot).1, [10, 50000, 1, 4096]);

    // After an exec or a restart of the daemon, the counts start again in another series.
    (snapshot.process.exec_count, snapshot.capture.ending) = (1, Ending::Exited);
    assert_eq!(scrape(&snapshot), ("41 app 1".into(), vec![9, 50000, 0, 0]));
}
