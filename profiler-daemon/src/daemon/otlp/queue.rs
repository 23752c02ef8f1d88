//! The requests that wait to be sent, oldest first.
//!
//! Each is a gzipped file, so that an outage costs no memory and a restart loses nothing. Only while
//! the disk is full do they wait in memory.

use std::collections::VecDeque;
use std::fs::{self, DirBuilder};
use std::io::{self, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use flate2::write::GzEncoder;
use profiler_profile::export::otlp::Request;
use profiler_profile::export::write_atomically;
use profiler_profile::file::file_name;

const MAX_BYTES_IN_MEMORY: u64 = 16 << 20;
/// A file takes whole blocks.
const BLOCK_BYTES: u64 = 4096;

pub struct Queue {
    entries: VecDeque<Entry>,
    bytes: u64,
    bytes_in_memory: u64,
    pub profiles: u64,
}

#[derive(Clone)]
pub struct Entry {
    pub profiles: u64,
    pub unix_ns: u64,
    bytes: u64,
    /// It is named `NUMBER-UNIX_NS-PROFILES.pb.gz`.
    file: PathBuf,
    unwritten: Option<Arc<[u8]>>,
}

/// Makes the entries. It is apart from the queue, so that no lock is held while it writes.
pub struct Spool {
    folder: PathBuf,
    next_number: u64,
}

/// Starts with what an earlier daemon left.
pub fn open(folder: &Path) -> (Spool, Queue) {
    let mut found = Vec::new();
    for file in fs::read_dir(folder).into_iter().flatten().flatten().map(|it| it.path()) {
        let name = file_name(&file);
        let numbers =
            name.strip_suffix(".pb.gz").unwrap_or_default().split('-').flat_map(str::parse);
        if let [number, unix_ns, profiles @ 1..=4] = Vec::<u64>::from_iter(numbers)[..] {
            let bytes = file.metadata().map_or(0, |it| it.len()).next_multiple_of(BLOCK_BYTES);
            found.push((number, Entry { profiles, unix_ns, bytes, file, unwritten: None }));
        } else if name.starts_with(".tmp") {
            let _half_written = fs::remove_file(file);
        }
    }
    found.sort_by_key(|it| it.0);
    let next_number = found.last().map_or(0, |it| it.0.wrapping_add(1));
    let mut queue = Queue { entries: VecDeque::new(), bytes: 0, bytes_in_memory: 0, profiles: 0 };
    found.into_iter().for_each(|(_, entry)| queue.push_back(entry));
    (Spool { folder: folder.to_owned(), next_number }, queue)
}

impl Spool {
    pub fn store(&mut self, Request { body, profiles, unix_ns }: Request) -> Entry {
        let mut encoder = GzEncoder::new(Vec::new(), flate2::Compression::new(3));
        let gzipped = encoder.write_all(&body).and_then(|()| encoder.finish());
        let gzipped = gzipped.expect("writing to memory cannot fail");
        let file = self.folder.join(format!("{}-{unix_ns}-{profiles}.pb.gz", self.next_number));
        self.next_number = self.next_number.wrapping_add(1);
        let bytes = (gzipped.len() as u64).next_multiple_of(BLOCK_BYTES);
        let mut entry = Entry { profiles, unix_ns, bytes, file, unwritten: Some(gzipped.into()) };
        let _the_write_tells = DirBuilder::new().mode(0o700).create(&self.folder);
        entry.write();
        entry
    }
}

impl Entry {
    /// Tells whether it is on the disk now.
    pub fn write(&mut self) -> bool {
        let Self { unwritten, file, .. } = self;
        unwritten.take_if(|bytes| write_atomically(file, |out| out.write_all(bytes)).is_ok());
        unwritten.is_none()
    }

    pub fn gzipped(&self) -> io::Result<Arc<[u8]>> {
        self.unwritten.clone().map_or_else(|| Ok(fs::read(&self.file)?.into()), Ok)
    }

    /// Returns the number of its profiles.
    pub fn delete(self) -> u64 {
        let _may_be_unwritten = fs::remove_file(self.file);
        self.profiles
    }

    fn bytes_in_memory(&self) -> u64 {
        if self.unwritten.is_some() { self.bytes } else { 0 }
    }
}

impl Queue {
    pub fn push_back(&mut self, entry: Entry) {
        self.bytes += entry.bytes;
        self.bytes_in_memory += entry.bytes_in_memory();
        self.profiles += entry.profiles;
        self.entries.push_back(entry);
    }

    pub fn pop_front_if(&mut self, is_wanted: impl FnOnce(&Entry) -> bool) -> Option<Entry> {
        let entry = self.entries.pop_front_if(|it| is_wanted(it))?;
        self.bytes -= entry.bytes;
        self.bytes_in_memory -= entry.bytes_in_memory();
        self.profiles -= entry.profiles;
        Some(entry)
    }

    /// Takes out the oldest entries until the rest fit. The newest always stays.
    pub fn take_excess(&mut self, max_bytes: u64) -> Vec<Entry> {
        let next = || {
            let is_over = self.bytes > max_bytes || self.bytes_in_memory > MAX_BYTES_IN_MEMORY;
            let may_go = is_over && self.entries.len() > 1;
            self.pop_front_if(|_| may_go)
        };
        std::iter::from_fn(next).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn fill(
        folder: &Path,
        times: std::ops::Range<u64>,
        bytes: usize,
        max_bytes: u64,
    ) -> (Queue, u64) {
        let ((mut spool, mut queue), mut dropped) = (open(folder), 0);
        let mut body = vec![0; bytes];
        fastrand::Rng::with_seed(1).fill(&mut body);
        for unix_ns in times {
            queue.push_back(spool.store(Request { body: body.clone(), profiles: 2, unix_ns }));
            dropped += queue.take_excess(max_bytes).into_iter().map(Entry::delete).sum::<u64>();
        }
        (queue, dropped)
    }

    #[test]
    fn the_oldest_make_room_and_the_rest_outlive_a_restart_in_order() {
        let folder = tempfile::tempdir().unwrap();
        assert_eq!(fill(folder.path(), 0..11, 10, 4 * BLOCK_BYTES).1, 14);
        let (queue, dropped) = fill(folder.path(), 11..12, 10, 4 * BLOCK_BYTES);
        assert_eq!((queue.profiles, dropped), (8, 2));
        assert_eq!(Vec::from_iter(queue.entries.iter().map(|it| it.unix_ns)), [8, 9, 10, 11]);
        assert_eq!(folder.path().read_dir().unwrap().count(), 4);
    }

    #[test]
    fn without_a_disk_they_wait_in_bounded_memory() {
        let (queue, dropped) = fill("/dev/null/otlp".as_ref(), 0..20, (1 << 20) - 2048, u64::MAX);
        assert_eq!((queue.profiles, dropped), (32, 8));
        assert!(queue.entries[0].gzipped().unwrap().len() > 1_000_000);
    }
}
