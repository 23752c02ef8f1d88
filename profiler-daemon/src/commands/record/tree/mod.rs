//! The front end of `record`. It makes each process image under the command a target, before that
//! image runs.

mod ending;
mod recorded;
mod release;

use std::ops::ControlFlow;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use profiler_capture::in_process::Recorder;
use profiler_capture::session::{Ended, Frontend, Session};
use profiler_capture::{CaptureConfig, PtraceStop, Target, process};
use profiler_common::slot::STOP_SIGNAL;
use profiler_profile::snapshot::{Ending, Safeguard, Source};
use rustc_hash::{FxHashMap, FxHashSet};

pub use ending::warn_of_outliving;

use super::loader::{self, Progress};
use super::tracer::{self, Stop};
use super::{breakpoints, signals};
use crate::commands::writer::{Finished, Writer};

/// After this many stops, the session gets to do its own work.
const STOPS_IN_A_POLL: usize = 32;

pub struct Tree<'a> {
    writer: &'a Writer,
    config: CaptureConfig,
    /// Where there is one, only the programs that it cannot reach get probes.
    recorder: Option<&'a Recorder>,
    pub root: u32,
    started_ticks: u64,
    /// The command's, once it has ended.
    pub status: u8,
    /// When the command ended, and for how long its children are followed from then on.
    root_ended: Option<Instant>,
    linger: Duration,
    /// Those that are traced.
    threads: FxHashSet<u32>,
    /// Those that are traced, and have yet to reach their first stop.
    expected: FxHashSet<u32>,
    /// The threads whose system calls are followed, each with its process and the stops it has left.
    loading: FxHashMap<u32, (u32, u32)>,
    has_told_of_fallback: bool,
}

impl Frontend for Tree<'_> {
    fn poll(&mut self, session: &mut Session) -> Result<ControlFlow<()>> {
        self.serve_recorder();
        for _ in 0..STOPS_IN_A_POLL {
            match tracer::try_wait().context("cannot wait for the command")? {
                None => return Ok(self.end_if_due(session)),
                Some((thread, Stop::Ended(status)))
                    if thread == self.root && self.root_ended.is_none() =>
                {
                    self.note_root_end(status);
                    self.forget(session, thread, Ending::Exited);
                }
                Some((thread, stop)) => self.take_stop(session, thread, stop),
            }
        }
        session.waker.wake();
        Ok(self.end_if_due(session))
    }

    fn ended(&mut self, ended: Ended) {
        worth_writing(self.root, ended).into_iter().for_each(|it| self.writer.write(it));
    }
}

impl<'a> Tree<'a> {
    pub fn new(
        writer: &'a Writer,
        config: CaptureConfig,
        recorder: Option<&'a Recorder>,
        root: u32,
        is_root_traced: bool,
        linger: Duration,
    ) -> Self {
        let (threads, loading) =
            (FxHashSet::from_iter(is_root_traced.then_some(root)), FxHashMap::default());
        Self {
            writer,
            config,
            recorder,
            root,
            started_ticks: process::stat(root).map_or(0, |it| it.starttime),
            status: 0,
            root_ended: None,
            linger,
            threads,
            expected: FxHashSet::default(),
            loading,
            has_told_of_fallback: false,
        }
    }

    pub fn is_root_running(&self) -> bool {
        self.root_ended.is_none()
    }

    pub fn note_root_end(&mut self, status: u8) {
        signals::stop_forwarding();
        (self.status, self.root_ended) = (status, Some(Instant::now()));
    }

    pub fn may_linger(&self) -> bool {
        self.root_ended.is_some_and(|it| it.elapsed() < self.linger) && !signals::has_come()
    }

