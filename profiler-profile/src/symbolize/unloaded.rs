//! Symbolizes the frames of a library that a process has unloaded, so that its file can be closed.
//!
//! Keeping the file open would hold its disk space after it is deleted, and would keep its file
//! system mounted.

use std::fs::File;
use std::io::{self, Read};
use std::path::PathBuf;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, Weak, mpsc};
use std::thread;

use nix::sys::memfd::{MFdFlags, memfd_create};

use super::{ModuleSource, Symbolizer};
use crate::file::reopen;
use crate::os;
use crate::snapshot::{Location, Module, Snapshot};

/// The limit on the memory for copies of files that wait to be symbolized.
const MAX_WAITING_BYTES: u64 = 128 << 20;

const NICENESS: i32 = 5;

/// Locations in one unloaded library. The first thread that needs their frames symbolizes them.
pub struct Unloaded {
    /// Their indices in the process's snapshots.
    indices: Vec<u32>,
    state: Mutex<State>,
}

struct State {
    /// A snapshot with only this module and its locations.
    part: Snapshot,
    /// `None` once the locations are symbolized.
    source: Option<ModuleSource>,
    reservation: Option<Reservation>,
}

/// A share of [`MAX_WAITING_BYTES`].
struct Reservation(Arc<AtomicU64>, u64);

impl Drop for Reservation {
    fn drop(&mut self) {
        self.0.fetch_sub(self.1, Relaxed);
    }
}

impl Unloaded {
    /// `locations` are pairs of an index and an offset in the file.
    pub fn new(module: Module, source: ModuleSource, locations: &[(u32, u64)]) -> Arc<Self> {
        let part = Snapshot::of_offsets(module, locations.iter().map(|&(_, offset)| offset));
        let state = Mutex::new(State { part, source: Some(source), reservation: None });
        Arc::new(Self { indices: locations.iter().map(|it| it.0).collect(), state })
    }

    /// Copies the symbolized frames into the locations of a whole snapshot.
    pub(super) fn fill_in(&self, all: &mut [Location], symbolizer: &mut Symbolizer) {
        let mut state = self.state.lock().unwrap();
        state.symbolize(symbolizer);
        for (&index, location) in self.indices.iter().zip(&state.part.locations) {
            all[index as usize].frames.clone_from(&location.frames);
            all[index as usize].flow.clone_from(&location.flow);
        }
    }
}

impl State {
    fn symbolize(&mut self, symbolizer: &mut Symbolizer) {
        if let Some(source) = self.source.take() {
            symbolizer.symbolize(&mut self.part, &[source]);
        }
        self.reservation = None;
    }
}

/// A thread that symbolizes unloaded libraries in turn.
pub struct UnloadedQueue {
    sender: mpsc::Sender<Weak<Unloaded>>,
    waiting_bytes: Arc<AtomicU64>,
}

impl UnloadedQueue {
    pub fn start(debug_dirs: Vec<PathBuf>) -> io::Result<Self> {
        let (sender, queue) = mpsc::channel::<Weak<Unloaded>>();
        thread::Builder::new().name("unloaded".into()).spawn(move || {
            os::set_thread_niceness(NICENESS);
            for unloaded in queue.iter().filter_map(|it| it.upgrade()) {
                // A long-lived symbolizer's cache would only fill with files that are gone.
                let mut symbolizer = Symbolizer::new(debug_dirs.clone());
                unloaded.state.lock().unwrap().symbolize(&mut symbolizer);
            }
        })?;
        Ok(Self { sender, waiting_bytes: Arc::default() })
    }

    /// Queues an in-memory copy of the library. If the copy does not fit, the file itself is
    /// queued, provided that the queue is empty. Otherwise its frames stay unsymbolized.
    pub fn add(&self, unloaded: &Arc<Unloaded>) {
        // If it is locked, a snapshot is already symbolizing it.
        let Ok(mut state) = unloaded.state.try_lock() else { return };
        let Some(source) = &mut state.source else { return };
        let bytes = source.file.metadata().map_or(0, |it| it.len());
        let before = self.waiting_bytes.fetch_add(bytes, Relaxed);
        let reservation = Reservation(Arc::clone(&self.waiting_bytes), bytes);
        let fits = before.saturating_add(bytes) <= MAX_WAITING_BYTES;
        match fits.then(|| copy_to_memory(&source.file, bytes)) {
            Some(Ok(copy)) => source.file = Arc::new(copy),
            _ if before == 0 => {}
            _ => return state.source = None,
        }
        state.reservation = Some(reservation);
        let _ = self.sender.send(Arc::downgrade(unloaded));
    }
}

fn copy_to_memory(file: &File, bytes: u64) -> io::Result<File> {
    let mut copy = File::from(memfd_create(c"memprofd-unloaded", MFdFlags::MFD_CLOEXEC)?);
    io::copy(&mut reopen(file)?.take(bytes), &mut copy)?;
    Ok(copy)
}
