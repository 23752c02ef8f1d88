//! Gives each process image under a command a target of its own, before it runs.

use anyhow::{Context, Result};
use rustc_hash::{FxHashMap, FxHashSet};

use super::loader::{self, Progress};
use super::tracer::{self, Stop};
use crate::commands::writer::Writer;
use crate::engine::{Engine, Method, Origin, Profile, Target};
use crate::process;
use crate::snapshot::Ending;

pub struct Tree<'a> {
    engine: &'a Engine,
    writer: &'a Writer,
    method: Method,
    root: u32,
    threads: FxHashSet<u32>,
    targets: FxHashMap<u32, Target>,
    /// The processes whose loader is at work, each with the stops that it has left.
    loading: FxHashMap<u32, u32>,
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
        }
    }

    /// Runs until the command ends. Gives its status, and the profiles that are not yet written.
    pub fn follow(mut self) -> Result<(u8, Vec<Profile>)> {
        loop {
            let (thread, stop) = tracer::wait().context("cannot wait for the command")?;
            let is_new = self.threads.insert(thread);
            match stop {
                Stop::Ended(status) if thread == self.root => {
                    return Ok((status, self.finish_all()));
                }
                Stop::Ended(_) => {
                    self.threads.remove(&thread);
                    self.finish(thread, Ending::Exited);
                }
                Stop::Execed => {
                    let earlier = self.targets.get(&thread).map(|old| old.info.exec_count + 1);
                    self.finish(thread, Ending::Execed);
                    self.start(thread, earlier.unwrap_or(0));
                    self.loading.insert(thread, loader::MAX_STOPS);
                }
                Stop::Syscall => self.step_loader(thread),
                _ if is_new && has_own_memory(thread) => self.start(thread, 0),
                _ => {}
            }
            tracer::proceed(thread, stop, self.loading.contains_key(&thread));
        }
    }

    /// A process that cannot be profiled still runs.
    fn start(&mut self, pid: u32, exec_count: u32) {
        let target = self.engine.watch(pid, Origin { from_start: true, exec_count }, self.method);
        match target.and_then(|mut target| target.resume(&self.method).map(|()| target)) {
            Ok(target) => drop(self.targets.insert(pid, target)),
            Err(error) => log::warn!("process {pid} is not profiled: {error:#}"),
        }
    }

    fn step_loader(&mut self, pid: u32) {
        let Some(stops_left) = self.loading.get_mut(&pid) else { return };
        *stops_left -= 1;
        match (loader::progress(pid), self.targets.get(&pid)) {
            (Progress::Mapped, Some(target)) if *stops_left > 0 => target.settle_mappings(),
            (Progress::Loading, Some(_)) if *stops_left > 0 => {}
            _ => drop(self.loading.remove(&pid)),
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
        let profile = target.finish(ending);
        // Most forks only call exec.
        let is_empty = profile.snapshot.contexts.is_empty() && profile.snapshot.is_exact();
        (!is_empty || (pid == self.root && ending == Ending::Exited)).then_some(profile)
    }
}

/// Whether a new tracee is a process with a heap of its own, not a thread or a `vfork` child.
fn has_own_memory(thread: u32) -> bool {
    process::leader_of(thread) == Some(thread)
        && process::stat(thread).is_ok_and(|stat| !tracer::shares_memory(stat.ppid as u32, thread))
}
