//! Takes processes into a session, and releases them.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use profiler_common::slot::MAX_PROCESSES;
use profiler_profile::os::{monotonic, thread_cpu_time};
use profiler_profile::snapshot::{Ending, ProcessInfo};

use super::{Options, Session};
use crate::event::{CaptureConfig, Role};
use crate::governor::{HostLimits, Plan, Policy};
use crate::process;
use crate::source::{ImageId, Input};
use crate::target::{PtraceStop, START_TIME, Target};
use crate::wake::Waker;

const MAX_FORMER: usize = 1024;

/// After an exec, the loader gets this long to map an allocator.
const LOADING_TIME: Duration = Duration::from_secs(1);

impl Session {
    /// For processes that a user has chosen. They are followed past exec, and probed by the time
    /// that this returns unless they are still starting.
    pub fn of_chosen(
        options: Options,
        pids: &[u32],
        policy: Policy,
        waker: &Waker,
    ) -> Result<Self> {
        let mut session = Self::start(options, Some(HostLimits::NONE), waker)?;
        session.chosen = Some(policy);
        for &pid in pids {
            session.admit(pid, 0, started(pid)?, policy)?;
        }
        session.step();
        pids.iter().for_each(|&pid| session.flush(pid));
        Ok(session)
    }

    fn add_target(
        &mut self,
        pid: u32,
        exec_count: u32,
        policy: Policy,
        is_traced: bool,
    ) -> Result<&mut Target> {
        let has_room = self.targets.len() < MAX_PROCESSES as usize;
        ensure!(has_room, "{MAX_PROCESSES} processes are probed already");
        // Two bits of the number in a record name its source.
        self.images = self.images % (u32::MAX >> 2) + 1;
        let (id, start) = (ImageId { pid, number: self.images }, thread_cpu_time());
        let mut target =
            Target::new(&self.shared, &self.reader, id, exec_count, policy, is_traced)?;
        target.is_chosen |= self.chosen.is_some();
        self.targets.insert(pid, target.into());
        self.admission_ns += (thread_cpu_time() - start).as_nanos() as f64;
        self.flush(pid);
        self.target(pid).with_context(|| format!("process {pid} has changed its program"))
    }

    /// Puts a process under the governor. It is probed from the next step on, as far as the quota
    /// allows. Its age counts from `found`.
    pub fn admit(
        &mut self,
        pid: u32,
        exec_count: u32,
        found: Instant,
        policy: Policy,
    ) -> Result<()> {
        let policy = self.governor.affordable(policy);
        let admitted = self.add_target(pid, exec_count, policy, false).and_then(|target| {
            target.check_safety()?;
            target.check_allocator()?;
            let is_forked = process::stat(pid).is_ok_and(|stat| process::is_forked_image(&stat));
            target.started = Some(if is_forked { started(pid)? } else { found });
            target.read_memory();
            target.read_cpu_use(Instant::now());
            Ok(())
        });
        admitted.inspect_err(|_| self.discard(pid))?;
        let now = monotonic();
        self.governor.add(pid, policy, now.saturating_sub(found.elapsed()), now);
        Ok(())
    }

    pub(super) fn admit_loading(&mut self) {
        let Some(policy) = self.chosen else { return };
        for loading @ (pid, exec_count, since) in std::mem::take(&mut self.loading) {
            match self.admit(pid, exec_count, Instant::now(), policy) {
                Ok(()) => {}
                Err(_) if since.elapsed() < LOADING_TIME => self.loading.push(loading),
                Err(error) => log::warn!("process {pid} is not followed past its exec: {error:#}"),
            }
        }
    }

