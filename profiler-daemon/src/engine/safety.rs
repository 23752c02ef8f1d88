//! Decides whether a process can be probed without harm.
//!
//! A breakpoint in a copy of the code kills the process. Programs copy their executable's code to
//! get huge pages, mostly while they start. Only a tracer can save one from that.

use std::collections::BTreeSet;
use std::time::Duration;

use crate::allocators::{self, Catalogue, Findings};
use crate::process::{self, Files};
use crate::snapshot::Safeguard;

/// For this long after its exec, an executable's own code gets no probes without a tracer.
pub const START_TIME: Duration = Duration::from_secs(10);

/// What is known of one process image.
#[derive(Clone, Default)]
pub(super) struct Risks {
    /// Whether its allocator records stacks, which would end at a return probe.
    pub has_heap_profiler: bool,
    /// Whether LeakSanitizer will trace it.
    pub checks_leaks: bool,
    leak_checks_are_off: bool,
    pub copies_code: bool,
    pub abandoned_for: Option<Safeguard>,
    pub safeguards: BTreeSet<Safeguard>,
}

impl Risks {
    pub fn of_process(pid: u32) -> Self {
        let environment = process::environment(pid);
        Self {
            has_heap_profiler: allocators::starts_heap_profiler(&environment),
            leak_checks_are_off: allocators::stops_leak_checks(&environment),
            ..Self::default()
        }
    }

    pub fn note_file(&mut self, file: &Findings, is_executable: bool) {
        let traits = file.traits;
        self.copies_code |=
            if is_executable { traits.may_copy_own_code() } else { traits.moves_code };
        self.checks_leaks |= traits.checks_leaks && !self.leak_checks_are_off;
        self.safeguards.extend(&file.safeguards);
        if self.has_heap_profiler && file.allocator.is_some() {
            self.safeguards.insert(Safeguard::RecordsStacks);
        }
    }

    /// Why it must get no probes, if that is so.
    pub fn refusal(&self, probes_executable: bool, is_traced: bool) -> Option<Safeguard> {
        let may_copy_probes = self.copies_code && probes_executable && !is_traced;
        (self.abandoned_for)
            .or(self.safeguards.get(&Safeguard::ShadowStack).copied())
            .or(may_copy_probes.then_some(Safeguard::CopiesCode))
    }
}

/// What `attach` would do about a program, whose `files` begin with its executable.
pub fn safeguards_of(
    files: &[&Findings],
    pid: Option<u32>,
    has_moved_code: bool,
) -> BTreeSet<Safeguard> {
    let mut risks = pid.map(Risks::of_process).unwrap_or_default();
    files.iter().enumerate().for_each(|(index, file)| risks.note_file(file, index == 0));
    let probes_executable = files.first().is_some_and(|it| !it.is_empty());
    risks.abandoned_for = (has_moved_code && probes_executable).then_some(Safeguard::CodeMoved);
    risks.safeguards.iter().copied().chain(risks.refusal(probes_executable, false)).collect()
}

/// How long a running process must still go without probes, because they would be in its executable.
pub fn start_time_left(catalogue: &Catalogue, pid: u32) -> Duration {
    let left = process::image_age(pid).map_or(Duration::ZERO, |age| START_TIME.saturating_sub(age));
    let is_probed = || {
        Files::default().open_executable(pid).is_ok_and(|file| {
            let findings = catalogue.search(&file);
            !findings.is_empty() && !findings.traits.may_copy_own_code()
        })
    };
    if !left.is_zero() && is_probed() { left } else { Duration::ZERO }
}
