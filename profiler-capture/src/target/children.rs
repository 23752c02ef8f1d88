//! Clears the breakpoints that a probed process's children inherit, since they cost traps.

use std::time::{Duration, Instant};

use super::Target;
use crate::attachment::Attachment;
use crate::event::SOURCES;

/// Most children call exec by then, which clears their breakpoints for free.
const CLEAR_CHILD_AFTER: Duration = Duration::from_millis(30);

/// How soon breakpoints are cleared that may be in a child that is not known.
const CLEAR_UNKNOWN_AFTER: Duration = Duration::from_secs(2);

#[derive(Default)]
pub(super) struct Children {
    due: Option<Instant>,
    known: Vec<u32>,
    /// Until then, a clearing for children that have all gone would come too soon.
    rest_until: Option<Instant>,
}

impl Children {
    pub fn add(&mut self, child: u32) {
        let soon = Instant::now() + CLEAR_CHILD_AFTER;
        self.due = Some(self.due.map_or(soon, |due| due.min(soon)));
        self.known.push(child);
    }
}

impl Target {
    pub(crate) fn clear_children_if_due(&mut self, now: Instant) {
        if self.started.is_none() || !self.attachments().any(Attachment::is_active) {
            return self.children = Children::default();
        }
        if !self.subscription.as_ref().is_some_and(|it| it.is_complete) {
            self.children.due.get_or_insert(now + CLEAR_UNKNOWN_AFTER);
        }
        if self.children.due.take_if(|due| *due <= now).is_none() {
            return;
        }
        let known = std::mem::take(&mut self.children.known);
        let rest_until = self.children.rest_until.filter(|&it| it > now && !known.is_empty());
        if rest_until.is_some() && !known.iter().any(|&it| self.is_image_of(it) == Some(true)) {
            // One that has gone may have left a child of its own.
            return self.children.due = rest_until;
        }
        self.children.rest_until = Some(now + CLEAR_UNKNOWN_AFTER);
        for (source, attachment) in SOURCES.into_iter().zip(&self.attachments) {
            let Some(attachment) = attachment else { continue };
            let sites = self.allocators.sites(source, attachment.sees_mappings);
            if let Err(error) = attachment.clear_children(sites) {
                log::debug!("cannot clear the breakpoints of children: {error:#}");
            }
        }
    }
}
