//! One earlier snapshot. Its file's name holds all that thinning needs, so that nothing is opened
//! for that, and a copy of the store needs no modification times.

use std::fs::File;
use std::io::{self, Cursor, Read, Write};
use std::path::Path;

use flate2::Compression;
use flate2::read::GzDecoder;
use flate2::write::GzEncoder;

use super::Time;
use crate::export;
use crate::file::file_name;
use crate::import::MAX_FILE;
use crate::report::Measure;
use crate::snapshot::Snapshot;

/// They are not named as snapshots, so that no search of a directory counts them.
const ENDINGS: [&str; 2] = [".earlier", ".earlier.gz"];

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Entry {
    pub time: Time,
    pub levels: Levels,
    pub is_compressed: bool,
}

/// How much memory a process had, in bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Levels {
    pub live: u64,
    /// The most that had been live until then.
    pub peak: u64,
    pub resident: u64,
}

impl Levels {
    pub fn all(self) -> [u64; 3] {
        [self.live, self.peak, self.resident]
    }
}

impl Entry {
    pub fn of(snapshot: &Snapshot) -> Self {
        let [live, peak] = [Measure::Live, Measure::Peak].map(|it| it.total(snapshot));
        let levels = Levels { live, peak, resident: snapshot.capture.resident_bytes };
        Self { time: snapshot.capture.time(), levels, is_compressed: false }
    }

    /// `None` if the file is not named as an entry.
    pub fn named(name: &str) -> Option<Self> {
        let stem = ENDINGS.iter().find_map(|ending| name.strip_suffix(ending))?;
        let numbers: Option<Vec<_>> = stem.split('-').map(|it| it.parse().ok()).collect();
        let [time, live, peak, resident] = numbers?.try_into().ok()?;
        let is_compressed = name.ends_with(ENDINGS[1]);
        let entry =
            Self { time: Time(time), levels: Levels { live, peak, resident }, is_compressed };
        (entry.name() == name).then_some(entry)
    }

    pub fn name(&self) -> String {
        let (Time(time), [live, peak, resident]) = (self.time, self.levels.all());
        format!("{time}-{live}-{peak}-{resident}{}", ENDINGS[usize::from(self.is_compressed)])
    }
}

pub fn is_entry(file: &Path) -> bool {
    Entry::named(&file_name(file)).is_some()
}

/// Writes what a compressed entry holds.
pub fn compress(mut snapshot: impl Read, out: impl Write) -> io::Result<()> {
    // Higher levels are slower, and save under a tenth more.
    let mut out = GzEncoder::new(out, Compression::new(2));
    io::copy(&mut snapshot, &mut out)?;
    out.finish().map(drop)
}

/// Replaces an entry's file, in the form that its name calls for.
pub fn rewrite(file: &Path, snapshot: &Snapshot) -> anyhow::Result<()> {
    if !is_compressed(file) {
        return export::write_snapshot(file, snapshot);
    }
    export::write_atomically(file, |out| {
        let mut bytes = Cursor::new(Vec::new());
        snapshot.write_to(&mut bytes)?;
        compress(&bytes.get_ref()[..], &mut *out)?;
        out.flush()?;
        out.get_ref().sync_data()
    })
}

fn is_compressed(file: &Path) -> bool {
    Entry::named(&file_name(file)).is_some_and(|it| it.is_compressed)
}

/// Opens a snapshot's file, which is compressed if it is named as such an entry.
pub fn open(file: &Path) -> io::Result<Box<dyn Read>> {
    let input = File::open(file)?;
    Ok(match is_compressed(file) {
        true => Box::new(GzDecoder::new(input).take(MAX_FILE)),
        false => Box::new(input),
    })
}
