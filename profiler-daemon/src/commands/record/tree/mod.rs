//! Gives each process image under a command a target of its own, before it runs.

mod release;

use std::os::fd::OwnedFd;

use anyhow::{Context, Result};
use profiler_common::slot::HOLD_SIGNAL;
use rustc_hash::{FxHashMap, FxHashSet};

use super::breakpoints;
use super::loader::{self, Progress};
use super::tracer::{self, Stop};
use crate::commands::writer::Writer;
use profiler_capture::engine::{Engine, Hold, Method, Origin, Target};
use profiler_capture::process;
use profiler_profile::snapshot::{Ending, Safeguard, Source};
use profiler_profile::symbolize::Profile;

pub struct Tree<'a> {
    engine: &'a Engine,
    writer: &'a Writer,
    method: Method,
    root: u32,
    /// Those that are traced.
    threads: FxHashSet<u32>,
    targets: FxHashMap<u32, Target>,
    /// The threads whose system calls are followed, each with its process and the stops it has left.
    loading: FxHashMap<u32, (u32, u32)>,
    /// The processes that are profiled but no longer traced, each with its pidfd.
    untraced: FxHashMap<u32, OwnedFd>,
    has_told_of_fallback: bool,
}

impl<'a> Tree<'a> {
    pub fn new(engine: &'a Engine, writer: &'a Writer, method: Method, root: u32) -> Self {
        let (targets, loading, untraced) = Default::default();
        Self {
            engine,
            writer,
            method,
            root,
            threads: FxHashSet::from_iter([root]),
            targets,
            loading,
            untraced,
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
                Stop::Ended(_) => self.forget(thread, Ending::Exited),
                Stop::Execed => self.restart(thread),
                Stop::Signal(signal) if self.takes_signal(thread, signal) => stop = Stop::Other,
                Stop::Exiting => _ = self.targets.get_mut(&thread).map(Target::read_memory),
                Stop::Syscall => self.step_loader(thread),
                _ if is_new && process::leader_of(thread) == Some(thread) => {
                    self.start_child(thread)
                }
                _ => {}
            }
            if self.threads.contains(&thread) {
                tracer::proceed(thread, stop, self.loading.contains_key(&thread));
            }
            self.finish_untraced();
        }
    }

    fn start_child(&mut self, pid: u32) {
        self.finish_untraced();
        if process::stat(pid).is_ok_and(|stat| !tracer::shares_memory(stat.ppid as u32, pid)) {
            self.start(pid, 0, Hold::None);
        } else {
            // After `vfork` it has no probes of its own, to tell if it asks for a debugger.
            self.loading.insert(pid, (pid, loader::FEW_STOPS));
        }
    }

    fn restart(&mut self, pid: u32) {
        let old = self.targets.get(&pid);
        let exec_count = old.map_or(0, |old| old.info.exec_count + 1);
        let wait = old.map(Target::wait_for_unlinking);
        self.finish(pid, Ending::Execed);
        self.start(pid, exec_count, Hold::Starting);
        // Links outlive an exec, and would probe a program that must be left alone.
        if self.targets.get(&pid).is_some_and(|new| new.check_safety().is_err()) {
            wait.into_iter().for_each(|wait| wait());
        }
        self.loading.insert(pid, (pid, loader::MAX_STOPS));
    }

    /// A process that cannot be profiled still runs.
    fn start(&mut self, pid: u32, exec_count: u32, hold: Hold) {
        let target = self.engine.watch(pid, Origin { from_start: true, exec_count }, self.method);
        let target = target.and_then(|mut target| {
            target.set_hold(hold);
            // One that is left alone may still have inherited a copy of breakpoints.
            match target.safeguards().into_iter().find(|it| it.forbids_probes()) {
                Some(reason) => target.give_up(reason),
                None => target.resume(&self.method)?,
            }
            Ok(target)
        });
        match target {
            Ok(target) => drop(self.targets.insert(pid, target)),
            Err(error) => log::warn!("process {pid} is not profiled: {error:#}"),
        }
    }

    /// Whether the signal is of our making, so that the thread must not get it.
    fn takes_signal(&mut self, thread: u32, signal: i32) -> bool {
        let is_hold = signal as u32 == HOLD_SIGNAL;
        if !(is_hold || signal == libc::SIGTRAP) || !tracer::is_kernels_signal(thread) {
            return false;
        }
        let Some(target) = self.owner_of_memory(thread) else { return false };
        let pid = target.info.pid;
        if !is_hold {
            let restore = |at| breakpoints::restore_at_trap(thread, &target.probed_files(), at);
            let was_ours = tracer::retry_breakpoint(thread, restore);
            was_ours.then(|| target.give_up(Safeguard::CodeMoved));
            return was_ours;
        }
        let is_ours = target.take_hold();
        if is_ours {
            target.set_hold(Hold::InDlopen);
            // A plugin's destructors may have ended the hold at its `dlclose` too soon.
            target.close_unmapped_plugins();
            self.loading.insert(thread, (pid, loader::FEW_STOPS));
        }
        is_ours
    }

    /// The thread's process or, after `vfork`, the parent.
    fn owner_of_memory(&self, thread: u32) -> Option<&Target> {
        self.targets.get(&process::leader_of(thread)?).or_else(|| {
            let parent = process::stat(thread).ok()?.ppid as u32;
            self.targets.get(&parent).filter(|_| tracer::shares_memory(parent, thread))
        })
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
        match (loader::progress(thread), self.targets.get(pid)) {
            (Progress::Tracing(tracee), _) => self.hand_over(thread, tracee),
            _ if *stops_left == 0 => self.stop_loading(thread),
            (_, None) | (Progress::Loading, _) => {}
            (Progress::Mapped, Some(target)) => target.settle_mappings(),
            (Progress::Protected, Some(target)) => target.note_protection(),
            (Progress::Unmapped, Some(target)) => target.close_unmapped_plugins(),
            (Progress::Remapped, Some(target)) => restore_moved_code(target),
            (Progress::Done, Some(target)) if target.awaits_protection() => {
                *stops_left = loader::FEW_STOPS.min(*stops_left)
            }
            (Progress::Done, Some(target)) if target.checks_leaks() && thread == *pid => {
                self.leave_to_leak_checker(thread);
            }
            (Progress::Done, Some(target)) if target.may_copy_probes() => {
                *stops_left = loader::FEW_STOPS.min(*stops_left)
            }
            (Progress::Done, _) => self.stop_loading(thread),
        }
    }

    fn forget(&mut self, thread: u32, ending: Ending) {
        self.threads.remove(&thread);
        self.stop_loading(thread);
        self.finish(thread, ending);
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
            let ending = if self.has_exited(pid) { Ending::Exited } else { Ending::Detached };
            // Nobody will be there for its first trap.
            self.targets.get(&pid).inspect(|target| restore_moved_code(target));
            profiles.extend(self.take_profile(pid, ending));
        }
        profiles
    }

    fn take_profile(&mut self, pid: u32, ending: Ending) -> Option<Profile> {
        self.loading.remove(&pid);
        self.untraced.remove(&pid);
        let target = self.targets.remove(&pid)?;
        if let Err(error) =
            target.check_allocator().or_else(|it| target.check_safety().and(Err(it)))
        {
            log::warn!("{:?} has no profile: {error}", target.info.exe);
            return None;
        }
        if self.method.sample_bytes > 0
            && target.source() == Source::Allocator
            && target.check_safety().is_ok()
            && !std::mem::replace(&mut self.has_told_of_fallback, true)
        {
            log::warn!(
                "{:?} was sampled in BPF, at a trap for every call: the shim cannot serve a static \
                 program, one with a sanitizer or an allocator of its own, or one that loses LD_PRELOAD",
                target.info.exe
            );
        }
        let profile = target.finish(ending);
        // Most forks only call exec.
        let is_empty = profile.snapshot.is_empty() && profile.snapshot.losses.total() == 0;
        (!is_empty || (pid == self.root && ending == Ending::Exited)).then_some(profile)
    }
}

fn restore_moved_code(target: &Target) {
    let Some(executable) = &target.executable else { return };
    if breakpoints::restore_in_place(target.info.pid, &target.probed_files(), executable) {
        target.give_up(Safeguard::CodeMoved);
    }
}
