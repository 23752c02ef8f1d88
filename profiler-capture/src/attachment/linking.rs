//! Makes and closes links for all processes, and counts the processor time that this takes.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};
use std::thread;

use anyhow::Result;
use profiler_profile::os::thread_cpu_time;

use super::Lease;
use super::children::ChildFollower;
use super::enforcer::Enforcer;
use crate::probes::{self, Costs, Holder, Kernel, Link, LinkKind, Linker, Slots, Ticker};
use crate::thread::Pending;

pub struct Linking {
    pub linker: Linker,
    thread_linker: OnceLock<Linker>,
    kernel: Kernel,
    pub slots: Arc<Slots>,
    /// For the allocator's functions, and for USDT probes.
    pub(super) tickers: [Ticker; 2],
    /// Zeros where nothing has a budget.
    pub costs: Costs,
    cpu_ns: AtomicU64,
    /// How many sets of links are being closed.
    pub closing: Pending,
    pub(super) enforcer: Enforcer,
    pub(super) children: ChildFollower,
    /// `None` where the probes stay on while memprofd is stopped.
    pub lease: Option<Arc<Lease>>,
}

impl Linking {
    pub fn new(kernel: Kernel, kind: Option<LinkKind>, has_lease: bool) -> Result<Self> {
        let lease = has_lease.then(Arc::default);
        Ok(Self {
            linker: Linker::new(&kernel, kind)?,
            thread_linker: OnceLock::new(),
            slots: Arc::clone(&kernel.slots),
            tickers: [Ticker::new(&kernel, "on_tick")?, Ticker::new(&kernel, "on_usdt_tick")?],
            costs: Costs::default(),
            cpu_ns: AtomicU64::new(0),
            closing: Pending::default(),
            enforcer: Enforcer::start(lease.clone())?,
            children: ChildFollower::start()?,
            lease,
            kernel,
        })
    }

    pub fn holder(&self) -> Result<Option<Arc<Holder>>> {
        self.lease.as_ref().map(|lease| lease.holder()).transpose()
    }

    /// Only perf links can name a thread other than the main one. Few processes need that, so their
    /// programs are loaded on demand.
    pub(super) fn thread_linker(&self) -> Result<&Linker> {
        match self.thread_linker.get() {
            _ if self.linker.kind() == LinkKind::Perf => Ok(&self.linker),
            Some(linker) => Ok(linker),
            None => {
                let linker = Linker::new(&self.kernel, Some(LinkKind::Perf))?;
                Ok(self.thread_linker.get_or_init(|| linker))
            }
        }
    }

    /// The processor time that all changes of links have taken.
    pub fn cpu_ns(&self) -> f64 {
        self.cpu_ns.load(Relaxed) as f64
    }

    pub fn timed<T>(&self, change: impl FnOnce() -> T) -> T {
        let cpu_time = || thread_cpu_time() + probes::delegated_cpu_time();
        let start = cpu_time();
        let outcome = change();
        self.cpu_ns.fetch_add((cpu_time() - start).as_nanos() as u64, Relaxed);
        outcome
    }

    /// Drops `first`, closes `links`, and then drops `last`, on other threads. Closing a link waits
    /// for an RCU grace period, and threads can wait for one together. Perf links queue in the kernel anyway.
    pub fn close(
        self: &Arc<Self>,
        first: impl Send + 'static,
        mut links: Vec<Link>,
        last: impl Send + 'static,
    ) {
        let closer = || thread::Builder::new().name("unlink".into());
        let in_sequence = if links.iter().any(|it| it.is_perf) { links.len() } else { 1 };
        let in_parallel = links.split_off(in_sequence.min(links.len()));
        // If no thread can be started, this is dropped here, in the same order.
        let (linking, parts) =
            (Arc::clone(self), (first, in_parallel, links, last, self.closing.add(1)));
        let _detached = closer().spawn(move || {
            let (first, in_parallel, links, last, _closing) = std::convert::identity(parts);
            linking.timed(|| drop(first));
            thread::scope(|scope| {
                for link in in_parallel {
                    let _ = closer().spawn_scoped(scope, || linking.timed(|| drop(link)));
                }
                linking.timed(|| drop(links));
            });
            linking.timed(|| drop(last));
        });
    }
}
