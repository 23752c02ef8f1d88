//! What the loop reads from `/proc` at its steps, because the kernel sends no record of it.

use std::sync::Once;
use std::time::{Duration, Instant};

use nix::sys::epoll::{EpollEvent, EpollTimeout};
use profiler_profile::snapshot::Ending;

use super::Session;
use crate::event::Event;
use crate::source::ImageId;

/// How often a process is looked at, and how often while it waits for the quota.
const REFRESH_EVERY: Duration = Duration::from_secs(1);
const REFRESH_WAITING_EVERY: Duration = Duration::from_secs(10);

const WATCH_CPUS_EVERY: Duration = Duration::from_millis(500);

/// One process at a time has its memory looked at this often, so that a short run's growth is seen.
const MEMORY_TURN: Duration = Duration::from_millis(50);

/// After reading mappings, the loop does other things for this many times as long.
const REST_FACTOR: u32 = 9;

impl Session {
    /// Releases the processes that have exited, other than those that a tracer reports.
    pub fn release_exited(&mut self) {
        let mut exits = [EpollEvent::empty(); 64];
        while let Ok(count @ 1..) = self.shared.exits.wait(&mut exits, EpollTimeout::ZERO) {
            for [pid, number] in
                exits[..count].iter().map(|it| bytemuck::cast::<_, [u32; 2]>(it.data()))
            {
                if self.target(pid).is_some_and(|it| it.tracker.id == ImageId { pid, number }) {
                    self.release(pid, Ending::Exited);
                }
            }
        }
    }

    /// Clears the breakpoints of children where that is due. Gives the time at which it is next.
    pub(super) fn clear_children(&mut self, now: Instant) -> Option<Instant> {
        let mut next = None;
        self.forked.retain(|pid| {
            let Some(target) = self.targets.get_mut(pid) else { return false };
            target.clear_children_if_due(now);
            next = next.into_iter().chain(target.next_clearing()).min();
            target.next_clearing().is_some()
        });
        next
    }

    pub(super) fn watch_new_cpus(&mut self) {
        static WARNING: Once = Once::new();
        match self.shared.sideband.add_new_cpus() {
            Ok(false) => {}
            Ok(true) => self.targets.values_mut().for_each(|it| it.subscribe_again()),
            Err(error) => WARNING
                .call_once(|| log::warn!("a CPU that has come online is not watched: {error:#}")),
        }
    }

    /// Has the process read that is longest overdue.
    pub(super) fn request_resident_pages(&mut self, now: Instant) {
        let has_credit = self.resident_reader.has_credit(now);
        let allowed = self.targets.values_mut().filter(|it| has_credit || it.is_interactive());
        let due = allowed.map(|it| (it.resident_lateness(now), it)).filter(|it| it.0 >= 1.0);
        if let Some((_, target)) = due.max_by(|a, b| a.0.total_cmp(&b.0)) {
            target.request_resident_pages(&self.resident_reader, now);
        }
    }

    pub(super) fn keep_up(&mut self, now: Instant) {
        if self.next_cpus_read <= now {
            self.next_cpus_read = now + WATCH_CPUS_EVERY;
            self.watch_new_cpus();
        }
        let (mut gone, mut reading_time) = (Vec::new(), Duration::ZERO);
        let may_read_mappings = self.next_mappings_read <= now;
        let memory_period = MEMORY_TURN * self.targets.len() as u32;
        for (&pid, target) in &mut self.targets {
            let is_governed = target.started.is_some();
            let is_waiting = is_governed && !self.governor.has_grant(pid);
            let period = match is_waiting {
                true => REFRESH_WAITING_EVERY,
                false => REFRESH_EVERY,
            };
            let has_execed = match now.saturating_duration_since(target.refreshed) >= period {
                true => !target.refresh(now),
                false => {
                    target.is_probed_without_records() && target.is_image_of(pid) == Some(false)
                }
            };
            if has_execed {
                gone.push((pid, Ending::Execed));
            }
            target.scan_pages_if_due(now);
            if !is_waiting {
                target.look_for_growth_every(memory_period, now);
                is_governed.then(|| target.read_cpu_use(now));
                target.check_ticks_if_due(now);
                target.clear_children_if_due(now);
            }
            if target.may_have_unmapped && may_read_mappings {
                let start = Instant::now();
                target.close_unmapped_files();
                reading_time += start.elapsed();
            }
            if target.is_changing() {
                target.reconcile();
            }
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
