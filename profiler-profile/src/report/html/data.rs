//! The data that the page receives for one profile. `page/profile.js` reads it.

use rustc_hash::FxHashMap;
use serde::Serialize;

use crate::report::calls::Calls;
use crate::report::overview::{self, Fact};
use crate::report::{Filter, Measure, NO_STACK, TRUNCATED_ROOT, accesses, candidates, suspects};
use crate::snapshot::{Timeline, Truncation, View};
use crate::terminal::wording;

const STRIP_CELLS: usize = 64;

/// Stored by column, which is smaller and faster to parse than one object for each context.
#[derive(Default, Serialize)]
pub struct PageData {
    pub title: String,
    pub facts: Vec<Fact>,
    columns: Vec<Column>,
    opening_column: &'static str,
    /// The string table. Frames and notes hold indices into it.
    texts: Vec<String>,
    /// For each frame: its name, short name, position and [`flags`].
    frames: Vec<[u32; 4]>,
    /// The stacks, sorted and prefix-compressed, each beginning at its root. An entry is the number
    /// of frames shared with the previous stack, the number of other frames, and those frames.
    stacks: Vec<u32>,
    /// The context that each entry of `stacks` belongs to.
    order: Vec<u32>,
    /// For each context: how far its site is from the leaf.
    site_depths: Vec<usize>,
    /// For each context: the sentences shown with its stack.
    notes: Vec<Vec<u32>>,
    classes: Vec<&'static str>,
    /// The heat strips: a context, its cells, and the label of the right end.
    strips: Vec<(usize, Vec<u64>, String)>,
    suspects: Vec<(usize, String)>,
    candidates: Vec<(usize, String)>,
    /// How to measure the candidates.
    next_step: String,
    timeline: Option<Timeline>,
    /// The size-lifetime histogram: a size bucket, a lifetime bucket, and their block count.
    size_lifetimes: Vec<(u8, u8, u64)>,
    /// Caveats that are shown under the two charts.
    chart_notes: Vec<&'static str>,
    #[serde(skip)]
    text_indices: FxHashMap<String, u32>,
}

mod flags {
    pub const INLINE: u32 = 1;
    pub const STANDARD: u32 = 2;
}

#[derive(Serialize)]
pub struct Column {
    name: &'static str,
    heading: &'static str,
    noun: &'static str,
    /// If this is set, `values` is empty.
    why_unavailable: Option<String>,
    values: Vec<u64>,
    /// Only in a diff.
    old_values: Option<Vec<u64>>,
}

impl Column {
    pub fn new(measure: Measure, why_not: Option<&str>, values: impl Iterator<Item = u64>) -> Self {
        Self {
            name: measure.name(),
            heading: measure.heading(),
            noun: measure.noun(),
            values: if why_not.is_none() { values.collect() } else { Vec::new() },
            why_unavailable: why_not.map(str::to_owned),
            old_values: None,
        }
    }

    pub fn beside(self, old_values: impl Iterator<Item = u64>) -> Self {
        Self { old_values: Some(old_values.take(self.values.len()).collect()), ..self }
    }
}