    fn take_stop(&mut self, session: &mut Session, thread: u32, mut stop: Stop) {
        let is_new = self.threads.insert(thread);
        self.expected.remove(&thread);
        match stop {
            Stop::Ended(_) => self.forget(session, thread, Ending::Exited),
            Stop::Execed => self.restart(session, thread),
            Stop::Signal(signal) if self.takes_signal(session, thread, signal) => {
                stop = Stop::Other
            }
            Stop::Started(child) if !self.threads.contains(&child) && tracer::is_traced(child) => {
                self.expected.insert(child);
                self.records_itself(thread).then(|| self.leave_to_shim(thread));
            }
            Stop::Started(_) if self.records_itself(thread) => self.leave_to_shim(thread),
            Stop::Exiting => note_exit(session, thread),
            Stop::Syscall => self.step_loader(session, thread),
            _ if is_new && process::leader_of(thread) == Some(thread) => {
                self.start_child(session, thread)
            }
            _ => {}
        }
        if self.threads.contains(&thread) {
            tracer::proceed(thread, stop, self.loading.contains_key(&thread));
        }
    }

    fn start_child(&mut self, session: &mut Session, pid: u32) {
        // An untraced process may have had this pid until just now.
        self.finish(session, pid, Ending::Exited);
        let parent = process::stat(pid).map_or(0, |stat| stat.ppid as u32);
        let is_fork = parent != 0 && !tracer::shares_memory(parent, pid);
        if is_fork && self.records_itself(parent) {
            self.leave_to_shim(pid);
        } else if is_fork {
            self.start(session, pid, 0, PtraceStop::None);
        } else {
            // After `vfork` it has no probes of its own, to tell if it asks for a debugger.
            self.loading.insert(pid, (pid, loader::FEW_STOPS));
        }
    }

    fn restart(&mut self, session: &mut Session, pid: u32) {
        let old = session.target(pid).map(|old| (old.info.exec_count + 1, old.wait_for_links()));
        let (exec_count, wait) = old.unzip();
        self.finish(session, pid, Ending::Execed);
        let least_count = exec_count.unwrap_or(0);
        let exec_count =
            self.recorder.map_or(Some(least_count), |it| it.note_exec(pid, least_count));
        if let Some(exec_count) = exec_count {
            self.start(session, pid, exec_count, PtraceStop::SinceExec);
            self.loading.insert(pid, (pid, loader::MAX_STOPS));
        }
        // Links outlive an exec, and would probe a program that must be left alone.
        if exec_count.is_none() || session.target(pid).is_some_and(|new| new.refusal().is_some()) {
            wait.into_iter().for_each(|wait| wait());
        }
        if exec_count.is_none() {
            self.leave_to_shim(pid);
        }
    }

    /// A process that cannot be profiled still runs.
    fn start(&mut self, session: &mut Session, pid: u32, exec_count: u32, stop: PtraceStop) {
        if let Err(error) = session.admit_traced(pid, exec_count, self.config, stop) {
            log::warn!("process {pid} is not profiled: {error:#}");
        }
    }

    /// Whether the signal is of our making, so that the thread must not get it.
    fn takes_signal(&mut self, session: &mut Session, thread: u32, signal: i32) -> bool {
        let is_trap = signal == libc::SIGTRAP;
        if !(is_trap || signal as u32 == STOP_SIGNAL) || !tracer::is_kernels_signal(thread) {
            return false;
        }
        let Some(target) = owner_of_memory(session, thread) else { return false };
        if is_trap {
            let restore = |at| breakpoints::restore_at_trap(thread, &target.breakpoints(), at);
            let was_ours = tracer::retry_breakpoint(thread, restore);
            was_ours.then(|| target.give_up(Safeguard::CodeMoved));
            return was_ours;
        }
        let (is_ours, pid) = (target.take_stop_signal(), target.info.pid);
        if is_ours {
            target.set_ptrace_stop(PtraceStop::InCall);
            // A plugin's destructors may have ended the stop at its `dlclose` too soon.
            session.close_unmapped_plugins(pid);
            self.loading.insert(thread, (pid, loader::FEW_STOPS));
        }
        is_ours
    }

    fn stop_loading(&mut self, session: &mut Session, thread: u32) {
        let Some((pid, _)) = self.loading.remove(&thread) else { return };
        if self.loading.values().all(|&(other, _)| other != pid) {
            session.target(pid).into_iter().for_each(|it| it.set_ptrace_stop(PtraceStop::None));
        }
    }

