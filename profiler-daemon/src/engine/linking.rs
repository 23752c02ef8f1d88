//! Makes and closes links for all processes, off the event thread, and counts the time it takes.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU32, AtomicU64};
use std::sync::{Arc, Mutex, OnceLock, Weak, mpsc};
use std::thread;

use anyhow::Result;

use super::probing::Probing;
use crate::allocators::Catalogue;
use crate::os::thread_cpu_time;
use crate::probes::{self, Costs, Kernel, Link, LinkKind, Linker, SlotLease, Slots, Ticker};
use crate::process::{MappedFile, Mapping};

pub(super) struct Linking {
    pub linker: Linker,
    pub catalogue: Catalogue,
    pub ticker: Ticker,
    pub slots: Arc<Slots>,
    pub measured_costs: OnceLock<Costs>,
    pub cpu_ns: AtomicU64,
    /// How many processes' links are being closed.
    pub closing: AtomicU32,
}

impl Linking {
    pub fn new(kernel: &Kernel, kind: Option<LinkKind>, mut catalogue: Catalogue) -> Result<Self> {
        catalogue.avoids_return_probes |= probes::return_probes_can_kill();
        log::debug!("return probes are avoided: {}", catalogue.avoids_return_probes);
        Ok(Self {
            catalogue,
            linker: Linker::new(kernel, kind)?,
            ticker: Ticker::new(kernel)?,
            slots: Arc::clone(&kernel.slots),
            measured_costs: OnceLock::new(),
            cpu_ns: AtomicU64::new(0),
            closing: AtomicU32::new(0),
        })
    }

    /// Zeros where nothing is governed.
    pub fn costs(&self) -> Costs {
        self.measured_costs.get().copied().unwrap_or_default()
    }

    pub fn timed<T>(&self, change: impl FnOnce() -> T) -> T {
        let start = thread_cpu_time();
        let outcome = change();
        self.cpu_ns.fetch_add((thread_cpu_time() - start).as_nanos() as u64, Relaxed);
        outcome
    }

    /// Closing a link waits for an RCU grace period, which threads wait for together.
    pub fn close(self: &Arc<Self>, mut links: Vec<Link>, timers: Vec<Link>, slot: Arc<SlotLease>) {
        let linking = Arc::clone(self);
        if self.linker.kind() == LinkKind::Multi {
            // The link for entries is the dearer half, and was made last.
            links.reverse();
        }
        self.closing.fetch_add(1, Relaxed);
        let closer = thread::Builder::new().name("unlink".into()).spawn(move || {
            linking.timed(|| drop((links, timers, slot)));
            linking.closing.fetch_sub(1, Relaxed);
        });
        // Without a thread, the closure has been dropped here, to the same effect.
        if closer.is_err() {
            self.closing.fetch_sub(1, Relaxed);
        }
    }
}

/// A mapping for [`Probing::consider`], which is too slow for the event thread.
pub(super) enum Job {
    Consider(Weak<Mutex<Probing>>, Mapping, Arc<MappedFile>),
    /// Answered when every earlier job is done.
    Flush(mpsc::SyncSender<()>),
}

pub(super) fn start_worker(catalogue: Catalogue) -> Result<mpsc::Sender<Job>> {
    let (sender, jobs) = mpsc::channel();
    thread::Builder::new().name("link".into()).spawn(move || {
        for job in jobs {
            match job {
                Job::Consider(probing, mapping, file) => {
                    // Found before the lock is taken, as it may read a large symbol table.
                    catalogue.search(&file);
                    let Some(probing) = probing.upgrade() else { continue };
                    let takes_every_call = probing.lock().unwrap().takes_every_call();
                    if takes_every_call {
                        // The ring could fill while the event thread reads a large one.
                        file.unwind_table();
                    }
                    let mut probing = probing.lock().unwrap();
                    if let Err(error) = probing.consider(&mapping, &file) {
                        log::warn!("the allocator in {:?} is not probed: {error:#}", mapping.path);
                        // Its calls are missed, so the profile must not pass as exact.
                        probing.slot.lost.late_probes.fetch_add(1, Relaxed);
                    }
                }
                Job::Flush(done) => drop(done.send(())),
            }
        }
    })?;
    Ok(sender)
}
