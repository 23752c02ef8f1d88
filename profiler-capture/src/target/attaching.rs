//! Drives a target's attachments from its plans and from the files that it maps.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use anyhow::{Result, bail};
use profiler_profile::snapshot::{Ending, Safeguard, Source};

use super::{PtraceStop, Secondary, Target};
use crate::attachment::{Attachment, State, Trigger};
use crate::event::{CaptureConfig, Event, Role, SOURCES};
use crate::files::SearchedFile;
use crate::governor::{Overhead, Phase, Plan, Usage};
use crate::process::{self, Mapping};
use crate::source::{Input, Report, SampleTable};

const MAX_MOVED_EXECUTABLES: usize = 256;

impl Target {
    pub(super) fn attachments(&self) -> impl Iterator<Item = &Attachment> {
        self.attachments.iter().flatten()
    }

    pub(super) fn state(&self, source: Source) -> State<Plan> {
        self.attachments[source as usize].as_ref().map_or(State::Detached, Attachment::state)
    }

    pub(super) fn trigger(&mut self, source: Source, trigger: Trigger<Plan>) {
        self.attachments[source as usize].iter_mut().for_each(|it| it.trigger(trigger));
    }

    /// The recordings that take a source's events.
    pub(super) fn roles_of(&self, source: Source) -> Vec<Role> {
        let of_secondary =
            |it: Secondary| if it.is_separate { Source::Allocator } else { self.source };
        let is_secondary = self.secondary.map(of_secondary) == Some(source);
        let roles = [(source == self.source, Role::Primary), (is_secondary, Role::Secondary)];
        roles.into_iter().filter_map(|(takes_it, role)| takes_it.then_some(role)).collect()
    }

    pub fn is_probed(&self) -> bool {
        matches!(self.state(self.source), State::Active(_))
    }

    /// Whether an attachment is between two states in which it can stay.
    pub(crate) fn is_changing(&self) -> bool {
        self.attachments()
            .any(|it| matches!(it.state(), State::Attaching(_) | State::Detaching { .. }))
    }

    pub(crate) fn usage(&self) -> Usage {
        Usage {
            source: self.source,
            places_blocks: self.allocators.places_blocks(),
            phase: match self.state(self.source) {
                State::Detached => Phase::Off,
                state if state.plan().is_some() => Phase::On,
                _ => Phase::Closing,
            },
            windows: self.windows,
            was_interrupted: self.attachments[self.source as usize]
                .as_ref()
                .is_some_and(|it| it.handle.has_lapsed()),
            overhead: Overhead {
                reading_ns: self.summary.reading_ns as f64,
                ..self.attachments().map(|it| it.handle.overhead()).sum()
            },
            waiting_share: 1.0 - self.cpu_use.usable_share(),
            lasting_shares: self.lasting_shares(),
            cpu_share: self.cpu_use.cpu_share(),
            contexts: self.summary.contexts,
            last_window_ns: self.summary.last_window_ns,
            ticks: self.attachments().map(|it| it.handle.slot.work.ticks.load(Relaxed)).sum(),
            anonymous_bytes: self.memory.anonymous,
            is_growing: self.summary.is_growing,
            live_blocks: self.summary.blocks,
            live_bytes: self.summary.live_bytes,
            last_window: self.summary.last_window,
        }
    }

    /// Attaches its primary source, or changes the probes that are on.
    pub(crate) fn attach(&mut self, plan: Plan) {
        self.config = plan.config;
        self.choose_source();
        self.give_plan(self.source, plan);
        self.reconcile();
    }

    pub(crate) fn detach(&mut self) {
        self.trigger(self.source, Trigger::Stop);
        self.unsubscribe_unless_needed();
    }

    fn give_plan(&mut self, source: Source, plan: Plan) {
        let place = &mut self.attachments[source as usize];
        if place.is_none() {
            match Attachment::new(source, Arc::clone(&self.shared.linking), &self.tracker) {
                Ok(new) => place
                    .insert(new)
                    .handle
                    .note_switches(self.cpu_use.switches.0, self.cpu_use.switches.1),
                Err(error) => return self.fail(source, error),
            }
        }
        self.trigger(source, Trigger::Plan(plan));
        self.follow_plan(source).unwrap_or_else(|error| self.fail(source, error));
    }