    fn step_loader(&mut self, session: &mut Session, thread: u32) {
        let Some(&mut (pid, ref mut stops_left)) = self.loading.get_mut(&thread) else { return };
        *stops_left -= 1;
        match (loader::progress(thread), session.target(pid)) {
            (Progress::Tracing(tracee), _) => self.hand_over(session, thread, tracee),
            _ if *stops_left == 0 => self.stop_loading(session, thread),
            (_, None) | (Progress::Loading, _) => {}
            (Progress::Mapped, _) => session.flush(pid),
            (Progress::Protected, Some(target)) => target.note_protection(),
            (Progress::Unmapped, Some(target)) if target.ptrace_stop() != PtraceStop::InCall => {}
            (Progress::Unmapped, _) => session.close_unmapped_plugins(pid),
            (Progress::Remapped, Some(target)) => restore_moved_code(target),
            (Progress::Done, Some(target)) => {
                let must_wait = target.is_waiting_for_loader();
                if !must_wait && target.checks_leaks() && thread == pid {
                    self.leave_to_leak_checker(session, pid);
                } else if must_wait || target.may_copy_probes() {
                    *stops_left = loader::FEW_STOPS.min(*stops_left);
                } else {
                    self.stop_loading(session, thread);
                }
            }
        }
    }

    fn forget(&mut self, session: &mut Session, thread: u32, ending: Ending) {
        self.threads.remove(&thread);
        self.stop_loading(session, thread);
        self.finish(session, thread, ending);
    }

    fn finish(&mut self, session: &mut Session, pid: u32, ending: Ending) {
        self.loading.remove(&pid);
        let Some(target) = session.target(pid) else { return };
        if let Err(error) =
            target.check_allocator().or_else(|it| target.check_safety().and(Err(it)))
        {
            log::warn!("{:?} has no profile: {error}", target.info.exe);
            return session.discard(pid);
        }
        if self.config.sample_bytes > 0
            && target.source() == Source::Allocator
            && target.refusal().is_none()
            && !std::mem::replace(&mut self.has_told_of_fallback, true)
        {
            log::warn!(
                "{:?} was sampled in BPF, at a trap for every call: the shim cannot serve a static \
                 program, one with a sanitizer, an allocator of its own or a second C library, or one that \
                 loses LD_PRELOAD",
                target.info.exe
            );
        }
        session.release(pid, ending);
    }
}

/// Most forks only call exec, and leave an empty profile.
pub fn worth_writing(root: u32, Ended { profile, .. }: Ended) -> Option<Finished> {
    let snapshot = &profile.snapshot;
    let is_last = snapshot.process.pid == root && snapshot.capture.ending == Ending::Exited;
    (is_last || !snapshot.is_empty() || snapshot.losses.total() > 0)
        .then_some(Finished::Raw(profile))
}

/// The thread is about to exit, and its process can still be read.
fn note_exit(session: &mut Session, thread: u32) {
    if let Some(target) = session.target(thread) {
        target.read_memory();
        target.check_ticks();
    }
    if let Some(target) = process::leader_of(thread).and_then(|pid| session.target(pid)) {
        // That is the main thread, unless the process has outlived it.
        if thread == target.linked_thread() {
            target.read_resident_pages();
        }
        target.note_thread_exit(thread);
    }
}

/// The thread's process or, after `vfork`, the parent.
fn owner_of_memory(session: &mut Session, thread: u32) -> Option<&mut Target> {
    let pid = process::leader_of(thread)?;
    if session.target(pid).is_some() {
        return session.target(pid);
    }
    let parent = process::stat(thread).ok()?.ppid as u32;
    session.target(parent).filter(|_| tracer::shares_memory(parent, thread))
}

fn restore_moved_code(target: &mut Target) {
    let Some(executable) = &target.executable else { return };
    if breakpoints::restore_in_place(target.info.pid, &target.breakpoints(), executable) {
        target.give_up(Safeguard::CodeMoved);
    }
}
