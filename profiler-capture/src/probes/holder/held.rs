//! Descriptors that the holder has, or that memprofd has itself where there is no holder.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use profiler_profile::os::monotonic_ns;
use rustix::event::{PollFd, PollFlags, poll};

use super::Holder;
use super::message::{self, request};
use crate::probes::uninterrupted;

/// Dropping it closes the descriptors.
pub struct Held {
    place: Place,
    /// To close such a descriptor blocks, and must not be interrupted.
    has_breakpoints: bool,
}

enum Place {
    Own(Vec<OwnedFd>),
    Holder(Entry),
}

struct Entry {
    holder: Arc<Holder>,
    key: u64,
    is_urgent: bool,
}

impl Entry {
    fn new(holder: &Arc<Holder>, is_urgent: bool) -> Self {
        Self { holder: Arc::clone(holder), key: holder.next_key.fetch_add(1, Relaxed), is_urgent }
    }

    fn socket(&self) -> BorrowedFd<'_> {
        self.holder.table(self.key, self.is_urgent)
    }

    fn send(&self, request: u64, descriptors: &[BorrowedFd]) -> io::Result<()> {
        message::send(self.socket(), [request, self.key], descriptors)
    }

    /// Gives the socket on which the descriptors come.
    fn ask_for(&self, request: u64) -> io::Result<OwnedFd> {
        let (ours, theirs) = message::pair()?;
        self.send(request, &[theirs.as_fd()])?;
        Ok(ours)
    }
}

impl Held {
    /// Takes over perf events that set no probes. They are closed if the holder has died.
    pub fn events(holder: Option<&Arc<Holder>>, events: Vec<OwnedFd>) -> Self {
        let Some(holder) = holder else {
            return Self { place: Place::Own(events), has_breakpoints: false };
        };
        let entry = Entry::new(holder, true);
        if entry.send(request::HOLD, &Vec::from_iter(events.iter().map(AsFd::as_fd))).is_err() {
            holder.dismiss();
        }
        Self { place: Place::Holder(entry), has_breakpoints: false }
    }

    /// Runs `link`, which sets probes, in a child process. It may use only the descriptors in
    /// `needed`, and must not allocate. If the holder dies, it closes urgent links first.
    pub fn link(
        holder: Option<&Arc<Holder>>,
        is_urgent: bool,
        needed: [BorrowedFd; 2],
        link: impl FnOnce() -> io::Result<OwnedFd>,
    ) -> io::Result<Self> {
        let Some(holder) = holder else {
            let place = Place::Own(vec![uninterrupted::with_our_descriptors(link)?]);
            return Ok(Self { place, has_breakpoints: true });
        };
        // The child hands the link over, since memprofd may have been stopped by then.
        let entry = Entry::new(holder, is_urgent);
        uninterrupted::with_own_descriptors([needed[0], needed[1], entry.socket()], || {
            let link = link()?;
            if entry.send(request::HOLD, &[link.as_fd()]).is_err() {
                holder.dismiss();
            }
            Ok(link)
        })?;
        Ok(Self { place: Place::Holder(entry), has_breakpoints: true })
    }

    pub fn has_expired(&self) -> bool {
        matches!(&self.place, Place::Holder(it) if it.holder.expired_at(monotonic_ns()).is_some())
    }

    /// Gives `None` if the holder has died.
    pub fn borrow<T>(&self, visit: impl FnOnce(&[OwnedFd]) -> T) -> Option<T> {
        let entry = match &self.place {
            Place::Own(descriptors) => return Some(visit(descriptors)),
            Place::Holder(entry) => entry,
        };
        let reply = entry.ask_for(request::LEND).ok()?;
        let copies = std::iter::from_fn(|| message::receive(&reply)).flat_map(|(_, some)| some);
        Some(Vec::from_iter(copies)).filter(|it| !it.is_empty()).map(|it| visit(&it))
    }
}

impl Drop for Held {
    fn drop(&mut self) {
        match (&mut self.place, self.has_breakpoints) {
            (Place::Own(_), false) => {}
            (Place::Own(links), true) => {
                let _ = uninterrupted::with_our_descriptors(|| {
                    links.clear();
                    Ok(())
                });
            }
            (Place::Holder(entry), false) => _ = entry.send(request::CLOSE, &[]),
            (Place::Holder(entry), true) => {
                // Once the holder has hung up, the link is only in the reply, and goes with that.
                let closed = uninterrupted::with_own_descriptors([entry.socket()], || {
                    let reply = entry.ask_for(request::RETURN)?;
                    poll(&mut [PollFd::new(&reply, PollFlags::RDHUP)], None)?;
                    let has_link = rustix::io::ioctl_fionread(&reply)? > 0;
                    has_link.then_some(reply).ok_or(io::ErrorKind::BrokenPipe.into())
                });
                if closed.is_err() {
                    entry.holder.await_exit();
                }
            }
        }
    }
}
