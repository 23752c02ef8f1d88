//! Ties the open windows to the holder of their links. When its lease runs out, they have ended.

use std::sync::{Arc, Mutex, MutexGuard, Weak};

use anyhow::Result;
use profiler_profile::os::monotonic_ns;

use super::DetachHandle;
use crate::probes::Holder;

#[derive(Default)]
pub struct Lease(Mutex<Term>);

#[derive(Default)]
struct Term {
    /// The next is started when something needs it.
    holder: Option<Arc<Holder>>,
    handles: Vec<Weak<DetachHandle>>,
}

impl Term {
    fn holder(&mut self) -> Result<Arc<Holder>> {
        let holder = self.holder.take().map_or_else(Holder::start, Ok)?;
        Ok(Arc::clone(self.holder.insert(holder)))
    }

    fn end(&mut self, time_ns: u64) -> Option<Arc<Holder>> {
        let Self { holder, handles } = std::mem::take(self);
        handles.iter().filter_map(Weak::upgrade).for_each(|it| it.detach_since(Some(time_ns)));
        holder.inspect(|it| it.dismiss())
    }
}

impl Lease {
    fn lock(&self) -> MutexGuard<'_, Term> {
        let mut term = self.0.lock().unwrap();
        if let Some(time_ns) = term.holder.as_ref().and_then(|it| it.expired_at(monotonic_ns())) {
            term.end(time_ns);
            log::warn!(
                "all probes came off for a while: memprofd was stopped or held up, or memprofd-probes was killed"
            );
        }
        term
    }

    /// If the lease has run out, the end of each window has been sent when this returns.
    pub fn check(&self) {
        drop(self.lock());
    }

    pub(super) fn renew(&self) {
        self.lock().holder.iter().for_each(|holder| holder.renew());
    }

    pub fn holder(&self) -> Result<Arc<Holder>> {
        self.lock().holder()
    }

    /// Begins a window, which lasts no longer than the lease.
    pub(super) fn begin(&self, handle: &Arc<DetachHandle>) -> Result<()> {
        let mut term = self.lock();
        handle.begin(Some(term.holder()?));
        term.handles
            .retain(|it| it.upgrade().is_some_and(|it| it.is_on() && !Arc::ptr_eq(&it, handle)));
        term.handles.push(Arc::downgrade(handle));
        Ok(())
    }

    /// Removes all probes, and lets none be set until `run` has returned.
    pub fn without_probes(&self, run: impl FnOnce()) {
        let mut term = self.lock();
        let holder = term.end(monotonic_ns());
        holder.iter().for_each(|holder| holder.await_exit());
        run();
    }
}