impl PageData {
    pub fn of(view: &View, filter: &Filter, sort: Option<Measure>) -> Self {
        let (snapshot, capture) = (view.snapshot, &view.snapshot.capture);
        let column = |measure: Measure| {
            let values = view.contexts.iter().map(|it| measure.of(it.stats(), snapshot));
            Column::new(measure, measure.why_unavailable(snapshot), values)
        };
        let mut profile = Self::new(
            overview::title(snapshot),
            overview::facts(view, filter),
            Measure::ALL.map(column).into(),
            sort.unwrap_or_else(|| default_measure(view)),
        );
        let mut calls = Calls::default();
        let stacks = calls.stacks(view).into_iter();
        profile.set_stacks(&calls, stacks.zip(view.contexts.iter().map(|it| it.truncation())));

        for (index, context) in view.contexts.iter().enumerate() {
            let (stats, verdict) = (context.stats(), accesses::verdict(context.stats(), capture));
            profile.classes.push(if verdict.is_some() { stats.class(capture).name() } else { "" });
            let blocks = overview::blocks(stats, snapshot);
            profile.add_notes(index, [blocks].into_iter().chain(verdict));
            let strips = accesses::strips(stats, STRIP_CELLS).into_iter();
            profile.strips.extend(strips.map(|strip| (index, strip.cells, strip.end)));
        }
        profile.suspects = suspects(view).iter().map(|it| (it.context, it.rate())).collect();
        profile.candidates = candidates(view).iter().map(|it| (it.context, it.rate())).collect();
        profile.next_step = candidates::next_step(snapshot);
        profile.timeline = Some(capture.timeline.clone()).filter(|it| it.step_ns > 0);
        profile.size_lifetimes = capture.size_lifetimes.cells().collect();
        let is_windowed = capture.coverage.unprobed_ns > 0;
        let gaps = is_windowed.then_some("Nothing was seen while the probes were off.");
        let unfiltered = filter.note().map(|_| "Of the whole process, without the filter.");
        profile.chart_notes = gaps.into_iter().chain(unfiltered).collect();
        profile
    }

    pub fn new(title: String, facts: Vec<Fact>, columns: Vec<Column>, opening: Measure) -> Self {
        Self { title, facts, columns, opening_column: opening.name(), ..Self::default() }
    }

    /// Takes one stack for each context, leaf first.
    pub fn set_stacks(
        &mut self,
        calls: &Calls,
        stacks: impl Iterator<Item = (Vec<u32>, Option<Truncation>)>,
    ) {
        for call in &calls.all {
            let position =
                if call.function.is_some() { call.position.to_string() } else { String::new() };
            let inline = if call.is_inline { flags::INLINE } else { 0 };
            let standard = if call.is_standard { flags::STANDARD } else { 0 };
            self.add_frame(call.name(), position, inline | standard);
        }
        let [truncated_root, no_stack] = [TRUNCATED_ROOT, NO_STACK]
            .map(|name| self.add_frame(name.to_owned(), String::new(), flags::STANDARD));

        let mut sorted = Vec::new();
        for (index, (mut stack, truncation)) in stacks.enumerate() {
            self.site_depths.push(calls.site_depth(&stack).unwrap_or(0));
            self.notes.push(Vec::new());
            self.add_notes(index, truncation.map(overview::truncation_note));
            if stack.is_empty() {
                stack.push(no_stack);
            }
            stack.extend(truncation.map(|_| truncated_root));
            stack.reverse();
            sorted.push((stack, index as u32));
        }
        sorted.sort_unstable();
        let mut last: &[u32] = &[];
        for (stack, index) in &sorted {
            let shared = stack.iter().zip(last).take_while(|(own, other)| own == other).count();
            self.stacks.extend([shared as u32, (stack.len() - shared) as u32]);
            self.stacks.extend(&stack[shared..]);
            self.order.push(*index);
            last = stack;
        }
    }

    pub fn add_notes(&mut self, context: usize, notes: impl IntoIterator<Item = String>) {
        for note in notes {
            let text = self.text(note);
            self.notes[context].push(text);
        }
    }

    fn add_frame(&mut self, name: String, position: String, flags: u32) -> u32 {
        let short_name = self.text(wording::shortened(&name));
        let frame = [self.text(name), short_name, self.text(position), flags];
        self.frames.push(frame);
        self.frames.len() as u32 - 1
    }

    fn text(&mut self, text: String) -> u32 {
        *self.text_indices.entry(text).or_insert_with_key(|text| {
            self.texts.push(text.clone());
            self.texts.len() as u32 - 1
        })
    }
}

/// Live bytes for a running process, and peak bytes for one that has ended.
fn default_measure(view: &View) -> Measure {
    let measure =
        if view.snapshot.capture.ending.is_final() { Measure::Peak } else { Measure::Live };
    let is_useful = measure.is_in(view.snapshot) && measure.total(view.snapshot) > 0;
    if is_useful { measure } else { Measure::Allocated }
}
