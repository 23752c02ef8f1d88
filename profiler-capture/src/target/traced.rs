//! What a tracer tells a target, and asks of it.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::Result;
use profiler_profile::snapshot::Safeguard;

use super::Target;
use crate::attachment::{State, Trigger};
use crate::event::Event;
use crate::files::SearchedFile;
use crate::process::MappedFile;

/// Whether a tracer keeps the process from running the code that it maps.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PtraceStop {
    None,
    /// So it has not allocated yet.
    SinceExec,
    /// It is in `dlopen` or `dlclose`, or another call at which the probes stop it.
    InCall,
}

/// A file with the offsets at which it may have breakpoints.
pub struct ProbedFile {
    pub file: Arc<MappedFile>,
    pub offsets: BTreeSet<u64>,
}

impl Target {
    pub fn ptrace_stop(&self) -> PtraceStop {
        self.ptrace_stop
    }

    pub fn set_ptrace_stop(&mut self, stop: PtraceStop) {
        self.ptrace_stop = stop;
        self.note_protection();
    }

    pub fn is_waiting_for_loader(&self) -> bool {
        matches!(self.state(self.source), State::WaitingForLoader(_))
    }

    /// The loader has made memory read-only.
    pub fn note_protection(&mut self) {
        self.trigger(self.source, Trigger::LoaderProtected);
        self.reconcile();
    }

    /// Whether the probes have sent a signal to stop a thread, which the caller then suppresses.
    pub fn take_stop_signal(&self) -> bool {
        let take = |count: u64| count.checked_sub(1);
        self.attachments()
            .any(|it| it.handle.slot.stop_signals.fetch_update(Relaxed, Relaxed, take).is_ok())
    }

    /// From now on no thread is stopped, and the session sees the process's end for itself.
    pub fn note_tracer_gone(&mut self) -> Result<()> {
        self.exit = Some(self.shared.watch_exit(self.tracker.id)?);
        self.allocators.is_traced = false;
        self.attachments().for_each(|it| self.allocators.write_to(&it.handle.slot));
        Ok(())
    }

    /// The tracer is about to leave it running.
    pub fn note_outliving(&mut self) {
        self.note_safeguard(Safeguard::OutlivedRecord);
        self.tracker.event(Event::OutlivedRecord);
    }

    pub fn note_safeguard(&mut self, safeguard: Safeguard) {
        self.allocators.risks.safeguards.insert(safeguard);
    }

    /// Whether a copy of probed code is to be expected.
    pub fn may_copy_probes(&self) -> bool {
        self.allocators.risks.copies_code && self.is_probed() && self.probes_executable()
    }

    pub fn checks_leaks(&self) -> bool {
        self.allocators.risks.checks_leaks
    }

    pub fn breakpoints(&self) -> Vec<ProbedFile> {
        let probed = |file: &Arc<SearchedFile>| {
            let (own, usual) = (self.allocators.points(file), &file.points);
            // A child inherits its parent's breakpoints, whatever its own would be.
            let lists = [
                &own.sites,
                &usual.sites,
                &own.usdt_probes,
                &own.wider,
                &own.narrower,
                &own.ring_request,
            ];
            let offsets = lists.into_iter().flatten().map(|site| site.file_offset).collect();
            ProbedFile { file: Arc::clone(&file.mapped), offsets }
        };
        self.allocators.all().map(probed).collect()
    }

    /// Gives a function that, once the target has been released, waits for its last link to close.
    pub fn wait_for_links(&self) -> impl FnOnce() + use<> {
        let handles = Vec::from_iter(self.attachments().map(|it| Arc::clone(&it.handle)));
        move || handles.iter().for_each(|it| it.closing.wait_until_at_most(0))
    }
}
