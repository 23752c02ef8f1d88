//! Makes and closes links for all processes, and counts the processor time that this takes.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Condvar, Mutex};
use std::thread;

use anyhow::Result;
use profiler_profile::os::thread_cpu_time;

use crate::probes::{self, Costs, Kernel, Link, LinkKind, Linker, Slots, Ticker};

pub struct Linking {
    pub linker: Linker,
    pub slots: Arc<Slots>,
    /// For the allocator's functions, and for USDT probes.
    pub(super) tickers: [Ticker; 2],
    /// Zeros where nothing has a budget.
    pub costs: Costs,
    cpu_ns: AtomicU64,
    pub closing: Closing,
}

/// Counts the sets of links that are being closed.
#[derive(Default)]
pub struct Closing(Mutex<u32>, Condvar);

impl Closing {
    pub fn count(&self) -> u32 {
        *self.0.lock().unwrap()
    }

    pub fn add(&self, change: i32) {
        let mut count = self.0.lock().unwrap();
        *count = count.strict_add_signed(change);
        drop(count);
        self.1.notify_all();
    }

    pub fn wait_for_none(&self) {
        drop(self.1.wait_while(self.0.lock().unwrap(), |count| *count > 0));
    }
}

impl Linking {
    pub fn new(kernel: &Kernel, kind: Option<LinkKind>) -> Result<Self> {
        Ok(Self {
            linker: Linker::new(kernel, kind)?,
            slots: Arc::clone(&kernel.slots),
            tickers: [Ticker::new(kernel, "on_tick")?, Ticker::new(kernel, "on_usdt_tick")?],
            costs: Costs::default(),
            cpu_ns: AtomicU64::new(0),
            closing: Closing::default(),
        })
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

    /// Closes `links`, and then drops `last`, on other threads. Closing a link waits for an RCU
    /// grace period, and threads can wait for one together. Perf links queue in the kernel anyway.
    pub fn close(self: &Arc<Self>, mut links: Vec<Link>, last: impl Send + 'static) {
        /// Also counts the links as closed if no thread can be started, and they are dropped here.
        struct Counted(Arc<Linking>);
        impl Drop for Counted {
            fn drop(&mut self) {
                self.0.closing.add(-1);
            }
        }
        self.closing.add(1);
        let counted = Counted(Arc::clone(self));
        let closer = || thread::Builder::new().name("unlink".into());
        let in_sequence = if self.linker.kind() == LinkKind::Perf { links.len() } else { 1 };
        let in_parallel = links.split_off(in_sequence.min(links.len()));
        // One value, so that the parts are dropped in this order in any case.
        let parts = (in_parallel, links, last, counted);
        let _detached = closer().spawn(move || {
            let all = parts;
            let (in_parallel, links, last, counted) = all;
            let linking = &counted.0;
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
