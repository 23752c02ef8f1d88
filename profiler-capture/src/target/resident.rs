//! When a target's resident pages are read.

use std::time::Instant;

use super::Target;
use crate::source::{ResidentReader, ResidentRequest};

impl Target {
    /// Whether a user waits for its profile.
    pub(crate) fn is_interactive(&self) -> bool {
        self.is_chosen || self.secondary.is_some()
    }

    /// 1 or more if a reading is due.
    pub(crate) fn resident_lateness(&self, now: Instant) -> f64 {
        match self.windows {
            0 => 0.0,
            // Its first reading is taken as the probes come on. An earlier one would be dropped.
            _ if self.is_chosen && !self.resident_pace.has_begun() => 0.0,
            _ => self.resident_pace.lateness(now, self.memory.resident, self.is_interactive()),
        }
    }

    pub(crate) fn request_resident_pages(&mut self, reader: &ResidentReader, now: Instant) {
        if reader.try_request(self.resident_request()) {
            self.resident_pace.note_reading(now, self.memory.resident);
        }
    }

    /// Reads them at once, for the start or the end of a recording that a user waits for.
    pub fn read_resident_pages(&mut self) {
        if self.is_interactive() {
            self.resident_request().serve();
            self.resident_pace.note_reading(Instant::now(), self.memory.resident);
        }
    }

    fn resident_request(&self) -> ResidentRequest {
        ResidentRequest { tracker: self.tracker.clone(), main_stack_top: self.main_stack_top }
    }
}
