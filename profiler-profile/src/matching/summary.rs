//! The share of the bytes that matched, and the traps that the rest fell into.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::io::{self, Write};

use profiler_memprof::class::Class;
use rustc_hash::FxHashSet;

use super::build::{Build, Site};
use super::listings::{Listings, leaf_call};
use super::traps::{Clues, Trap, example};
use crate::terminal::wording::{bytes, number};

/// Bytes, and how many of them matched.
#[derive(Default)]
struct Share {
    matched: u64,
    all: u64,
}

/// What fell into one trap.
#[derive(Default)]
struct Caught<'a> {
    bytes: u64,
    /// The largest context that has a site, with its bytes.
    largest: Option<(u64, &'a Site)>,
}

/// `matched` has FullStackIds. Returns the share of the bytes that matched.
pub fn write(
    listings: &Listings,
    matched: &FxHashSet<u64>,
    dropped_bytes: u64,
    build: &Build,
    out: &mut impl Write,
) -> io::Result<f64> {
    let (clues, mut traps) = (Clues::new(build), BTreeMap::<Trap, Caught>::new());
    let (mut any, mut cold) = (Share::default(), Share::default());
    if dropped_bytes > 0 {
        any.add(dropped_bytes, false);
        traps.entry(Trap::NoFrames).or_default().add(dropped_bytes, None);
    }
    for context in listings.profile.contexts() {
        let (size, is_matched) =
            (context.mib.total_size, matched.contains(&context.full_stack_id()));
        any.add(size, is_matched);
        if listings.thresholds.classify(context.mib) == Class::Cold {
            cold.add(size, is_matched);
        }
        if !is_matched {
            let (trap, site) = clues.trap(&Vec::from_iter(leaf_call(context.frames())));
            traps.entry(trap).or_default().add(size, site);
        }
    }

    let [found, contexts] =
        [matched.len(), listings.profile.contexts().len()].map(|it| number(it as u64));
    writeln!(out, "\nMatched {}, in {found} of {contexts} contexts.", any.words("bytes"))?;
    match cold.all {
        0 => writeln!(out, "No context is cold.")?,
        _ => writeln!(out, "Matched {}.", cold.words("cold bytes"))?,
    }
    let mut traps = Vec::from_iter(traps);
    traps.sort_by_key(|(_, caught)| Reverse(caught.bytes));
    for (trap, caught) in traps {
        let (cause, cure) = trap.cause_and_cure();
        let (size, share) = (bytes(caught.bytes), percent(caught.bytes, any.all));
        writeln!(out, "\nNot matched: {size} ({share}): {cause}")?;
        if let Some((_, site)) = caught.largest {
            writeln!(out, "  largest: {}", example(site))?;
        }
        writeln!(out, "  cure: {cure}")?;
    }
    Ok(any.matched as f64 / any.all.max(1) as f64)
}

impl Share {
    fn add(&mut self, bytes: u64, is_matched: bool) {
        self.all = self.all.saturating_add(bytes);
        self.matched = self.matched.saturating_add(if is_matched { bytes } else { 0 });
    }

    fn words(&self, noun: &str) -> String {
        let share = percent(self.matched, self.all);
        format!("{share} of the {noun} ({} of {})", bytes(self.matched), bytes(self.all))
    }
}

impl<'a> Caught<'a> {
    fn add(&mut self, bytes: u64, site: Option<&'a Site>) {
        self.bytes = self.bytes.saturating_add(bytes);
        if let Some(site) = site.filter(|_| self.largest.is_none_or(|(most, _)| bytes > most)) {
            self.largest = Some((bytes, site));
        }
    }
}

/// Rounded down, so that only everything is 100%.
fn percent(part: u64, whole: u64) -> String {
    let tenths = u128::from(part) * 1000 / u128::from(whole.max(1));
    format!("{}.{}%", tenths / 10, tenths % 10)
}
