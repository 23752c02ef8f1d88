//! The thread that drains the ring, the kernel's side-band records and its own mailbox.

use std::os::fd::AsFd;
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use anyhow::Result;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags};
use profiler_profile::os::{self, monotonic_ns};

use super::router::Router;
use super::{Mailbox, Message, Tracker, TrackerHandle, TrackerSetup};
use crate::arch;
use crate::event::Hit;
use crate::probes::Ring;
use crate::probes::sideband::Sideband;
use crate::wake::Waker;

/// How long events may wait when too few of them come to wake the reader.
const POLL_MS: u8 = 40;

/// The same after a batch with fewer events than this, since each waking costs more than they do.
const IDLE_POLL_MS: u8 = 200;
const FEW_EVENTS: u64 = 200;

#[derive(Clone, Copy, Debug, Default)]
pub struct ReaderStats {
    pub events: u64,
    pub cpu_time: Duration,
}

pub struct Reader {
    mailbox: Mailbox,
    sideband: Arc<Sideband>,
    thread: Option<JoinHandle<ReaderStats>>,
}

impl Reader {
    /// `before_batch` may send events of the past, which then come before all later records.
    /// Without `may_idle`, it never sleeps for longer because few events come.
    pub fn start(
        ring: Ring,
        sideband: Arc<Sideband>,
        may_idle: bool,
        before_batch: impl Fn() + Send + 'static,
    ) -> Result<Self> {
        let waker = Waker::new()?;
        let (sender, messages) = waker.channel();
        // Edge-triggered, because the ring is readable whenever it holds anything, and should wake
        // its reader only for a batch.
        let epoll = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?;
        for source in [ring.as_fd(), waker.as_fd()] {
            epoll.add(source, EpollEvent::new(EpollFlags::EPOLLIN | EpollFlags::EPOLLET, 0))?;
        }
        let (for_files, for_records) = (Arc::clone(&sideband), Arc::clone(&sideband));
        let _detached = crate::thread::spawn("mappings", move || {
            os::set_thread_niceness(os::MOST_URGENT);
            os::shorten_time_slice();
            for_files.pin_files(&waker);
        })?;
        let fetch = move |router: &mut Router| {
            let horizon = monotonic_ns();
            before_batch();
            let records = for_records.read().into_iter();
            let records =
                records.map(|(time, record, file)| (time, Message::Sideband(record, file)));
            router.schedule(records.chain(messages.try_iter()));
            horizon
        };
        let mailbox = Mailbox(sender);
        let router = Router::new(mailbox.clone());
        let thread =
            crate::thread::spawn("events", move || read(ring, router, &epoll, may_idle, fetch))?;
        Ok(Self { mailbox, sideband, thread: Some(thread) })
    }

    pub fn watch(&self, setup: TrackerSetup) -> TrackerHandle {
        Tracker::start(setup, &self.mailbox)
    }

    pub fn stop(&mut self) -> ReaderStats {
        self.sideband.stop();
        self.mailbox.send(Message::Stop);
        self.thread.take().and_then(|thread| thread.join().ok()).unwrap_or_default()
    }
}

/// `fetch` hands the router all that has come other than the ring's records, and gives the time up
/// to which that is complete.
fn read(
    mut ring: Ring,
    mut router: Router,
    epoll: &Epoll,
    may_idle: bool,
    fetch: impl Fn(&mut Router) -> u64,
) -> ReaderStats {
    os::set_thread_niceness(os::URGENT);
    let mut events = 0;
    while !router.is_stopped {
        let (started, horizon) = (Instant::now(), fetch(&mut router));
        let (mut has_passed_horizon, events_before) = (false, events);
        while !has_passed_horizon && let Some(record) = ring.next() {
            events += 1;
            // The next records begin there.
            let end = record.as_ptr_range().end;
            (0..4).for_each(|line| arch::prefetch(end.wrapping_add(64 * line)));
            let Some(hit) = Hit::check(&record) else { continue };
            has_passed_horizon = hit.header.time_ns > horizon;
            let latest = if has_passed_horizon { fetch(&mut router) } else { horizon };
            router.hit(hit.header.time_ns.min(latest), &hit);
        }
        // A record that a preempted thread is still writing holds up the ones behind it.
        let is_empty = || {
            poll(&mut [PollFd::new(ring.as_fd(), PollFlags::POLLIN)], PollTimeout::ZERO) == Ok(0)
        };
        if router.has_scheduled(horizon) && !is_empty() {
            std::thread::sleep(Duration::from_micros(50));
            continue;
        }
        router.advance(horizon);
        // A hit that is still being written may precede their records.
        if has_passed_horizon || !router.has_rings() || is_empty() {
            events += router.read_rings(horizon);
        }
        // After a long batch, another is waiting.
        if started.elapsed() < Duration::from_millis(2) && !router.is_stopped {
            let wait_ms = if may_idle && events - events_before < FEW_EVENTS {
                IDLE_POLL_MS
            } else {
                POLL_MS
            };
            let _interrupted = epoll.wait(&mut [EpollEvent::empty(); 16], wait_ms);
        }
    }
    ReaderStats { events, cpu_time: os::thread_cpu_time() }
}
