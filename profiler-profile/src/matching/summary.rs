//! Reports the share of the bytes that matched, and why the rest did not.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::io::{self, Write};

use profiler_memprof::class::Class;
use rustc_hash::FxHashSet;

use super::build::{Build, CallSite};
use super::mismatch::{Mismatch, SiteIndex, example};
use super::records::{RecordIndex, leaf_call};
use crate::terminal::wording::{bytes, number};

/// Bytes, and how many of them matched.
#[derive(Default)]
struct Share {
    matched: u64,
    all: u64,
}

/// The bytes that did not match for one reason.
#[derive(Default)]
struct Unmatched<'a> {
    bytes: u64,
    /// The largest context that has a site, with its bytes.
    largest: Option<(u64, &'a CallSite)>,
}

/// `matched` holds FullStackIds. Returns the share of the bytes that matched.
pub fn write(
    index: &RecordIndex,
    matched: &FxHashSet<u64>,
    dropped_bytes: u64,
    build: &Build,
    out: &mut impl Write,
) -> io::Result<f64> {
    let (sites, mut mismatches) = (SiteIndex::new(build), BTreeMap::<Mismatch, Unmatched>::new());
    let (mut any, mut cold) = (Share::default(), Share::default());
    if dropped_bytes > 0 {
        any.add(dropped_bytes, false);
        mismatches.entry(Mismatch::NoFrames).or_default().add(dropped_bytes, None);
    }
    for context in index.profile.contexts() {
        let (size, is_matched) =
            (context.mib.total_size, matched.contains(&context.full_stack_id()));
        any.add(size, is_matched);
        if index.thresholds.classify(context.mib) == Class::Cold {
            cold.add(size, is_matched);
        }
        if !is_matched {
            let (mismatch, site) = sites.mismatch(&Vec::from_iter(leaf_call(context.frames())));
            mismatches.entry(mismatch).or_default().add(size, site);
        }
    }

    let [found, contexts] =
        [matched.len(), index.profile.contexts().len()].map(|it| number(it as u64));
    writeln!(out, "\nMatched {}, in {found} of {contexts} contexts.", any.words("bytes"))?;
    match cold.all {
        0 => writeln!(out, "No context is cold.")?,
        _ => writeln!(out, "Matched {}.", cold.words("cold bytes"))?,
    }
    let mut mismatches = Vec::from_iter(mismatches);
    mismatches.sort_by_key(|(_, unmatched)| Reverse(unmatched.bytes));
    for (mismatch, unmatched) in mismatches {
        let (cause, cure) = mismatch.cause_and_cure();
        let (size, share) = (bytes(unmatched.bytes), percent(unmatched.bytes, any.all));
        writeln!(out, "\nNot matched: {size} ({share}): {cause}")?;
        if let Some((_, site)) = unmatched.largest {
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

impl<'a> Unmatched<'a> {
    fn add(&mut self, bytes: u64, site: Option<&'a CallSite>) {
        self.bytes = self.bytes.saturating_add(bytes);
        if let Some(site) = site.filter(|_| self.largest.is_none_or(|(most, _)| bytes > most)) {
            self.largest = Some((bytes, site));
        }
    }
}

/// Rounds down, so that 100% means that everything matched.
fn percent(part: u64, whole: u64) -> String {
    let tenths = u128::from(part) * 1000 / u128::from(whole.max(1));
    format!("{}.{}%", tenths / 10, tenths % 10)
}
