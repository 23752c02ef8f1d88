//! What grew between two profiles, of one run or of two builds, or since a time.

mod baseline;
mod gate;
mod json;
mod matching;
mod since;
mod text;

use std::cmp::Reverse;
use std::io::Write;
use std::path::Path;

use anyhow::{Result, bail};

use super::calls::Calls;
use super::html::{Column, Page, PageData, Timelines};
use super::measure::Amounts;
use super::overview::{self, Fact};
use super::profiles::{Profiles, Unavailable, unavailable};
use super::{Measure, Selection};
use crate::history::{Time, period, range_of};
use crate::import::Skipped;
use crate::snapshot::{MemoryParts, Provenance, Snapshot, Truncation};
use crate::terminal::palette::Palette;
use crate::terminal::wording::{self, counted};
use gate::Doubt;
pub use gate::Verdict;
use matching::Stacks;
use since::Since;

/// If more processes than this are not exact, only their number is shown.
const MAX_LISTED_INEXACT: usize = 3;

const TEXT_ROWS: usize = 10;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum Format {
    /// The totals, and the contexts that changed most
    #[default]
    Text,
    /// Every context that changed, for scripts
    Json,
    /// One page with a differential flame graph
    Html,
}

pub struct Diff {
    measure: Measure,
    old: Side,
    new: Side,
    /// `None` if two paths are compared.
    since: Option<Since>,
    filter_note: Option<String>,
    /// The measures that either side lacks.
    unavailable: Unavailable,
    calls: Calls,
    /// What grew most comes first, and what shrank most last.
    changes: Vec<Change>,
}

/// All the processes of one path, added up.
#[derive(Default)]
struct Side {
    path: String,
    processes: u64,
    /// For each process, unless it comes from LLVM's files.
    durations_ns: Vec<u64>,
    /// For each process, unless it is a merge or comes from LLVM's files.
    times: Vec<Time>,
    totals: Amounts,
    /// The first process that lacks a measure gives the reason.
    unavailable: Unavailable,
    /// The last reading of its only process. Several may share pages, so theirs are not added up.
    memory: Option<MemoryParts>,
    /// A sentence for each process that is not exact.
    inexact: Vec<String>,
    doubt: Doubt,
    skipped: Vec<Skipped>,
}

/// One context on both sides.
struct Change {
    /// Leaf first, with the new side's lines where it has this context.
    stack: Vec<u32>,
    truncation: Option<Truncation>,
    /// `None` where that side has no such context.
    old: Option<Amounts>,
    new: Option<Amounts>,
    /// Whether it adds up several of a side's stacks, whose lines could not be paired.
    is_pooled: bool,
    /// Whether it is of the program's own mappings, and not of its heap.
    is_mapping: bool,
}

impl Change {
    fn values(&self, measure: Measure) -> [u64; 2] {
        [self.old, self.new].map(|side| side.unwrap_or_default()[measure])
    }

    fn growth(&self, measure: Measure) -> i128 {
        growth(self.values(measure))
    }

    fn note(&self) -> Option<&'static str> {
        match (self.old, self.new) {
            (None, _) => Some("only in the new profile"),
            (_, None) => Some("only in the old profile"),
            _ => {
                self.is_pooled.then_some("several calls in these functions, whose lines have moved")
            }
        }
    }
}

fn growth([old, new]: [u64; 2]) -> i128 {
    i128::from(new) - i128::from(old)
}

impl Diff {
    /// Compares live bytes by default, or allocated bytes if live bytes were not measured.
    pub fn new(paths: [&Path; 2], selection: &Selection, measure: Option<Measure>) -> Result<Self> {
        let [old, new] = paths.map(|path| Profiles::find(path, selection, Measure::Allocated));
        let (old, new) = (old?, new?);
        let has_live = [&old, &new].iter().all(|it| !it.unavailable.contains_key(&Measure::Live));
        let measure = measure.unwrap_or(if has_live { Measure::Live } else { Measure::Allocated });
        let mut stacks = Stacks::default();
        let old = Side::read(paths[0], old, measure, |it| stacks.add(0, it))?;
        let new = Side::read(paths[1], new, measure, |it| stacks.add(1, it))?;
        Self::of([old, new], stacks, selection, measure)
    }

