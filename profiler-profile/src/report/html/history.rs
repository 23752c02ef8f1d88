//! The data of the timeline over a recording's earlier snapshots. `page/history.js` draws it, and
//! makes a diff of any two of its points.

use std::cmp::Reverse;

use anyhow::Result;
use serde::Serialize;

use super::{Column, PageData};
use crate::IndexSet;
use crate::history::{Entry, Recording, Time, adopt_frames};
use crate::report::calls::{Call, Calls, Position};
use crate::report::measure::Amounts;
use crate::report::overview::{self, Fact};
use crate::report::{Measure, Selection};
use crate::snapshot::{Snapshot, Truncation, View};
use crate::terminal::wording::{counted, number};

/// Enough for all that the daemon keeps of a week with its defaults.
const MAX_POINTS: usize = 120;
/// The others are added up, so that the totals stay whole.
const MAX_CONTEXTS: usize = 300;
const OTHER_CONTEXTS: &str = "(other contexts)";

/// The limits for all of a page's timelines, on its size and on the time that it takes to write.
const MAX_PAGE_POINTS: usize = 1200;
const MAX_READ_BYTES: u64 = 128 << 20;
const MAX_TIMELINES: usize = 50;

/// Each list has an entry for each point.
#[derive(Serialize)]
pub struct HistoryChart {
    times_ms: Vec<Time>,
    resident: Vec<u64>,
    /// Why that snapshot's numbers are not exact.
    inexact: Vec<Option<String>>,
    /// For each measure and context, how it differs from the point before. Most of these are 0.
    changes: Vec<Vec<Vec<i128>>>,
    /// The stacks, and columns without values.
    profile: PageData,
}

/// Shares the limits of a page among its profiles. The first ones, which are the largest, get most.
pub struct Timelines<'a> {
    selection: &'a Selection,
    profiles_left: usize,
    timelines_left: usize,
    points_left: usize,
    bytes_left: u64,
}

type Key = (Vec<u32>, Option<Truncation>, bool);

impl<'a> Timelines<'a> {
    pub fn new(selection: &'a Selection, profiles: usize) -> Self {
        let (points_left, bytes_left) = (MAX_PAGE_POINTS, MAX_READ_BYTES);
        Self {
            selection,
            profiles_left: profiles,
            timelines_left: MAX_TIMELINES,
            points_left,
            bytes_left,
        }
    }

    /// Gives `page` a timeline that ends with `last`, if the recording has earlier snapshots.
    pub fn add(
        &mut self,
        page: &mut PageData,
        recording: &Recording,
        last: &Snapshot,
    ) -> Result<()> {
        // Most of the later profiles are smaller, and many have no history.
        let sharers = self.profiles_left.clamp(1, 8);
        self.profiles_left = self.profiles_left.saturating_sub(1);
        let mut entries = recording.entries()?;
        entries.retain(|it| it.time < last.capture.time());
        if entries.is_empty() {
            return Ok(());
        }
        let bytes = recording.source.path.metadata().map_or(1, |it| it.len().max(1));
        let by_bytes = (self.bytes_left / bytes) as usize / sharers;
        let points = (self.points_left / sharers).min(by_bytes).clamp(2, MAX_POINTS - 1);
        if self.timelines_left == 0 || self.bytes_left == 0 {
            let cure = format!("--pid {}", last.process.pid);
            let text =
                format!("the page has no room for this timeline; select fewer, as by {cure}");
            page.facts.push(Fact::plain(text));
            return Ok(());
        }
        let (stored, entries) = (entries.len(), spread(entries, points));
        self.timelines_left -= 1;
        self.points_left = self.points_left.saturating_sub(entries.len());
        self.bytes_left = self.bytes_left.saturating_sub(bytes * entries.len() as u64);

        let (mut points, mut skipped) = (Points::default(), Vec::new());
        for entry in entries {
            let Some(mut snapshot) = recording.read(entry, &mut skipped) else { continue };
            adopt_frames(&mut snapshot, last);
            self.selection.prepare(&mut snapshot);
            // Inferred from fewer stacks, they might mark another site, which would split a context.
            snapshot.capture.wrappers.clone_from(&last.capture.wrappers);
            points.add(&snapshot);
        }
        page.facts.extend(skipped.iter().map(|it| Fact::warning(it.sentence())));
        if !points.times.is_empty() {
            points.add(last);
            let filter = self.selection.filter.note().map(Fact::warning);
            page.history = Some(points.into_chart(last, stored + 1, filter).into());
        }
        Ok(())
    }
}

/// Keeps the first, the one with the most live bytes, and others at even steps.
fn spread(entries: Vec<Entry>, count: usize) -> Vec<Entry> {
    if entries.len() <= count {
        return entries;
    }
    let even = (0..count - 1).map(|at| entries[at * entries.len() / (count - 1)]);
    let mut kept = Vec::from_iter(even.chain(entries.iter().copied().max_by_key(|it| it.levels)));
    kept.sort();
    kept.dedup();
    kept
}

