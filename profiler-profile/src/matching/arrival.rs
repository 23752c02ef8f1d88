//! Reports how many of the cold bytes get the cold hint, and why the rest do not.

use std::io::{self, Write};

use profiler_memprof::class::Class;
use rustc_hash::FxHashSet;

use super::fate::{Fate, Judge};
use super::records::RecordIndex;
use super::routes::Route;
use super::tally::{CauseAndCure, Share, Tally};
use crate::terminal::wording::bytes;

const WRONGLY_COLD: CauseAndCure = (
    "the profile does not call them cold",
    "give clang the same profile and thresholds, or raise -memprof-matching-cold-threshold",
);

const NOT_REBUILT: &str = "\
No hint has arrived, as the binary passes none. If it was built with the profile, check that it was
linked with -optimize-hot-cold-new, -supports-hot-cold-new and -enable-memprof-context-disambiguation.";

pub enum ColdVerdict {
    NothingCold,
    NothingHintable,
    /// The binary was not rebuilt, or the rebuild dropped every hint.
    NoHints,
    /// The share of the hintable cold bytes that get the cold hint.
    Arrived(f64),
}

#[derive(Default)]
pub struct Arrival<'a> {
    is_rebuilt: bool,
    /// The hintable cold bytes, and those that get the hint.
    hinted: Share,
    missed: Tally<'a>,
    cold_bytes: u64,
    unhintable: Tally<'a>,
    /// The bytes that are not cold, and those that get the cold hint.
    not_cold: Share,
    wrongly_cold: Tally<'a>,
}

impl<'a> Arrival<'a> {
    /// `routes` are in the order of the contexts, and `matched` holds FullStackIds.
    pub fn new(
        index: &RecordIndex,
        routes: &[Route<'a>],
        matched: &FxHashSet<u64>,
        judge: &Judge<'a>,
    ) -> Self {
        let mut sum = Self { is_rebuilt: judge.is_rebuilt, ..Self::default() };
        for (context, route) in index.profile.contexts().zip(routes) {
            let size = context.mib.total_size;
            if index.thresholds.classify(context.mib) != Class::Cold {
                let cold = route.news.iter().copied().find(|it| judge.cold_hint.is_passed_by(it));
                sum.not_cold.add(size, cold.is_some());
                if cold.is_some() {
                    sum.wrongly_cold.add(WRONGLY_COLD, size, cold);
                }
                continue;
            }
            sum.cold_bytes = sum.cold_bytes.saturating_add(size);
            let is_matched = matched.contains(&context.full_stack_id());
            match judge.fate(&Vec::from_iter(context.frames()), route, is_matched) {
                (Fate::Hinted, _) => sum.hinted.add(size, true),
                (Fate::Missed(cause), site) => {
                    sum.hinted.add(size, false);
                    sum.missed.add(cause, size, site);
                }
                (Fate::Unhintable(cause), site) => sum.unhintable.add(cause, size, site),
            }
        }
        sum
    }

    pub fn verdict(&self) -> ColdVerdict {
        match self.is_rebuilt {
            _ if self.cold_bytes == 0 => ColdVerdict::NothingCold,
            _ if self.hinted.whole == 0 => ColdVerdict::NothingHintable,
            false => ColdVerdict::NoHints,
            true => ColdVerdict::Arrived(self.hinted.fraction()),
        }
    }

    pub fn write(&self, out: &mut impl Write) -> io::Result<()> {
        let (share, cold) = (self.hinted.words("hintable cold bytes"), bytes(self.cold_bytes));
        match self.verdict() {
            ColdVerdict::NothingCold => writeln!(out, "\nNo context is cold.")?,
            ColdVerdict::NothingHintable => {
                writeln!(out, "\nNone of the cold bytes ({cold}) can be hinted.")?;
            }
            ColdVerdict::NoHints => {
                writeln!(out, "\n{NOT_REBUILT}\nPrediction: a rebuild would hint {share}.")?;
                self.missed.write("Would not be hinted", self.hinted.whole, out)?;
            }
            ColdVerdict::Arrived(_) => {
                writeln!(out, "\nThe cold hint arrives for {share}.")?;
                if self.not_cold.part == 0 {
                    writeln!(out, "No other context of the profile gets it.")?;
                }
                self.missed.write("Not hinted", self.hinted.whole, out)?;
            }
        }
        self.unhintable.write("Cold, but not hintable", self.cold_bytes, out)?;
        self.wrongly_cold.write("Not cold, but hinted cold", self.not_cold.whole, out)
    }
}
