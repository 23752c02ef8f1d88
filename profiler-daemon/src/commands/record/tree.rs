//! Gives each process image under a command a target of its own, before it runs.

use anyhow::{Context, Result};
use profiler_common::slot::HOLD_SIGNAL;
use rustc_hash::{FxHashMap, FxHashSet};

use super::loader::{self, Progress};
use super::tracer::{self, Stop};
use crate::commands::writer::Writer;
use crate::engine::{Engine, Hold, Method, Origin, Target};
use crate::process;
use crate::snapshot::{Ending, Source};
use crate::symbolize::Profile;

pub struct Tree<'a> {
    engine: &'a Engine,
    writer: &'a Writer,
    method: Method,
    root: u32,
    threads: FxHashSet<u32>,
    targets: FxHashMap<u32, Target>,
    /// The threads in which the loader is at work, each with its process and the stops it has left.
    loading: FxHashMap<u32, (u32, u32)>,
    has_told_of_fallback: bool,
}

impl<'a> Tree<'a> {
    pub fn new(engine: &'a Engine, writer: &'a Writer, method: Method, root: u32) -> Self {
        let (targets, loading) = Default::default();
        Self {
            engine,
            writer,
            method,
            root,
            threads: FxHashSet::from_iter([root]),
            targets,
            loading,
            has_told_of_fallback: false,
        }
    }

    /// Runs until the command ends. Gives its status, and the profiles that are not yet written.
    pub fn follow(mut self) -> Result<(u8, Vec<Profile>)> {
        loop {
            let (thread, mut stop) = tracer::wait().context("cannot wait for the command")?;
            let is_new = self.threads.insert(thread);
            match stop {
                Stop::Ended(status) if thread == self.root => {
                    return Ok((status, self.finish_all()));
                }
                Stop::Ended(_) => {
                    self.threads.remove(&thread);
                    self.stop_loading(thread);
                    self.finish(thread, Ending::Exited);
                }
                Stop::Execed => {
                    let earlier = self.targets.get(&thread).map(|old| old.info.exec_count + 1);
                    self.finish(thread, Ending::Execed);
                    self.start(thread, earlier.unwrap_or(0), Hold::Starting);
                    self.loading.insert(thread, (thread, loader::MAX_STOPS));
                }
                Stop::Signal(signal)
                    if signal as u32 == HOLD_SIGNAL && self.hold_at_dlopen(thread) =>
                {
                    stop = Stop::Other
                }
                Stop::Exiting => _ = self.targets.get_mut(&thread).map(Target::read_memory),
                Stop::Syscall => self.step_loader(thread),
                _ if is_new && has_own_memory(thread) => self.start(thread, 0, Hold::None),
                _ => {}
            }
            tracer::proceed(thread, stop, self.loading.contains_key(&thread));
        }
    }

    /// A process that cannot be profiled still runs.
    fn start(&mut self, pid: u32, exec_count: u32, hold: Hold) {
        let target = self.engine.watch(pid, Origin { from_start: true, exec_count }, self.method);
        let target = target.inspect(|target| target.set_hold(hold));
        match target.and_then(|mut target| target.resume(&self.method).map(|()| target)) {
            Ok(target) => drop(self.targets.insert(pid, target)),
            Err(error) => log::warn!("process {pid} is not profiled: {error:#}"),
        }
    }

    /// Whether the signal is one of ours, which the thread must not get.
    fn hold_at_dlopen(&mut self, thread: u32) -> bool {
        let pid = process::leader_of(thread).filter(|_| tracer::is_kernels_signal(thread));
        let Some(target) = pid.and_then(|pid| self.targets.get(&pid)).filter(|it| it.take_hold())
        else {
            return false;
        };
        target.set_hold(Hold::InDlopen);
        self.loading.insert(thread, (target.info.pid, loader::FEW_STOPS));
        true
    }

    fn stop_loading(&mut self, thread: u32) {
        let Some((pid, _)) = self.loading.remove(&thread) else { return };
        if self.loading.values().all(|&(other, _)| other != pid) {
            self.targets.get(&pid).inspect(|target| target.set_hold(Hold::None));
        }
    }

    fn step_loader(&mut self, thread: u32) {
        let Some((pid, stops_left)) = self.loading.get_mut(&thread) else { return };
        *stops_left -= 1;
        let Some(target) = self.targets.get(pid).filter(|_| *stops_left > 0) else {
            return self.stop_loading(thread);
        };
        match loader::progress(thread) {
            Progress::Mapped => target.settle_mappings(),
            Progress::Protected => target.note_protection(),
            Progress::Loading => {}
            Progress::Done if target.awaits_protection() => {
                *stops_left = loader::FEW_STOPS.min(*stops_left)
            }
            Progress::Done => self.stop_loading(thread),
        }
    }

    fn finish(&mut self, pid: u32, ending: Ending) {
        if let Some(profile) = self.take_profile(pid, ending) {
            self.writer.write(profile);
        }
    }

    /// What the command leaves running is released when memprofd exits.
    fn finish_all(mut self) -> Vec<Profile> {
        let mut profiles = Vec::from_iter(self.take_profile(self.root, Ending::Exited));
        for pid in Vec::from_iter(self.targets.keys().copied()) {
            let has_exited = process::stat(pid).is_ok_and(|stat| stat.state == 'Z');
            let ending = if has_exited { Ending::Exited } else { Ending::Detached };
            profiles.extend(self.take_profile(pid, ending));
        }
        profiles
    }

    fn take_profile(&mut self, pid: u32, ending: Ending) -> Option<Profile> {
        self.loading.remove(&pid);
        let target = self.targets.remove(&pid)?;
        if let Err(error) = target.check_allocator() {
            log::warn!("{:?} has no profile: {error}", target.info.exe);
            return None;
        }
        if self.method.sample_bytes > 0
            && target.source() == Source::Allocator
            && !std::mem::replace(&mut self.has_told_of_fallback, true)
        {
            log::warn!(
                "{:?} was sampled in BPF, at a trap for every call: the shim cannot serve a static \
                 program, one with an allocator of its own, or one that loses LD_PRELOAD",
                target.info.exe
            );
        }
        let profile = target.finish(ending);
        // Most forks only call exec.
        let is_empty = profile.snapshot.is_empty() && profile.snapshot.losses.total() == 0;
        (!is_empty || (pid == self.root && ending == Ending::Exited)).then_some(profile)
    }
}

/// Whether a new tracee is a process with a heap of its own, not a thread or a `vfork` child.
fn has_own_memory(thread: u32) -> bool {
    process::leader_of(thread) == Some(thread)
        && process::stat(thread).is_ok_and(|stat| !tracer::shares_memory(stat.ppid as u32, thread))
}