    fn follow_plan(&mut self, source: Source) -> Result<()> {
        // A second recording waits for the first plan that was made with its settings.
        let (mut roles, plan) = (self.roles_of(source), self.state(source).plan());
        roles.retain(|&role| role == Role::Primary || plan.is_some_and(|it| it.has_secondary));
        let is_active = matches!(self.state(source), State::Active(_));
        if is_active && self.subscription.is_none() && self.needs_records() {
            self.subscribe()?;
        }
        let sees_every_thread = self.sees_every_thread();
        let attachment = self.attachments[source as usize].as_mut().filter(|it| it.is_active());
        let Some(attachment) = attachment else { return Ok(()) };
        attachment.follow_plan(&roles, sees_every_thread)?;
        let starts_secondary = self.awaits_secondary_window() && roles.contains(&Role::Secondary);
        if let Some(secondary) = &mut self.secondary {
            secondary.has_had_window |= starts_secondary;
        }
        if self.windows == 0 || starts_secondary {
            self.start_watching_growth();
            // A process that is traced from its start has no earlier blocks of its own.
            if source == Source::Shim
                && self.started.is_some()
                && let Some(table) = self.allocators.sample_table()
            {
                self.tracker.send(Input::ReadSamples(SampleTable::so_far(self.info.pid, table)));
            }
            self.read_resident_pages();
        } else if !self.resident_pace.has_begun() {
            self.read_resident_pages();
        }
        Ok(())
    }

    fn fail(&mut self, source: Source, error: anyhow::Error) {
        self.trigger(source, Trigger::Stop);
        if source == self.source {
            self.failure = Some(error);
        } else {
            log::warn!("{error:#}");
            self.end_secondary(Ending::Detached);
        }
    }

    /// Moves each attachment on as far as it can go now.
    pub(crate) fn reconcile(&mut self) {
        self.attachments.iter_mut().flatten().for_each(Attachment::poll_closed);
        self.choose_source();
        self.plan_separate_secondary();
        for source in SOURCES {
            let State::Attaching(plan) = self.state(source) else { continue };
            if !self.is_subscribed() {
                self.subscribe().unwrap_or_else(|error| self.fail(source, error));
                self.flush();
            } else if self.unanswered_flushes == 0 && !self.is_starting() {
                match self.forks_allow(plan) {
                    Some(true) => {
                        self.link(source, plan).unwrap_or_else(|it| self.fail(source, it))
                    }
                    Some(false) => self.trigger(source, Trigger::Stop),
                    None => {}
                }
            }
        }
        self.unsubscribe_unless_needed();
    }

    /// Asks for a report that comes after those of all files that it has mapped so far.
    pub(crate) fn flush(&mut self) {
        self.unanswered_flushes += 1;
        self.tracker.send(Input::Flush);
    }

    /// An active source stays, because the other would not see the frees of its blocks. A process
    /// that is stopped since its exec has none yet, and the shim gives way once it would miss frees.
    fn choose_source(&mut self) {
        let (old, best) = (self.source, self.allocators.best_source(self.config.ignores_usdt));
        let is_starting = self.ptrace_stop == PtraceStop::SinceExec;
        let misses_frees = || old == Source::Shim && self.allocators.has_copy_past_shim();
        // The window then ends as any other does.
        let is_inserted = best == Source::Shim && self.allocators.sampler.is_ready;
        if best != old && (is_starting || is_inserted || !self.is_probed() || misses_frees()) {
            if self.is_probed() && !is_starting && !is_inserted {
                self.tracker.event(Event::LateProbe);
            }
            let plan = self.state(old).plan();
            self.source = best;
            if self.roles_of(old).is_empty() {
                self.trigger(old, Trigger::Stop);
            }
            if is_starting {
                // The new recording must count this loss too, when it is linked.
                self.allocators.risks.safeguards.remove(&Safeguard::StrippedAllocator);
                self.start_recording(Role::Primary, self.config);
                // The first reading went with the old recording.
                self.resident_pace = Default::default();
            }
            plan.into_iter().for_each(|plan| self.give_plan(best, plan));
        }
        self.probed_files = self.allocators.of(self.source).map(|file| file.inode.id).collect();
    }

