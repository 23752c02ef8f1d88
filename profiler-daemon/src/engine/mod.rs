//! Runs the event path, and joins probes, unwinding and the heap model for each process.
//!
//! `record`, `attach` and `daemon` are front ends to this. They decide which processes to watch,
//! and when.

mod probing;
mod sideband;
mod stream;
mod target;
mod tick_count;
mod tracker;

use std::os::fd::AsFd;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, mpsc};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use anyhow::Result;
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags};
use nix::time::{ClockId, clock_gettime};

pub use stream::Notice;
pub use target::{Origin, Target};
pub use tracker::Profile;

use crate::probes::{Kernel, LinkKind, Linker, Slots, Ticker};
use crate::process;
use crate::snapshot::ColdRule;
use probing::Job;
use stream::Stream;

/// How long events may wait when too few of them come to wake the reader.
const POLL_MS: u8 = 20;

/// The reader must keep up with many busy threads, and uses less time than they do.
const READER_NICENESS: i32 = -15;

#[derive(Clone, Copy, Debug)]
pub struct Options {
    /// A power of two.
    pub ring_bytes: u32,
    /// `None` for the best that the kernel has.
    pub links: Option<LinkKind>,
}

/// How one process is profiled.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Method {
    /// 0 for no ticks.
    pub tick_hz: u32,
    pub cold_rule: ColdRule,
}

/// What the event thread has done.
#[derive(Clone, Copy, Debug, Default)]
pub struct Stats {
    pub events: u64,
    pub event_thread_cpu_ns: u64,
}

pub struct Engine {
    shared: Arc<Shared>,
    reader: Option<JoinHandle<Duration>>,
}

struct Shared {
    stream: Mutex<Stream>,
    linker: Arc<Linker>,
    ticker: Arc<Ticker>,
    slots: Arc<Slots>,
    jobs: mpsc::Sender<Job>,
    next_process: AtomicU32,
    stopping: AtomicBool,
}

impl Shared {
    fn stream(&self) -> MutexGuard<'_, Stream> {
        self.stream.lock().unwrap()
    }
}

impl Engine {
    /// `notify` is called on the event thread, and must not block.
    pub fn start(options: Options, notify: impl FnMut(Notice) + Send + 'static) -> Result<Self> {
        process::check_proc_mount()?;
        let (kernel, output) = Kernel::load(options.ring_bytes)?;
        let slots = Arc::clone(&kernel.slots);
        let linker = Arc::new(Linker::new(&kernel, options.links)?);
        let stream = Stream::new(output, Box::new(notify))?;

        // Edge-triggered: the ring is readable whenever it holds anything, but it wakes its
        // reader only for a batch.
        let epoll = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?;
        for source in stream.sources() {
            epoll.add(
                source.as_fd(),
                EpollEvent::new(EpollFlags::EPOLLIN | EpollFlags::EPOLLET, 0),
            )?;
        }
        let shared = Arc::new(Shared {
            stream: Mutex::new(stream),
            linker,
            ticker: Arc::new(Ticker::new(&kernel)?),
            slots,
            jobs: probing::start_worker()?,
            next_process: AtomicU32::new(1),
            stopping: AtomicBool::new(false),
        });
        let reader = thread::Builder::new().name("events".into()).spawn({
            let shared = Arc::clone(&shared);
            move || read_events(&shared, &epoll)
        })?;
        Ok(Self { shared, reader: Some(reader) })
    }

    pub fn link_kind(&self) -> LinkKind {
        self.shared.linker.kind()
    }

    /// Starts to follow a process's mappings. It is not probed until [`Target::resume`].
    pub fn watch(&self, pid: u32, origin: Origin, method: Method) -> Result<Target> {
        Target::new(Arc::clone(&self.shared), pid, origin, method)
    }

    pub fn stop(mut self) -> Stats {
        let cpu = self.join_reader();
        Stats { events: self.shared.stream().events, event_thread_cpu_ns: cpu.as_nanos() as u64 }
    }

    fn join_reader(&mut self) -> Duration {
        self.shared.stopping.store(true, Relaxed);
        self.reader.take().and_then(|reader| reader.join().ok()).unwrap_or_default()
    }
}

impl Drop for Engine {
    fn drop(&mut self) {
        self.join_reader();
    }
}

/// The event thread. Returns the processor time that it used.
fn read_events(shared: &Shared, epoll: &Epoll) -> Duration {
    // SAFETY: the call takes no pointers. On Linux it affects this thread alone.
    if unsafe { libc::setpriority(libc::PRIO_PROCESS, 0, READER_NICENESS) } != 0 {
        log::debug!("the event thread keeps its priority, without CAP_SYS_NICE");
    }
    while !shared.stopping.load(Relaxed) {
        let started = Instant::now();
        shared.stream().read_batch();
        // After a long batch, another is waiting.
        if started.elapsed() < Duration::from_millis(2) {
            let _interrupted = epoll.wait(&mut [EpollEvent::empty(); 16], POLL_MS);
        }
    }
    clock_gettime(ClockId::CLOCK_THREAD_CPUTIME_ID).map(Duration::from).unwrap_or_default()
}

/// The clock of every event.
fn monotonic_ns() -> u64 {
    let now = clock_gettime(ClockId::CLOCK_MONOTONIC).expect("Linux has a monotonic clock");
    Duration::from(now).as_nanos() as u64
}