    fn of(
        [mut old, mut new]: [Side; 2],
        stacks: Stacks,
        selection: &Selection,
        measure: Measure,
    ) -> Result<Self> {
        let mut unavailable = new.unavailable.clone();
        unavailable.extend(old.unavailable.clone());
        if let Some(why) = unavailable.get(&measure) {
            bail!("{why}");
        }
        let (mut changes, calls) = stacks.pair();
        old.totals = changes.iter().filter_map(|it| it.old).fold(old.totals, Amounts::plus);
        new.totals = changes.iter().filter_map(|it| it.new).fold(new.totals, Amounts::plus);
        changes.sort_by_key(|change| Reverse(change.growth(measure)));
        let filter_note = selection.filter.note();
        Ok(Self { measure, old, new, since: None, filter_note, unavailable, calls, changes })
    }

    pub fn measure(&self) -> Measure {
        self.measure
    }

    /// The growth of the total, so that bytes that only moved between contexts do not count.
    pub fn growth(&self) -> i128 {
        growth(self.totals(self.measure))
    }

    /// Whether the true growth is more than `allowed`.
    pub fn judge(&self, allowed: u64) -> Verdict {
        if let Some(file) = self.new.skipped.iter().chain(&self.old.skipped).next() {
            return Verdict::Unknown(file.sentence());
        }
        let is_measured = |it: &Change| it.is_mapping == (self.measure == Measure::Mapped);
        if self.filter_note.is_some() && !self.changes.iter().any(is_measured) {
            return Verdict::Unknown("the filters keep no stack of either profile".into());
        }
        let doubts = [&self.old.doubt, &self.new.doubt];
        let gap = self.since.as_ref().and_then(Since::gap);
        match (gate::judge(self.growth(), allowed, doubts, self.measure), gap) {
            (Verdict::Within, Some(gap)) => Verdict::Unknown(gap),
            (verdict, _) => verdict,
        }
    }

    pub fn write(
        &self,
        format: Format,
        limit: Option<usize>,
        palette: Palette,
        selection: &Selection,
        out: &mut dyn Write,
    ) -> Result<()> {
        match format {
            Format::Text => text::write(self, limit.unwrap_or(TEXT_ROWS), palette, out)?,
            Format::Json => json::write(self, limit, out)?,
            Format::Html => {
                let (mut page, mut data) = (Page::new(out)?, self.for_page());
                if let Some(recording) = self.since.as_ref().and_then(|it| it.only.as_ref()) {
                    let mut latest = recording.read_latest()?;
                    selection.prepare(&mut latest);
                    Timelines::new(selection, 1).add(&mut data, recording, &latest)?;
                }
                page.add(&data)?;
                page.finish()?;
            }
        }
        Ok(())
    }

    fn totals(&self, measure: Measure) -> [u64; 2] {
        [self.old.totals[measure], self.new.totals[measure]]
    }

    fn known_measures(&self) -> impl Iterator<Item = Measure> {
        Measure::ALL.into_iter().filter(|measure| !self.unavailable.contains_key(measure))
    }

    fn title(&self) -> String {
        match &self.since {
            Some(since) => format!("{} since {}", self.new.path, since.time),
            None => format!("from {} to {}", self.old.path, self.new.path),
        }
    }

    fn facts(&self) -> Vec<Fact> {
        let filter = self.filter_note.clone().map(Fact::warning);
        let [old, new] = [(&self.old, "old"), (&self.new, "new")].map(|(side, name)| {
            let taken = side.period().filter(|_| self.since.is_some());
            let taken = taken.map(|it| Fact::plain(format!("{name}: taken {}", period(it))));
            [side.facts(name), Vec::from_iter(taken)].concat()
        });
        let since = self.since.as_ref().map_or(Vec::new(), Since::facts);
        [old, new, since, Vec::from_iter(filter)].concat()
    }