    fn link(&mut self, source: Source, plan: Plan) -> Result<()> {
        let pid = self.info.pid;
        // No record tells of an exec before the subscription, or of one that raises its privilege.
        let has_other_exe =
            || process::exe_id(pid).is_ok_and(|it| !it.is_same_inode(&self.allocators.exe));
        if self.exit.is_some() && (self.is_image_of(pid) == Some(false) || has_other_exe()) {
            self.trigger(source, Trigger::Stop);
            self.tracker.report(Report::Execed);
            return Ok(());
        }
        self.look_for_moved_code();
        if let Some(reason) = self.refusal() {
            bail!(reason.detail());
        }
        let must_wait = source != Source::Allocator && self.ptrace_stop == PtraceStop::SinceExec;
        if must_wait && !self.allocators.can_raise_semaphores(pid, source) {
            self.trigger(source, Trigger::SemaphoresNotReady);
            return Ok(());
        }
        self.check_linked_thread();
        if let Some(attachment) = &mut self.attachments[source as usize] {
            attachment.handle.slot.main_stack_top.store(self.main_stack_top, Relaxed);
            self.allocators.write_to(&attachment.handle.slot);
            if self.started.is_some() {
                attachment.handle.follow_children_at(self.allocators.busiest_addresses(source));
                self.children.note_window();
            }
            let linked = attachment.link(self.allocators.sites(source, plan.sees_mappings(source)));
            if linked.is_err() && self.check_linked_thread() {
                self.trigger(source, Trigger::Stop);
                self.trigger(source, Trigger::Plan(plan));
                return Ok(());
            }
            linked?;
        }
        self.follow_plan(source)?;
        log::debug!("process {pid} is probed through thread {}", self.tracker.linked_thread());
        self.windows += u64::from(source == self.source);
        self.scan_pages_if_due(Instant::now());
        self.note_unprobed_allocators();
        self.note_bypassed_shim();
        Ok(())
    }

    fn note_bypassed_shim(&mut self) {
        let (allocators, safeguard) = (&mut self.allocators, Safeguard::BypassesShim);
        if self.source == Source::Shim
            && !allocators.risks.safeguards.contains(&safeguard)
            && allocators.has_any_past_shim()
        {
            allocators.risks.safeguards.insert(safeguard);
            self.tracker.event(Event::LateProbe);
        }
    }

    fn note_unprobed_allocators(&mut self) {
        let (spares_any, risks) = (self.allocators.spares_any(), &mut self.allocators.risks);
        let is_stripped = risks.has_stripped_allocator;
        for (applies, safeguard) in
            [(spares_any, Safeguard::Plugin), (is_stripped, Safeguard::StrippedAllocator)]
        {
            if applies && risks.safeguards.insert(safeguard) {
                self.tracker.event(Event::LateProbe);
            }
        }
    }

    /// Takes the reports that concern this target alone.
    pub(crate) fn take_report(&mut self, report: Report) {
        match report {
            Report::FileMapped(mapping, file) => {
                self.may_have_unmapped = true;
                if let Err(error) = self.add_file(&mapping, &file) {
                    log::warn!("the allocator in {:?} is not probed: {error:#}", mapping.path);
                    self.tracker.event(Event::LateProbe);
                }
            }
            // A link would keep the file on the disk.
            Report::FileClosed(file) if self.allocators.remove(file) => {
                self.has_unlinked_file = true;
                for attachment in self.attachments() {
                    self.allocators.write_to(&attachment.handle.slot);
                    attachment.unlink_file(file);
                }
            }
            Report::LinkedThreadExited => _ = self.check_linked_thread(),
            Report::CodeMoved => self.note_moved_code(),
            Report::ChildKeepsBreakpoints => return self.children.note_child_with_breakpoints(),
            Report::ChildExited => return self.children.note_exit(),
            Report::Summary(summary) => return self.summary = summary,
            Report::ResidentCost(cost) => return self.resident_pace.cost = cost,
            Report::Flushed => self.unanswered_flushes -= 1,
            Report::Drained(source) => {
                self.attachments[source as usize].iter_mut().for_each(|it| it.is_drained = true);
            }
            Report::LinksClosed => {}
            _ => return,
        }
        self.reconcile();
    }

    fn add_file(&mut self, mapping: &Mapping, file: &Arc<SearchedFile>) -> Result<()> {
        self.allocators.shim_reach.note_mapping(mapping, file);
        self.look_for_sampler(std::slice::from_ref(mapping));
        let is_new = self.allocators.add(&mapping.path, file, mapping.start..mapping.end)?;
        self.allocators.note_mapping(file, mapping);
        self.attachments().for_each(|it| self.allocators.write_to(&it.handle.slot));
        self.choose_source();
        if !self.attachments().any(Attachment::is_active) {
            return Ok(());
        }
        if !file.points.sites.is_empty() {
            self.note_bypassed_shim();
        }
        if let Some(reason) = self.refusal() {
            self.give_up(reason);
        } else if is_new {
            self.note_unprobed_allocators();
            // Beside the links of its last loading, each call would count twice.
            self.await_unloaded_links();
            SOURCES.into_iter().try_for_each(|source| self.link_new_file(source, file))?;
        }
        Ok(())
    }

