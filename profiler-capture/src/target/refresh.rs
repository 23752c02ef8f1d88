//! What the loop reads of a target in `/proc` now and then, because no record tells of it.

use std::time::Instant;

use super::Target;
use crate::pages::SCAN_EVERY;
use crate::process;
use crate::source::Input;

impl Target {
    /// Its pages are scanned between its windows too.
    pub(crate) fn scan_pages_if_due(&mut self, now: Instant) {
        if self.windows > 0 && self.next_page_scan <= now && self.allocators.places_blocks() {
            self.next_page_scan = now + SCAN_EVERY;
            self.tracker.send(Input::ScanPages);
        }
    }

    /// Tells whether it still runs this image, or is going. Most processes have not changed since the
    /// last time, and for those it reads one file.
    pub(crate) fn refresh(&mut self, now: Instant) -> bool {
        let pid = self.info.pid;
        self.refreshed = now;
        let Ok(stat) = process::stat(pid) else { return true };
        let (virtual_bytes, pages) = std::mem::replace(&mut self.sizes, (stat.vsize, stat.rss));
        // An exited main thread shows no memory.
        let is_unknown = stat.vsize == 0;
        if self.is_probed() && (is_unknown || self.tracker.linked_thread() != pid) {
            // The record of its exit may have been lost.
            self.check_linked_thread();
        }
        if is_unknown || virtual_bytes != stat.vsize {
            let before = std::mem::replace(&mut self.library_kib, process::library_kib(pid));
            self.may_have_unmapped |= before != self.library_kib;
        }
        self.check_sampler();
        if self.started.is_none() {
            return true;
        }
        if is_unknown || pages != stat.rss || virtual_bytes != stat.vsize {
            self.read_memory();
            self.send_footprint();
        } else if self.is_probed() {
            self.look_for_moved_code();
        }
        self.read_cpu_use(now);
        self.update_fork_rate();
        if self.windows > 0 {
            self.tracker.ask_for_summary();
        }
        // No record comes of an exec while it has no probes, or of one that raises its privilege.
        stat.startstack == 0 || stat.startstack == self.main_stack_top
    }
}
