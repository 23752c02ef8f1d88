//! Notices a sampler that `attach --insert` has put into a process, and what that sampler misses.

use profiler_profile::snapshot::{Safeguard, Source};

use super::Target;
use crate::event::Event;
use crate::insertion::Control;
use crate::process::Mapping;
use crate::source::Input;

#[derive(Default)]
pub(crate) struct InsertedSampler {
    /// An insertion that was cut short can leave a second one, which is never ready.
    found: Vec<Control>,
    pub is_ready: bool,
    /// Its count when the recording began.
    missed_frees: Option<u64>,
}

impl InsertedSampler {
    pub fn is_found(&self) -> bool {
        !self.found.is_empty()
    }
}

/// A process could map any number of files with that name.
const MAX_SAMPLERS: usize = 4;

impl Target {
    /// The file is empty when it is mapped, so no report of it comes by itself.
    pub(super) fn look_for_sampler(&mut self, mappings: &[Mapping]) {
        let found = &mut self.allocators.sampler.found;
        let before = found.len();
        for control in mappings.iter().filter_map(Control::after) {
            if found.len() < MAX_SAMPLERS && !found.contains(&control) {
                found.push(control);
            }
        }
        if found.len() > before {
            self.check_sampler();
        }
    }

    pub(crate) fn check_sampler(&mut self) {
        let (pid, sampler) = (self.info.pid, &mut self.allocators.sampler);
        let mut all = sampler.found.iter().filter_map(|it| it.read_status(pid));
        let Some(status) = all.find(|it| it.is_ready != 0) else { return };
        let missed_before = *sampler.missed_frees.get_or_insert(status.missed_frees);
        if !std::mem::replace(&mut sampler.is_ready, true) {
            self.tracker.send(Input::ListMappings(None));
        }
        let misses = [
            (status.misses_calls != 0 || status.failed != 0, Safeguard::BypassesShim),
            (status.missed_frees != missed_before, Safeguard::StalePointer),
        ];
        for (applies, safeguard) in misses {
            let is_in_use = self.source == Source::Shim && self.windows > 0;
            if applies && is_in_use && self.allocators.risks.safeguards.insert(safeguard) {
                self.tracker.event(Event::LateProbe);
            }
        }
    }
}
