//! What the loop reads from `/proc` at its steps, because the kernel sends no record of it.

use std::os::fd::AsFd;
use std::sync::Once;
use std::time::{Duration, Instant};

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use profiler_profile::snapshot::Ending;

use super::Session;
use crate::event::Event;
use crate::process;
use crate::source::Input;
use crate::target::Target;

/// How often a process is looked at, and how often while it waits for the quota.
const REFRESH_EVERY: Duration = Duration::from_secs(1);
const REFRESH_WAITING_EVERY: Duration = Duration::from_secs(10);

/// One process at a time has its memory looked at this often, so that a short run's growth is seen.
const MEMORY_TURN: Duration = Duration::from_millis(50);

/// After reading mappings, the loop does other things for this many times as long.
const REST_FACTOR: u32 = 9;

impl Session {
    /// Releases the processes that have exited, other than those that a tracer reports.
    pub fn release_exited(&mut self) {
        let watched = self.targets.iter().filter_map(|(&pid, it)| Some((pid, it.exit.as_ref()?)));
        let (pids, mut exits): (Vec<u32>, Vec<PollFd>) =
            watched.map(|(pid, exit)| (pid, PollFd::new(exit.as_fd(), PollFlags::POLLIN))).unzip();
        let _interrupted = poll(&mut exits, PollTimeout::ZERO);
        let exited = pids.into_iter().zip(exits).filter(|(_, exit)| exit.any() == Some(true));
        for pid in Vec::from_iter(exited.map(|(pid, _)| pid)) {
            self.release(pid, Ending::Exited);
        }
    }

    pub(super) fn watch_new_cpus(&mut self) {
        static WARNING: Once = Once::new();
        match self.shared.sideband.add_new_cpus() {
            Ok(false) => {}
            Ok(true) => self.targets.values_mut().for_each(Target::subscribe_again),
            Err(error) => WARNING
                .call_once(|| log::warn!("a CPU that has come online is not watched: {error:#}")),
        }
    }

    pub(super) fn keep_up(&mut self, now: Instant) {
        self.watch_new_cpus();
        let (mut gone, mut reading_time) = (Vec::new(), Duration::ZERO);
        let may_read_mappings = self.next_mappings_read <= now;
        let memory_period = MEMORY_TURN * self.targets.len() as u32;
        for (&pid, target) in &mut self.targets {
            target.look_for_growth_every(memory_period, now);
            let is_governed = target.started.is_some();
            let is_waiting = is_governed && !self.governor.has_grant(pid);
            let period = if is_waiting { REFRESH_WAITING_EVERY } else { REFRESH_EVERY };
            if now - target.refreshed >= period {
                target.refreshed = now;
                let before = std::mem::replace(&mut target.library_kib, process::library_kib(pid));
                target.may_have_unmapped |= before != target.library_kib;
                if target.is_probed() {
                    // The record of its exit may have been lost.
                    target.check_linked_thread();
                }
                if is_governed {
                    target.read_memory();
                    target.tracker.send(Input::Summarize);
                    // No record comes of an exec while it waits, or of one that raises its privilege.
                    if target.is_image_of(pid) == Some(false) {
                        gone.push((pid, Ending::Execed));
                    }
                }
            }
            if target.next_tick_check <= now {
                target.check_ticks();
            }
            if target.may_have_unmapped && may_read_mappings {
                let start = Instant::now();
                target.close_unmapped_files();
                reading_time += start.elapsed();
            }
            if target.is_changing() {
                target.reconcile();
            }
            target.clear_children_if_due(now);
            // A process that is going cannot be probed, and that is no failure.
            if let Some(error) = target.failure.take().filter(|_| target.is_image_of(pid).is_some())
            {
                log::warn!("process {pid} is no longer profiled: {error:#}");
                (!is_governed).then(|| target.tracker.event(Event::LateProbe));
                gone.push((pid, Ending::Detached));
            }
        }
        if may_read_mappings {
            self.next_mappings_read = now + (REST_FACTOR * reading_time).min(REFRESH_EVERY);
        }
        gone.into_iter().for_each(|(pid, ending)| self.release(pid, ending));
    }
}
