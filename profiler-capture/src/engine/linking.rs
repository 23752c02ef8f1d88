//! Makes and closes links for all processes, off the event thread, and counts the time it takes.

use std::collections::VecDeque;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU32, AtomicU64};
use std::sync::{Arc, Mutex, OnceLock, Weak, mpsc};
use std::thread;
use std::time::Duration;

use anyhow::Result;

use super::probing::Probing;
use super::tracker::FileEvent;
use crate::allocators::AllocatorRegistry;
use crate::probes::{self, Costs, Kernel, Link, LinkKind, Linker, SlotLease, Slots, Ticker};
use crate::process::{MappedFile, Mapping};
use profiler_profile::file::FileId;
use profiler_profile::os::thread_cpu_time;

const MAX_MOVED_EXECUTABLES: usize = 256;

pub(super) struct Linking {
    pub linker: Linker,
    pub registry: AllocatorRegistry,
    pub ticker: Ticker,
    pub slots: Arc<Slots>,
    pub measured_costs: OnceLock<Costs>,
    pub cpu_ns: AtomicU64,
    /// How many processes' links are being closed.
    pub closing: AtomicU32,
    /// The latest executables whose code some process was seen to have moved.
    moved_executables: Mutex<VecDeque<FileId>>,
}

impl Linking {
    pub fn new(
        kernel: &Kernel,
        kind: Option<LinkKind>,
        mut registry: AllocatorRegistry,
    ) -> Result<Self> {
        registry.hazards = probes::hazards();
        log::debug!("{:?}", registry.hazards);
        Ok(Self {
            registry,
            linker: Linker::new(kernel, kind)?,
            ticker: Ticker::new(kernel)?,
            slots: Arc::clone(&kernel.slots),
            measured_costs: OnceLock::new(),
            cpu_ns: AtomicU64::new(0),
            closing: AtomicU32::new(0),
            moved_executables: Mutex::default(),
        })
    }

    pub fn note_moved(&self, executable: FileId) {
        let mut known = self.moved_executables.lock().unwrap();
        known.retain(|&it| it != executable);
        known.truncate(MAX_MOVED_EXECUTABLES - 1);
        known.push_front(executable);
    }

    pub fn was_ever_moved(&self, executable: FileId) -> bool {
        self.moved_executables.lock().unwrap().contains(&executable)
    }

    /// Zeros where nothing is governed.
    pub fn costs(&self) -> Costs {
        self.measured_costs.get().copied().unwrap_or_default()
    }

    pub fn timed<T>(&self, change: impl FnOnce() -> T) -> T {
        let cpu_time = || thread_cpu_time() + probes::delegated_cpu_time();
        let start = cpu_time();
        let outcome = change();
        self.cpu_ns.fetch_add((cpu_time() - start).as_nanos() as u64, Relaxed);
        outcome
    }

    /// Closing a link waits for an RCU grace period, which threads wait for together. Until its
    /// turn, a link's probes still trap. Perf links take turns in the kernel anyway.
    pub fn close(self: &Arc<Self>, links: Vec<Link>, last: Vec<Link>, slot: Arc<SlotLease>) {
        let linking = Arc::clone(self);
        self.closing.fetch_add(1, Relaxed);
        let unlinker = || thread::Builder::new().name("unlink".into());
        let closer = unlinker().spawn(move || {
            let mut links = links;
            let in_turn = if linking.linker.kind() == LinkKind::Perf { links.len() } else { 1 };
            thread::scope(|scope| {
                for link in links.drain(in_turn.min(links.len())..) {
                    let _ = unlinker().spawn_scoped(scope, || linking.timed(|| drop(link)));
                }
                linking.timed(|| drop(links));
            });
            linking.timed(|| drop((last, slot)));
            linking.closing.fetch_sub(1, Relaxed);
        });
        // Without a thread, the closure has been dropped here, to the same effect.
        if closer.is_err() {
            self.closing.fetch_sub(1, Relaxed);
        }
    }
}

/// What is too slow for the event thread.
pub(super) enum Job {
    File(Weak<Mutex<Probing>>, FileEvent),
    /// Answered when every earlier job is done.
    Flush(mpsc::SyncSender<()>),
}

pub(super) fn start_worker(registry: AllocatorRegistry) -> Result<mpsc::Sender<Job>> {
    let (sender, jobs) = mpsc::channel();
    thread::Builder::new().name("link".into()).spawn(move || {
        for job in jobs {
            match job {
                Job::File(probing, event) => {
                    probing.upgrade().inspect(|probing| follow(&registry, probing, event));
                }
                Job::Flush(done) => drop(done.send(())),
            }
        }
    })?;
    Ok(sender)
}

/// Files are searched before the lock is taken, as that may read a large symbol table.
fn follow(registry: &AllocatorRegistry, probing: &Mutex<Probing>, event: FileEvent) {
    match event {
        FileEvent::Mapped(mapping, file) => {
            registry.search(&file);
            consider(probing, &mapping, &file);
        }
        FileEvent::CodeMoved(path, executable) => {
            registry.search(&executable);
            probing.lock().unwrap().note_moved_code(&path, &executable);
        }
        FileEvent::Unmapped(file) => probing.lock().unwrap().forget(file),
        FileEvent::Execed => probing.lock().unwrap().unlink_files(|_| true),
    }
}

fn consider(probing: &Mutex<Probing>, mapping: &Mapping, file: &Arc<MappedFile>) {
    let takes_every_call = probing.lock().unwrap().takes_every_call();
    if takes_every_call {
        // The ring could fill while the event thread reads a large one.
        file.unwind_table();
    }
    // Beside the links of its last loading, each call would count twice.
    while probing.lock().unwrap().is_unlinking_file(file.id) {
        thread::sleep(Duration::from_millis(1));
    }
    let mut probing = probing.lock().unwrap();
    if let Err(error) = probing.consider(mapping, file) {
        log::warn!("the allocator in {:?} is not probed: {error:#}", mapping.path);
        // Its calls are missed, so the profile must not pass as exact.
        probing.slot.lost.late_probes.fetch_add(1, Relaxed);
    }
}
