//! Adds up bytes by their cause, and prints them.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::io::{self, Write};

use super::build::{CallSite, place};
use crate::symbolize::demangle;
use crate::terminal::wording::{bytes, escaped, shortened};

pub type CauseAndCure = (&'static str, &'static str);

#[derive(Default)]
pub struct Share {
    pub part: u64,
    pub whole: u64,
}

#[derive(Default)]
pub struct Tally<'a>(BTreeMap<CauseAndCure, Group<'a>>);

/// The bytes of one cause.
#[derive(Default)]
struct Group<'a> {
    bytes: u64,
    /// The largest context that has a site, with its bytes.
    largest: Option<(u64, &'a CallSite)>,
}

impl Share {
    pub fn add(&mut self, bytes: u64, is_part: bool) {
        self.whole = self.whole.saturating_add(bytes);
        self.part = self.part.saturating_add(if is_part { bytes } else { 0 });
    }

    pub fn fraction(&self) -> f64 {
        self.part as f64 / self.whole.max(1) as f64
    }

    pub fn words(&self, noun: &str) -> String {
        let share = percent(self.part, self.whole);
        format!("{share} of the {noun} ({} of {})", bytes(self.part), bytes(self.whole))
    }
}

impl<'a> Tally<'a> {
    pub fn add(&mut self, cause: CauseAndCure, bytes: u64, site: Option<&'a CallSite>) {
        let group = self.0.entry(cause).or_default();
        group.bytes = group.bytes.saturating_add(bytes);
        if let Some(site) = site.filter(|_| group.largest.is_none_or(|(most, _)| bytes > most)) {
            group.largest = Some((bytes, site));
        }
    }

    /// Writes a paragraph for each cause, the largest first, with its share of `whole`.
    pub fn write(&self, heading: &str, whole: u64, out: &mut impl Write) -> io::Result<()> {
        let mut groups = Vec::from_iter(&self.0);
        groups.sort_by_key(|(_, group)| Reverse(group.bytes));
        for ((cause, cure), group) in groups {
            let (size, share) = (bytes(group.bytes), percent(group.bytes, whole));
            writeln!(out, "\n{heading}: {size} ({share}): {cause}")?;
            if let Some((_, site)) = group.largest {
                writeln!(out, "  largest: {}", example(site))?;
            }
            writeln!(out, "  cure: {cure}")?;
        }
        Ok(())
    }
}

/// Where the site is, the function that it was inlined into, and its callee unless that is `new`.
fn example(site: &CallSite) -> String {
    let mut words = site.place();
    if let [_, .., real] = &site.call.frames[..] {
        words += &format!(", inlined into {}", place(real));
    }
    if let Some(callee) = site.call.callee.as_deref().filter(|_| !site.is_new) {
        words += &format!(", which calls {}", escaped(&shortened(&demangle(callee))));
    }
    words
}

/// Rounds down, so that 100% means all.
fn percent(part: u64, whole: u64) -> String {
    let tenths = u128::from(part) * 1000 / u128::from(whole.max(1));
    format!("{}.{}%", tenths / 10, tenths % 10)
}
