//! How much CPU time a process uses, and how much of its time it could use.

use std::time::{Duration, Instant};

use profiler_profile::os::thread_cpu_time;

use super::Target;
use crate::process::{self, SchedulingReader};

/// Older readings count for less, by a factor of e in this many seconds.
const MEMORY_SECONDS: f64 = 1.5;

/// The threads are read this often, or more rarely so that it takes no more than this part of the time.
const READ_EVERY: Duration = Duration::from_millis(250);
const REST_FACTOR: u32 = 2000;

/// With less CPU time than this, a process has made too few switches to be worth a reading.
const MIN_CPU_TIME: Duration = Duration::from_millis(5);

/// A process that has stopped running is read until its share of a processor has faded to this.
const IDLE_SHARE: f64 = 0.002;

/// The kernel adds a wait only when it is over, so a sum of long ones can be this much too low.
const WAIT_MARGIN: f64 = 1.25;

/// No thread lives for less CPU time than this.
const MIN_THREAD_SECONDS: f64 = 8e-6;

/// Threads that have used less than this share of a processor and exited are too few to matter.
const MIN_EXITED_SHARE: f64 = 0.03;

/// Sums in seconds, in which the past fades.
#[derive(Clone, Copy, Default)]
struct Times {
    wall: f64,
    ran: f64,
    waited: f64,
}

impl Times {
    fn add(&mut self, wall: Duration, ran: Duration, waited: Duration) {
        let kept = (-wall.as_secs_f64() / MEMORY_SECONDS).exp();
        let weight = (1.0 - kept) / wall.as_secs_f64().max(1e-9);
        let sums = [&mut self.wall, &mut self.ran, &mut self.waited];
        for (sum, new) in sums.into_iter().zip([wall, ran, waited]) {
            *sum = kept * *sum + weight * new.as_secs_f64();
        }
    }

    /// While one thread runs, the process has the use of its time, however many others wait.
    fn usable_share(&self) -> f64 {
        (self.ran.max(self.wall - WAIT_MARGIN * self.waited) / self.wall).min(1.0)
    }
}

#[derive(Default)]
pub(super) struct CpuUse {
    reader: SchedulingReader,
    times: Times,
    /// The time of the latest reading, with the CPU time until then.
    read: Option<(Instant, Duration)>,
    next_look: Option<Instant>,
    /// Whether the latest reading found that it had run.
    was_active: bool,
    /// How many context switches that reading found, and in how long.
    pub switches: (u64, Duration),
    /// At most this many threads start in a second.
    pub thread_rate: f64,
    last_id: Option<u32>,
}

impl CpuUse {
    /// The share of its time in which it neither waits for a CPU nor is throttled.
    pub fn usable_share(&self) -> f64 {
        if self.read.is_some() { self.times.usable_share() } else { 1.0 }
    }

    /// It needs no perf event. Each thread takes an id of the PID namespace, and some CPU time.
    fn bound_thread_rate(&mut self, exited: Duration, wall: Duration) {
        let exited_share = exited.div_duration_f64(wall);
        if exited_share < MIN_EXITED_SHARE {
            return (self.thread_rate, self.last_id) = (0.0, None);
        }
        let by_time = exited_share / MIN_THREAD_SECONDS;
        self.thread_rate =
            match (std::mem::replace(&mut self.last_id, process::last_id()), self.last_id) {
                (None, Some(_)) if self.read.is_none() => by_time,
                (Some(from), Some(to)) if from <= to => {
                    by_time.min(f64::from(to - from) / wall.as_secs_f64())
                }
                // The ids have wrapped around, or are not known.
                _ => self.thread_rate,
            };
    }

    /// In a second.
    pub fn switch_rate(&self) -> f64 {
        let (switches, span) = self.switches;
        switches as f64 / span.max(MIN_CPU_TIME).as_secs_f64()
    }

    /// In processors.
    pub fn cpu_share(&self) -> f64 {
        if self.read.is_some() { self.times.ran / self.times.wall } else { 0.0 }
    }
}

impl Target {
    /// Does nothing if the latest reading will do.
    pub(crate) fn read_cpu_use(&mut self, now: Instant) {
        let (pid, state) = (self.info.pid, &mut self.cpu_use);
        if state.next_look.is_some_and(|it| now < it) {
            return;
        }
        state.next_look = Some(now + READ_EVERY);
        let Some(cpu) = process::cpu_time(pid) else { return };
        let (wall, ran) = match state.read {
            Some((read, before)) => {
                (now.saturating_duration_since(read), cpu.saturating_sub(before))
            }
            None => (process::age(self.info.start_ticks).max(MIN_CPU_TIME), cpu),
        };
        let is_active = ran >= MIN_CPU_TIME;
        // A process that has stopped running may have gone quiet, or may be kept waiting.
        let has_stopped = state.was_active
            || state.cpu_share() > IDLE_SHARE
            || state.thread_rate > 0.0
            || state.usable_share() < 0.9;
        if !(is_active || state.read.is_none() || (has_stopped && wall.as_secs() >= 1)) {
            return;
        }
        let start = thread_cpu_time();
        let scheduling = state.reader.read(pid);
        state.times.add(wall, ran, scheduling.waited);
        state.bound_thread_rate(ran.saturating_sub(scheduling.ran), wall);
        (state.read, state.was_active) = (Some((now, cpu)), is_active);
        state.next_look = Some(now + READ_EVERY.max(REST_FACTOR * (thread_cpu_time() - start)));
        state.switches = (scheduling.switches, wall);
        self.attachments().for_each(|it| it.handle.note_switches(scheduling.switches, wall));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn usable_share(ran_ms: u64, waited_ms: u64) -> f64 {
        let mut times = Times::default();
        let [wall, ran, waited] = [1000, ran_ms, waited_ms].map(Duration::from_millis);
        (0..5).for_each(|_| times.add(wall, ran, waited));
        (times.usable_share() * 1000.0).round() / 1000.0
    }

    #[test]
    fn time_asleep_can_be_used_and_time_waiting_for_a_cpu_cannot() {
        assert_eq!([usable_share(1, 0), usable_share(1000, 0)], [1.0, 1.0]);
        assert_eq!([usable_share(500, 500), usable_share(15, 900)], [0.5, 0.015]);
        // Eight threads on two CPUs, and then in a cgroup with a tenth of one.
        assert_eq!([usable_share(2000, 6000), usable_share(100, 7900)], [1.0, 0.1]);
    }
}
