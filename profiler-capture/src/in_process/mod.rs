//! Records processes through the shim and shared memory, without traps or privilege.
//!
//! The shim connects to a socket at each exec and fork, and gets a ring of its own. One thread for
//! each ring turns its records into the same events as the probes give.

mod follower;
mod images;
mod listener;

mod reach;

mod ticks;

use std::collections::{BTreeSet, VecDeque};
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, mpsc};
use std::thread::JoinHandle;
use std::time::Duration;

use anyhow::Result;
use profiler_profile::file::FileId;
use profiler_profile::os::thread_cpu_time;
use profiler_profile::symbolize::UnloadedQueue;

pub use crate::shared_ring::snapshot_of_ring;
pub use profiler_common::shim::ring::VARIABLE;
pub use reach::Obstacle;

use crate::event::CaptureConfig;
use crate::files::{FileCache, SearchedFile};
use crate::process;
use crate::session::{self, Ended, Options, ReaderStats};
use crate::shared_ring::clock::{self, Reading};
use crate::thread::{Pending, PendingPart};
use crate::wake::Waker;
use images::Images;
use listener::{Listener, Socket};
use ticks::TickSource;

/// Short-lived processes map the same files, which are then searched only once.
const MAX_KEPT_FILES: usize = 128;

/// A command may start any number of different programs.
const MAX_WARNINGS: usize = 16;

/// The process that is to be traced does not wait much longer.
const MAX_TRACE_WAIT: Duration = Duration::from_millis(800);

/// What the listener and all followers use.
struct Shared {
    config: CaptureConfig,
    ring_bytes: u32,
    /// Whether the caller can probe what the shim cannot reach.
    may_probe: bool,
    /// The threads that are to be traced for that, each with the channel for the answer.
    trace_requests: Mutex<Vec<(u32, mpsc::Sender<bool>)>>,
    uses_counter: bool,
    first_reading: Reading,
    ticks: Option<Arc<TickSource>>,
    files: Arc<FileCache>,
    kept_files: Mutex<VecDeque<Arc<SearchedFile>>>,
    unloaded_queue: Arc<UnloadedQueue>,
    save_events: Option<PathBuf>,
    images: Images,
    warnings: Mutex<BTreeSet<String>>,
    followers: Pending,
    waiting_profiles: Pending,
    results: Mutex<(Vec<(Ended, PendingPart)>, ReaderStats)>,
    is_stopping: AtomicBool,
    waker: Waker,
}

impl Shared {
    fn keep_searched(&self, file: Arc<SearchedFile>) {
        self.forget_searched(file.mapped.id);
        let mut kept = self.kept_files.lock().unwrap();
        kept.truncate(MAX_KEPT_FILES - 1);
        kept.push_front(file);
    }

    fn forget_searched(&self, file: FileId) {
        self.kept_files.lock().unwrap().retain(|it| it.mapped.id != file);
    }

    /// Tells whether the caller now traces the thread.
    fn have_traced(&self, thread: u32) -> bool {
        let (reply, answer) = mpsc::channel();
        self.trace_requests.lock().unwrap().push((thread, reply));
        self.waker.wake();
        answer.recv_timeout(MAX_TRACE_WAIT).unwrap_or(false)
    }

    fn warn_of(&self, program: &Path, obstacle: Obstacle) {
        let cure =
            if self.may_probe { "`record` without --in-process" } else { "`sudo memprofd record`" };
        self.warn_once(
            format!("{program:?} is not profiled: {obstacle}; {cure} probes it"),
            String::new(),
        );
    }

    /// `subject` comes before the first warning with this cause.
    fn warn_once(&self, cause: String, subject: String) {
        let mut given = self.warnings.lock().unwrap();
        if given.len() <= MAX_WARNINGS && given.insert(cause.clone()) {
            match (given.len() > MAX_WARNINGS, subject.is_empty()) {
                (true, _) => log::warn!("further processes are not profiled either"),
                (false, true) => log::warn!("{cause}"),
                (false, false) => log::warn!("{subject}, and others may not be: {cause}"),
            }
        }
    }

    /// Call this on the follower's thread.
    fn deliver(&self, ended: Option<Ended>, records: u64) {
        let (profiles, stats) = &mut *self.results.lock().unwrap();
        profiles.extend(ended.map(|it| (it, self.waiting_profiles.add(1))));
        stats.events += records;
        stats.cpu_time += thread_cpu_time();
        self.waker.wake();
    }
}

pub struct Recorder {
    shared: Arc<Shared>,
    socket: Arc<Socket>,
    library: PathBuf,
    stop: Waker,
    listener: JoinHandle<Result<()>>,
}