    fn for_page(&self) -> PageData {
        let column = |measure| {
            let side = |side: usize| self.changes.iter().map(move |it| it.values(measure)[side]);
            let why_not = self.unavailable.get(&measure).map(String::as_str);
            Column::new(measure, why_not, side(1)).beside(side(0))
        };
        let columns = Measure::ALL.map(column).into();
        let mut profile = PageData::new(self.title(), self.facts(), columns, self.measure);
        let stacks = self.changes.iter().map(|it| (it.stack.clone(), it.truncation));
        profile.set_stacks(&self.calls, stacks);
        for (index, change) in self.changes.iter().enumerate() {
            profile.add_notes(index, change.note().map(str::to_owned));
            profile.mappings.extend(change.is_mapping.then_some(index));
        }
        profile
    }
}

impl Side {
    fn read(
        path: &Path,
        profiles: Profiles,
        measure: Measure,
        mut add_stacks: impl FnMut(&Snapshot),
    ) -> Result<Self> {
        let skipped = profiles.skipped.clone();
        let mut side = Self { path: wording::path(path), skipped, ..Self::default() };
        profiles.for_each_snapshot(|snapshot, _| {
            side.add(snapshot, measure);
            add_stacks(snapshot);
            Ok(())
        })?;
        Ok(side)
    }

    fn add(&mut self, snapshot: &Snapshot, measure: Measure) {
        let capture = &snapshot.capture;
        self.processes += 1;
        self.durations_ns.extend((!snapshot.is_imported()).then_some(capture.duration_ns));
        self.times.extend((snapshot.origin == Provenance::default()).then(|| capture.time()));
        self.memory = capture.memory.last().copied().filter(|_| self.processes == 1);
        self.doubt.add(snapshot, measure);
        if !snapshot.is_exact() {
            let process = overview::process(snapshot);
            self.inexact.push(format!("{process}: {}", overview::exactness(snapshot)));
        }
        for (measure, why) in unavailable(snapshot) {
            self.unavailable.entry(measure).or_insert(why);
        }
    }

    fn plus(mut self, other: Self) -> Self {
        self.processes += other.processes;
        self.durations_ns.extend(other.durations_ns);
        self.times.extend(other.times);
        self.memory = self.memory.or(other.memory).filter(|_| self.processes == 1);
        self.doubt = self.doubt.plus(other.doubt);
        self.inexact.extend(other.inexact);
        self.unavailable.extend(other.unavailable);
        self.skipped.extend(other.skipped);
        self
    }

    /// When its oldest and its newest snapshot were taken. `None` unless every process has a time.
    fn period(&self) -> Option<[Time; 2]> {
        range_of(self.times.iter().copied()).filter(|_| self.times.len() as u64 == self.processes)
    }

    /// The shortest and the longest, in nanoseconds. `None` unless every process has one.
    fn durations(&self) -> Option<[u64; 2]> {
        let all = &self.durations_ns;
        (all.len() as u64 == self.processes).then_some([*all.iter().min()?, *all.iter().max()?])
    }

    fn how_long(&self) -> String {
        match self.durations().map(|both| both.map(|ns| wording::duration(ns as f64 / 1e3))) {
            None => "LLVM's files do not tell how long it was traced".to_owned(),
            Some([shortest, longest]) if shortest == longest => format!("traced for {longest}"),
            Some([shortest, longest]) => format!("each traced for {shortest} to {longest}"),
        }
    }

    fn facts(&self, name: &str) -> Vec<Fact> {
        if self.processes == 0 {
            return vec![Fact::plain(format!("{name}: no profile"))];
        }
        let profiles = counted(self.processes, "profile");
        let mut facts = match self.inexact.len() {
            0 => vec![Fact::plain(format!("{name}: {profiles}, exact"))],
            count @ ..=MAX_LISTED_INEXACT if count as u64 == self.processes => {
                self.inexact.iter().map(|note| Fact::warning(format!("{name}: {note}"))).collect()
            }
            count => vec![Fact::warning(format!("{name}: {profiles}, {count} of them NOT EXACT"))],
        };
        facts.push(Fact::plain(format!("{name}: {}", self.how_long())));
        facts.extend(
            self.skipped.iter().map(|it| Fact::warning(format!("{name}: {}", it.sentence()))),
        );
        facts
    }
}