    /// Probes a process that the caller has stopped with ptrace, without a budget. The caller
    /// releases it when it exits or calls exec.
    pub fn admit_traced(
        &mut self,
        pid: u32,
        exec_count: u32,
        config: CaptureConfig,
        stop: PtraceStop,
    ) -> Result<()> {
        let target = self.add_target(pid, exec_count, Policy { budget: None, config }, true)?;
        target.set_ptrace_stop(stop);
        match target.refusal() {
            // It stays a target, since it may have inherited a copy of breakpoints.
            Some(reason) => target.give_up(reason),
            None => target.attach(Plan::unlimited(config)),
        }
        target.failure.take().map_or(Ok(()), Err).inspect_err(|_| self.discard(pid))
    }

    /// Removes a process's probes. Its last profiles come to [`super::Frontend::ended`].
    pub fn release(&mut self, pid: u32, ending: Ending) {
        let Some(mut target) = self.targets.remove(&pid) else { return };
        self.governor.remove(pid, &target.usage());
        if ending != Ending::Exited {
            self.former.push_back((pid, target.info.start_ticks, target.info.exec_count));
            self.former.drain(..self.former.len().saturating_sub(MAX_FORMER));
        }
        // The recordings end before the probes go, so that what is live stays so.
        target.end_secondary(ending);
        target.end_recording(Role::Primary, ending);
        self.ending.push(target.tracker.id);
    }

    /// Removes a process's probes, and makes no profile of it.
    pub fn discard(&mut self, pid: u32) {
        let Some(target) = self.targets.remove(&pid) else { return };
        self.governor.remove(pid, &target.usage());
        target.tracker.send(Input::Discard);
    }

    /// The exec count that follows that of the process's last image in this session, whose
    /// profile may not be stored yet.
    pub fn next_exec_count(&self, process: &ProcessInfo) -> u32 {
        let last =
            self.former.iter().rfind(|it| (it.0, it.1) == (process.pid, process.start_ticks));
        last.map_or(0, |&(.., exec_count)| exec_count + 1)
    }

    pub fn reconfigure(&mut self, limits: HostLimits, policy: Policy) {
        self.governor.reconfigure(limits, policy);
        for target in self.targets.values_mut() {
            target.set_cold_rule(Role::Primary, policy.config.cold_rule);
        }
    }

    /// Starts a second recording of a process. It has begun when
    /// [`Target::awaits_secondary_window`] is false.
    pub fn start_secondary(&mut self, pid: u32, policy: Policy) -> Result<()> {
        let policy = self.governor.affordable(policy);
        // That `attach` may have just inserted a sampler.
        if let Some(target) = self.target(pid) {
            target.close_unmapped_files();
            target.check_sampler();
            self.flush(pid);
        }
        let target = self.target(pid).with_context(|| format!("process {pid} has gone"))?;
        if target.info.exec_count == 0 {
            // It may have run for long before it was found.
            target.started = target.started.min(Some(started(pid)?));
        }
        if target.start_secondary(policy.config)? {
            self.governor.set_secondary(pid, Some(policy));
        }
        Ok(())
    }

    /// While its `attach` is stopped, a process is probed only as the daemon would probe it.
    pub fn pause_secondary(&mut self, pid: u32) {
        if self.target(pid).is_some_and(|it| it.pause_secondary(true)) {
            self.leave_to_primary(pid);
        }
    }

    pub fn resume_secondary(&mut self, pid: u32, policy: Policy) {
        if self.target(pid).is_some_and(|it| it.pause_secondary(false)) {
            self.governor.set_secondary(pid, Some(self.governor.affordable(policy)));
        }
    }

    pub fn end_secondary(&mut self, pid: u32) {
        self.targets.entry(pid).and_modify(|target| target.end_secondary(Ending::Detached));
        self.leave_to_primary(pid);
    }

    fn leave_to_primary(&mut self, pid: u32) {
        self.governor.set_secondary(pid, None);
        if !self.governor.has_grant(pid) {
            self.targets.entry(pid).and_modify(|it| it.detach());
        }
    }
}

/// When the process's program started, as far as the kernel tells.
fn started(pid: u32) -> Result<Instant> {
    let (age, now) = (process::image_age(pid)?, Instant::now());
    Ok(now.checked_sub(age.min(START_TIME)).unwrap_or(now))
}
