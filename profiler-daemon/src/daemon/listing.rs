//! Tells which processes have started, without reading all of `/proc` each time.
//!
//! The kernel gives out ids in order, so only those since the last look need to be tried.

use std::time::{Duration, Instant};

use profiler_capture::process;

/// A whole listing also tells which processes have gone.
const LIST_ALL_EVERY: Duration = Duration::from_secs(5);

/// To try more ids than this costs more than a listing.
const MAX_TRIED: u32 = 500;

pub enum Listing {
    /// In order.
    All(Vec<u32>),
    New(Vec<u32>),
}

pub struct Lister {
    last_id: Option<u32>,
    listed_all: Option<Instant>,
    /// An id is given out a moment before its process can be found, so it is tried twice.
    tried_once: Vec<u32>,
}

impl Lister {
    pub fn new() -> Self {
        Self { last_id: None, listed_all: None, tried_once: Vec::new() }
    }

    pub fn list(&mut self, now: Instant) -> Listing {
        let earlier = std::mem::replace(&mut self.last_id, process::last_id());
        let ids =
            earlier.zip(self.last_id).filter(|&(from, to)| to.wrapping_sub(from) <= MAX_TRIED);
        let mut tried = std::mem::take(&mut self.tried_once);
        let is_due = self.listed_all.is_none_or(|it| now - it >= LIST_ALL_EVERY);
        self.tried_once.extend(ids.into_iter().flat_map(|(from, to)| from + 1..=to));
        if ids.is_none() || is_due {
            self.listed_all = Some(now);
            let mut all = process::all();
            all.sort_unstable();
            self.tried_once.retain(|id| all.binary_search(id).is_err());
            return Listing::All(all);
        }
        tried.retain(|&id| process::exists(id));
        tried.extend(self.tried_once.extract_if(.., |&mut id| process::exists(id)));
        Listing::New(tried)
    }
}