#[derive(Default)]
struct Points {
    times: Vec<Time>,
    resident: Vec<u64>,
    inexact: Vec<Option<String>>,
    calls: Calls,
    contexts: IndexSet<Key>,
    /// For each point, by context. It lacks those that came later.
    amounts: Vec<Vec<Amounts>>,
}

impl Points {
    fn add(&mut self, snapshot: &Snapshot) {
        let (view, mut amounts) = (View::with_mappings(snapshot), Vec::new());
        for (context, stack) in view.contexts.iter().zip(self.calls.stacks(&view)) {
            let (at, _) =
                self.contexts.insert_full((stack, context.truncation(), context.is_mapping));
            amounts.resize(amounts.len().max(at + 1), Amounts::default());
            amounts[at] = amounts[at].plus(Amounts::of(context, snapshot));
        }
        self.amounts.push(amounts);
        self.times.push(snapshot.capture.time());
        self.resident.push(snapshot.capture.resident_bytes);
        self.inexact.push((!snapshot.is_exact()).then(|| overview::exactness(snapshot)));
    }

    fn series(&self, context: usize, measure: Measure) -> impl Iterator<Item = u64> + Clone {
        self.amounts.iter().map(move |all| all.get(context).map_or(0, |it| it[measure]))
    }

    /// The contexts, beginning with those that have the largest share of any measure's changes.
    fn ranked(&self) -> Vec<usize> {
        let mut shares = vec![0; self.contexts.len()];
        for measure in Measure::ALL {
            let swing = |context| {
                let series = self.series(context, measure);
                (series.clone().max().unwrap_or(0) - series.min().unwrap_or(0)) as f64
            };
            let swings = Vec::from_iter((0..shares.len()).map(swing));
            let all = swings.iter().sum::<f64>().max(1.0);
            for (share, swing) in shares.iter_mut().zip(swings) {
                *share = ((swing / all * 1e15) as u64).max(*share);
            }
        }
        let mut contexts = Vec::from_iter(0..shares.len());
        contexts.sort_by_key(|&it| Reverse(shares[it]));
        contexts
    }

    fn into_chart(self, last: &Snapshot, stored: usize, filter: Option<Fact>) -> HistoryChart {
        let (ranked, mut calls) = (self.ranked(), Calls::default());
        let (shown, others) = ranked.split_at(ranked.len().min(MAX_CONTEXTS));
        // Each row has its key, and the contexts that it adds up.
        let mut rows = Vec::from_iter(shown.iter().map(|&context| {
            let (stack, truncation, is_mapping) = &self.contexts[context];
            let stack = stack.iter().map(|&it| calls.intern(self.calls.get(it).clone()));
            ((stack.collect(), *truncation, *is_mapping), vec![context])
        }));
        for is_mapping in [false, true] {
            let alike = others.iter().copied().filter(|&it| self.contexts[it].2 == is_mapping);
            let alike = Some(Vec::from_iter(alike)).filter(|it| !it.is_empty());
            rows.extend(
                alike.map(|it| ((vec![calls.intern(other_contexts())], None, is_mapping), it)),
            );
        }

        let changes = |measure: Measure| {
            let rows = rows.iter().filter(|_| measure.is_in(last));
            rows.map(|(_, contexts)| self.changes(contexts, measure)).collect()
        };
        let column = |it: Measure| Column::new(it, it.why_unavailable(last), [].into_iter());
        let fewer = (self.times.len() < stored).then(|| {
            format!(
                "the timeline has {} of the {} stored",
                self.times.len(),
                counted(stored as u64, "snapshot")
            )
        });
        let pooled = (!others.is_empty()).then(|| {
            format!("the {} contexts that changed least are added up", number(others.len() as u64))
        });
        let facts = [fewer, pooled].into_iter().flatten().map(Fact::plain).chain(filter).collect();
        let columns = Measure::ALL.map(column).into();
        let mut profile = PageData::new(overview::title(last), facts, columns, Measure::Live);
        profile.set_stacks(
            &calls,
            rows.iter().map(|((stack, cut, _), _): &(Key, _)| (stack.clone(), *cut)),
        );
        profile.mappings = (0..rows.len()).filter(|&row| rows[row].0.2).collect();
        let changes = Measure::ALL.map(changes).into();
        let Self { times, resident, inexact, .. } = self;
        HistoryChart { times_ms: times, resident, inexact, changes, profile }
    }

    fn changes(&self, contexts: &[usize], measure: Measure) -> Vec<i128> {
        let mut sums = vec![0; self.times.len()];
        for &context in contexts {
            sums.iter_mut()
                .zip(self.series(context, measure))
                .for_each(|(sum, it)| *sum += i128::from(it));
        }
        sums.into_iter().scan(0, |before, sum| Some(sum - std::mem::replace(before, sum))).collect()
    }
}

fn other_contexts() -> Call {
    Call {
        function: None,
        position: Position::Within(Some(OTHER_CONTEXTS.into())),
        is_inline: false,
        is_python: false,
        is_standard: true,
        is_site: true,
    }
}
