//! Runs the event path, and joins probes, unwinding and the heap model for each process.
//!
//! `record`, `attach` and `daemon` are front ends to this. They decide which processes to watch,
//! and when.

mod frames;
mod interval;
mod linking;
mod probing;
mod recording;
mod safety;
mod source;
mod stream;
mod target;
mod tick_count;
mod tracker;
mod unloading;
mod windows;

use std::os::fd::AsFd;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, mpsc};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use anyhow::Result;
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags};
use nix::sys::prctl;
use nix::sys::resource::{Resource, getrlimit, setrlimit};

pub use interval::DEFAULT_INTERVAL;
pub use probing::{Hold, ProbedFile};
pub use recording::Summary;
pub use safety::{START_TIME, Searched, safeguards_of, start_time_left};
pub use stream::Notice;
pub use target::{Origin, Switch, Target};

use crate::allocators::AllocatorRegistry;
use crate::probes::{Costs, Kernel, LinkKind};
use crate::process::{self, Files};
use linking::{Job, Linking};
use profiler_profile::os;
use profiler_profile::snapshot::ColdRule;
use profiler_profile::symbolize::UnloadedQueue;
use stream::Stream;

/// How long events may wait when too few of them come to wake the reader.
const POLL_MS: u8 = 40;

#[derive(Clone, Debug)]
pub struct Options {
    /// A power of two.
    pub ring_bytes: u32,
    /// `None` for the best that the kernel has.
    pub links: Option<LinkKind>,
    pub registry: AllocatorRegistry,
    /// For libraries that are unloaded, whose frames are symbolized at once.
    pub debug_dirs: Vec<PathBuf>,
}

/// How one process is profiled.
#[derive(Clone, Copy, Debug, Default, PartialEq, serde::Serialize, serde::Deserialize)]
pub struct Method {
    /// 0 for no ticks.
    pub tick_hz: u32,
    pub cold_rule: ColdRule,
    /// The mean bytes between samples. 0 takes every allocation, or leaves the shim its own.
    pub sample_bytes: u64,
    /// Whether the probes' cost is counted. Where it is not, calls wait rather than be lost.
    pub is_governed: bool,
    /// Whether the allocator is probed also where the process has markers.
    pub ignores_markers: bool,
    /// Whether `mmap` and its family go unprobed.
    pub skips_mappings: bool,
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
    files: Arc<Files>,
    linking: Arc<Linking>,
    jobs: mpsc::Sender<Job>,
    /// Wakes the thread that closes unmapped files.
    new_files: mpsc::SyncSender<()>,
    unloaded: UnloadedQueue,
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
        // Our memory will hold copies of other programs' stacks. A limit on the size of core dumps
        // does not hold where they are piped to a program.
        prctl::set_dumpable(false)?;
        // Each mapped file, link and watched thread takes a descriptor.
        let (_, most) = getrlimit(Resource::RLIMIT_NOFILE)?;
        setrlimit(Resource::RLIMIT_NOFILE, most, most)?;
        let (kernel, ring) = Kernel::load(options.ring_bytes)?;
        let linking = Arc::new(Linking::new(&kernel, options.links, options.registry)?);
        let files = Arc::default();
        let stream = Stream::new(ring, Arc::clone(&files), Box::new(notify))?;

        // Edge-triggered: the ring is readable whenever it holds anything, but it wakes its
        // reader only for a batch.
        let epoll = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?;
        for source in stream.sources() {
            epoll.add(
                source.as_fd(),
                EpollEvent::new(EpollFlags::EPOLLIN | EpollFlags::EPOLLET, 0),
            )?;
        }
        let (new_files, wakes) = mpsc::sync_channel(1);
        let shared = Arc::new(Shared {
            new_files,
            unloaded: UnloadedQueue::start(options.debug_dirs)?,
            stream: Mutex::new(stream),
            files,
            jobs: linking::start_worker(linking.registry.clone())?,
            linking,
            next_process: AtomicU32::new(1),
            stopping: AtomicBool::new(false),
        });
        let weak = Arc::downgrade(&shared);
        thread::Builder::new().name("unmap".into()).spawn(move || unloading::run(&weak, &wakes))?;
        let reader = thread::Builder::new().name("events".into()).spawn({
            let shared = Arc::clone(&shared);
            move || read_events(&shared, &epoll)
        })?;
        Ok(Self { shared, reader: Some(reader) })
    }

    pub fn is_alive(&self) -> bool {
        self.reader.as_ref().is_some_and(|reader| !reader.is_finished())
    }

    pub fn link_kind(&self) -> LinkKind {
        self.shared.linking.linker.kind()
    }

    /// Measured at the first call.
    pub fn costs(&self) -> Result<Costs> {
        let Linking { linker, slots, measured_costs, registry, .. } = &*self.shared.linking;
        if measured_costs.get().is_none() {
            let _ =
                measured_costs.set(Costs::measure(linker, slots, registry.hazards.return_probes)?);
        }
        Ok(self.shared.linking.costs())
    }

    /// The processor time that all changes of links have taken.
    pub fn linking_ns(&self) -> f64 {
        self.shared.linking.cpu_ns.load(Relaxed) as f64
    }

    /// How many processes' links are being closed.
    pub fn unlinking(&self) -> u32 {
        self.shared.linking.closing.load(Relaxed)
    }

    /// Reads a process's mappings. It is not probed until [`Target::resume`].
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
        // So that the probes are gone once memprofd has exited.
        while self.unlinking() > 0 {
            thread::sleep(Duration::from_micros(200));
        }
    }
}

/// The event thread. Returns the processor time that it used.
fn read_events(shared: &Shared, epoll: &Epoll) -> Duration {
    os::set_thread_niceness(os::URGENT);
    while !shared.stopping.load(Relaxed) {
        let started = Instant::now();
        shared.stream().read_batch();
        // After a long batch, another is waiting.
        if started.elapsed() < Duration::from_millis(2) {
            let _interrupted = epoll.wait(&mut [EpollEvent::empty(); 16], POLL_MS);
        }
    }
    os::thread_cpu_time()
}
