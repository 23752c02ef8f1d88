//! What a target does about its threads: the one that its links name, and their ticks.
//!
//! The kernel keeps a link's probes in the memory of one thread, which is the main thread unless that
//! has exited. Without that thread, the probes go sooner or later, and nothing tells when.

use std::time::{Duration, Instant};

use profiler_profile::snapshot::Safeguard;

use super::Target;
use crate::attachment::{State, Trigger};
use crate::event::{Event, SOURCES};
use crate::process;

/// Ticks are checked this often, or more rarely so that it takes no more than this part of the time.
const CHECK_TICKS_EVERY: Duration = Duration::from_secs(1);
const REST_FACTOR: u32 = 1000;

const IDLE_CPU_SHARE: f64 = 0.005;

impl Target {
    pub fn linked_thread(&self) -> u32 {
        self.tracker.linked_thread()
    }

    /// Tells whether the linked thread has exited before its process, and was replaced.
    pub(crate) fn check_linked_thread(&mut self) -> bool {
        let (pid, thread) = (self.info.pid, self.tracker.linked_thread());
        !process::is_live(pid, thread) && self.note_thread_exit(thread)
    }

    /// `thread` has exited, or a tracer holds it just before that. Tells whether the links must now
    /// name another.
    pub fn note_thread_exit(&mut self, thread: u32) -> bool {
        let pid = self.info.pid;
        if thread != self.tracker.linked_thread() || !process::outlives(pid, thread) {
            return false;
        }
        let mut others = process::threads(pid).into_iter().filter(|&it| it != thread);
        let next = others.clone().find(|&it| process::is_live(pid, it)).or(others.next_back());
        self.tracker.set_linked_thread(next.unwrap_or(pid));
        for source in SOURCES {
            let State::Active(plan) = self.state(source) else { continue };
            self.note_safeguard(Safeguard::MainThreadExited);
            self.tracker.event(Event::LateProbe);
            self.trigger(source, Trigger::Stop);
            // The governor decides when a process with a budget gets new links.
            if plan.budget.is_none() {
                self.trigger(source, Trigger::Plan(plan));
            }
        }
        true
    }

    pub(super) fn sees_every_thread(&self) -> bool {
        self.subscription.as_ref().is_some_and(|it| self.shared.sideband.has_delivered_all(it))
    }

    pub(crate) fn check_ticks_if_due(&mut self, now: Instant) {
        // It cannot have missed many if it has hardly run.
        let is_idle = self.started.is_some() && self.cpu_use.cpu_share() < IDLE_CPU_SHARE;
        if self.next_tick_check <= now && !is_idle {
            self.check_ticks();
        }
    }

    pub fn check_ticks(&mut self) {
        let (start, sees_every_thread) = (Instant::now(), self.sees_every_thread());
        self.attachments.iter_mut().flatten().for_each(|it| it.check_ticks(sees_every_thread));
        self.next_tick_check = start + CHECK_TICKS_EVERY.max(REST_FACTOR * start.elapsed());
    }
}