    fn link_new_file(&self, source: Source, new: &Arc<SearchedFile>) -> Result<()> {
        let attachment = self.attachments[source as usize].as_ref().filter(|it| it.is_active());
        let Some(attachment) = attachment else { return Ok(()) };
        let mut files = self.allocators.sites(source, attachment.sees_mappings).into_iter();
        files.find(|it| Arc::ptr_eq(&it.0, new)).map_or(Ok(()), |it| attachment.link_file(it))?;
        let is_used = self.allocators.of(source).any(|file| Arc::ptr_eq(file, new));
        if is_used && self.ptrace_stop == PtraceStop::None {
            self.tracker.event(Event::LateProbe);
        }
        Ok(())
    }

    pub(crate) fn await_unloaded_links(&mut self) {
        if std::mem::take(&mut self.has_unlinked_file) {
            self.attachments().for_each(|it| it.handle.closing.wait_until_at_most(0));
        }
    }

    /// Removes the probes for good. The profile says why, and is not exact.
    pub fn give_up(&mut self, reason: Safeguard) {
        if self.allocators.risks.abandoned_for.replace(reason).is_none() {
            self.tracker.event(Event::LateProbe);
            SOURCES.into_iter().for_each(|source| self.trigger(source, Trigger::Stop));
        }
    }

    fn note_moved_code(&mut self) {
        let Some(file) = self.executable_file.clone() else { return };
        let mut known = self.shared.moved_executables.lock().unwrap();
        known.retain(|&it| it != file.mapped.id);
        known.truncate(MAX_MOVED_EXECUTABLES - 1);
        known.push_front(file.mapped.id);
        drop(known);
        // It may have moved before the first reading of the mappings.
        let _too_many = self.allocators.add(&self.info.exe, &file, 0..0);
        self.choose_source();
        if self.probes_executable() {
            self.give_up(Safeguard::CodeMoved);
        }
    }

    /// No record comes when a copy of its code is moved into place.
    pub(super) fn look_for_moved_code(&mut self) {
        let executable = self.executable.as_ref().filter(|_| self.probes_executable());
        let (Some(executable), pid) = (executable, self.info.pid) else { return };
        let code = process::executable_mappings(pid).unwrap_or_default();
        // After an exec, another program's code may lie there.
        if code.iter().any(|it| executable.code_replaced_by(it).is_some())
            && process::exe_id(pid).is_ok_and(|it| it == executable.file.id)
        {
            self.note_moved_code();
        }
    }

    /// Starts a second recording, of which it must have none. Tells whether it shares the primary
    /// one's probes, in which case the next plan opens its window.
    pub(crate) fn start_secondary(&mut self, config: CaptureConfig) -> Result<bool> {
        let is_separate = config.ignores_usdt
            && self.source != Source::Allocator
            && self.allocators.best_source(true) == Source::Allocator;
        self.secondary =
            Some(Secondary { is_separate, config, is_paused: false, has_had_window: false });
        self.check_safety().inspect_err(|_| self.secondary = None)?;
        self.start_recording(Role::Secondary, config);
        // The primary recording was told of these before this one began.
        let applies = |safeguard| self.allocators.risks.safeguards.contains(&safeguard);
        if (self.allocators.spares_any() && applies(Safeguard::Plugin))
            || applies(Safeguard::StrippedAllocator)
            || (!is_separate
                && (applies(Safeguard::BypassesShim) || applies(Safeguard::StalePointer)))
        {
            self.tracker.event(Event::LateProbe);
        }
        self.reconcile();
        Ok(!is_separate)
    }

    /// The governor does not know of such probes, so they are also brought back here.
    fn plan_separate_secondary(&mut self) {
        let secondary = self.secondary.filter(|it| it.is_separate && !it.is_paused);
        if let Some(Secondary { config, .. }) = secondary
            && self.state(Source::Allocator).plan().is_none()
            && self.refusal().is_none()
        {
            self.give_plan(Source::Allocator, Plan::unlimited(config));
        }
    }

    /// Tells whether its second recording shares the primary one's probes.
    pub(crate) fn pause_secondary(&mut self, is_paused: bool) -> bool {
        let Some(secondary) = &mut self.secondary else { return false };
        secondary.is_paused = is_paused;
        let is_separate = secondary.is_separate;
        if is_separate && is_paused && self.source != Source::Allocator {
            self.trigger(Source::Allocator, Trigger::Stop);
        }
        self.reconcile();
        !is_separate
    }

    pub(crate) fn end_secondary(&mut self, ending: Ending) {
        if self.secondary.is_some() {
            self.end_recording(Role::Secondary, ending);
            self.secondary = None;
            if self.source != Source::Allocator {
                self.trigger(Source::Allocator, Trigger::Stop);
            }
        }
    }

    /// Whether it has a second recording that has not been probed yet.
    pub fn awaits_secondary_window(&self) -> bool {
        self.secondary.is_some_and(|it| !it.has_had_window)
    }
}