impl Recorder {
    /// `library` is the shim. `waker` is woken for each last profile.
    pub fn start(
        options: Options,
        config: CaptureConfig,
        library: PathBuf,
        may_probe: bool,
        waker: &Waker,
    ) -> Result<Self> {
        session::prepare(&options)?;
        let first_reading = Reading::now();
        let ticks = (may_probe && config.tick_hz > 0).then(|| TickSource::load(config.tick_hz));
        let ticks = ticks.and_then(|it| {
            it.inspect_err(|error| log::warn!("accesses are not sampled: {error:#}")).ok()
        });
        let sample_bytes =
            if config.sample_bytes == 0 { 0 } else { config.sample_bytes.next_power_of_two() };
        let shared = Arc::new(Shared {
            config: CaptureConfig { sample_bytes, ..config },
            ring_bytes: options.ring_bytes,
            may_probe,
            trace_requests: Mutex::default(),
            uses_counter: clock::trusts_counter(),
            first_reading,
            ticks,
            files: FileCache::new(options.registry).into(),
            kept_files: Mutex::default(),
            unloaded_queue: UnloadedQueue::start(options.debug_dirs)?.into(),
            save_events: options.save_events,
            images: Images::default(),
            warnings: Mutex::default(),
            followers: Pending::default(),
            waiting_profiles: Pending::default(),
            results: Mutex::default(),
            is_stopping: AtomicBool::new(false),
            waker: waker.clone(),
        });
        let (socket, stop) = (Arc::new(Socket::bind()?), Waker::new()?);
        let (listener, its_socket, its_stop) =
            (Listener::new(Arc::clone(&shared))?, Arc::clone(&socket), stop.clone());
        let listener =
            crate::thread::spawn("listener", move || listener.run(&its_socket, &its_stop))?;
        Ok(Self { shared, socket, library, stop, listener })
    }

    /// Has `trace` stop each of the waiting threads at its next exec, or at that of its next child.
    /// The caller then calls [`Self::note_exec`].
    pub fn serve_trace_requests(&self, mut trace: impl FnMut(u32) -> bool) {
        let requests = std::mem::take(&mut *self.shared.trace_requests.lock().unwrap());
        requests.into_iter().for_each(|(thread, reply)| _ = reply.send(trace(thread)));
    }

    /// The value of [`VARIABLE`] for the command.
    pub fn address(&self) -> OsString {
        let mut value =
            OsString::from(format!("{}:", process::seccomp_filters(std::process::id())));
        value.push(&self.socket.path);
        value
    }

    /// The program that would run for a command, if the shim cannot record it.
    pub fn obstacle(&self, command: &Path) -> Option<(PathBuf, Obstacle)> {
        reach::of_command(
            &self.shared,
            command,
            &std::env::var_os("PATH").unwrap_or_default(),
            std::process::id(),
        )
        .and_then(|(program, obstacle)| Some((program, obstacle?)))
    }

    /// Takes note of a process that is stopped at its exec. If the caller is to probe it, this gives
    /// the image's exec count.
    pub fn note_exec(&self, pid: u32, least_count: u32) -> Option<u32> {
        let exec_count = self.shared.images.replace(pid, least_count);
        let is_taken =
            self.reaches(pid) && reach::will_connect(pid, &self.library, &self.socket.path);
        (!is_taken).then(|| self.shared.images.begin(pid, None)).map(|()| exec_count)
    }

    /// Whether the process's executable is one that the shim records.
    fn reaches(&self, pid: u32) -> bool {
        let executable = process::ProcessImage::read(pid, 0).and_then(|it| {
            self.shared.files.get(&process::open_executable(pid)?, &it.root, &it.info.exe)
        });
        let executable = executable.inspect(|it| self.shared.keep_searched(Arc::clone(it)));
        executable.is_ok_and(|it| reach::of_executable(&it).is_none())
    }

    pub fn follows(&self, pid: u32) -> bool {
        self.shared.images.is_followed(pid)
    }

    /// The processes that have connected, and may still run.
    pub fn pids(&self) -> Vec<u32> {
        self.shared.images.pids()
    }

    /// The next last profile that is ready.
    pub fn take_ended(&self) -> Option<Ended> {
        let profiles = &mut self.shared.results.lock().unwrap().0;
        (profiles.len() > 1).then(|| self.shared.waker.wake());
        profiles.pop().map(|it| it.0)
    }

    /// Lets the processes that still run go on unrecorded, and gives the last profiles.
    pub fn finish(self) -> Result<(Vec<Ended>, ReaderStats)> {
        self.shared.is_stopping.store(true, Relaxed);
        self.stop.wake();
        self.listener.join().expect("a panic ends the process")?;
        drop(self.socket);
        self.shared.followers.wait_until_at_most(0);
        if let count @ 1.. = self.shared.images.missing_children() {
            log::warn!(
                "{count} of the forked processes got no profile: each was killed at once, came from a signal handler, or could not reach memprofd, as after chroot or without a free descriptor"
            );
        }
        self.shared.kept_files.lock().unwrap().clear();
        let (profiles, stats) = std::mem::take(&mut *self.shared.results.lock().unwrap());
        Ok((profiles.into_iter().map(|it| it.0).collect(), stats))
    }
}
