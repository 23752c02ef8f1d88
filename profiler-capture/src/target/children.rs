//! Clears the breakpoints that a probed process's children inherit, since they cost traps.

use std::time::{Duration, Instant};

use super::Target;
use crate::attachment::Attachment;
use crate::event::SOURCES;

/// How soon breakpoints are cleared that may be in a child that is not known.
const CLEAR_UNKNOWN_AFTER: Duration = Duration::from_secs(2);

/// After a clearing, the next waits this many times as long as it took, within the limits. The
/// first waits too, since the close of a short window clears the children anyway.
const REST_FACTOR: u32 = 40;
const MIN_REST: Duration = Duration::from_millis(30);
const MAX_REST: Duration = Duration::from_millis(500);

/// A child that has exited may have left one of its own, but few do. So the wait is longer.
const REST_FACTOR_AFTER_EXIT: u32 = 400;

pub(super) struct Children {
    pub due: Option<Instant>,
    cleared: Instant,
    clearing_time: Duration,
}

impl Children {
    /// None has breakpoints now.
    pub fn new() -> Self {
        Self { due: None, cleared: Instant::now(), clearing_time: Duration::ZERO }
    }

    pub fn note_window(&mut self) {
        (self.due, self.cleared) = (None, Instant::now());
    }

    pub fn note_child_with_breakpoints(&mut self) {
        self.clear_after((REST_FACTOR * self.clearing_time).clamp(MIN_REST, MAX_REST));
    }

    pub fn note_exit(&mut self) {
        let rest = REST_FACTOR_AFTER_EXIT * self.clearing_time;
        self.clear_after(rest.clamp(MAX_REST / 2, CLEAR_UNKNOWN_AFTER));
    }

    fn clear_after(&mut self, rest: Duration) {
        self.due = self.due.into_iter().chain([self.cleared + rest]).min();
    }
}

impl Target {
    pub(crate) fn clear_children_if_due(&mut self, now: Instant) {
        if self.started.is_none() || !self.attachments().any(Attachment::is_active) {
            return self.children.due = None;
        }
        if !self.subscription.as_ref().is_some_and(|it| it.is_complete) {
            self.children.clear_after(CLEAR_UNKNOWN_AFTER);
        }
        if self.children.due.is_none_or(|due| due > now) {
            return;
        }
        let before_ns = self.shared.linking.cpu_ns();
        for (source, attachment) in SOURCES.into_iter().zip(&self.attachments) {
            let Some(attachment) = attachment else { continue };
            let sites = self.allocators.sites(source, attachment.sees_mappings);
            if let Err(error) = attachment.clear_children(sites) {
                log::debug!("cannot clear the breakpoints of children: {error:#}");
            }
        }
        let clearing_time = Duration::from_nanos((self.shared.linking.cpu_ns() - before_ns) as u64);
        self.children = Children { clearing_time, ..Children::new() };
    }

    pub(crate) fn next_clearing(&self) -> Option<Instant> {
        self.children.due
    }
}
