//! The data that the page receives for one profile. `page/profile.js` reads it.

use rustc_hash::FxHashMap;
use serde::Serialize;

use super::history::HistoryChart;
use super::memory::MemoryChart;
use super::strip::Strip;
use crate::export::folder_name;
use crate::report::accesses::Histogram;
use crate::report::calls::Calls;
use crate::report::overview::{self, Fact};
use crate::report::{
    Filter, Measure, NO_STACK, TRUNCATED_ROOT, accesses, candidates, reasons, suspects,
};
use crate::snapshot::{Capture, ContextStats, Timeline, Truncation, View};
use crate::terminal::wording;

const NO_PYTHON: &str = "(no Python frames)";

/// Stored by column, which is smaller and faster to parse than one object for each context.
#[derive(Default, Serialize)]
pub struct PageData {
    /// Names the process in a link. A diff has none.
    #[serde(skip)]
    pub id: String,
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
    /// The frame that stands for a stack without Python frames, while native ones are hidden.
    no_python_frame: u32,
    /// The contexts that are the program's own mappings, and not of its heap.
    pub mappings: Vec<usize>,
    /// For each context of the heap: its class, and the reason for that.
    classes: Vec<[u32; 2]>,
    strips: Vec<Strip>,
    suspects: Vec<(usize, String)>,
    candidates: Vec<(usize, String)>,
    /// How to measure the candidates.
    next_step: String,
    memory: Option<MemoryChart>,
    pub(super) history: Option<Box<HistoryChart>>,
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
    /// It stands for missing frames.
    pub const MARKER: u32 = 4;
    pub const PYTHON: u32 = 8;
}

#[derive(Serialize)]
pub struct Column {
    name: &'static str,
    heading: &'static str,
    noun: &'static str,
    of_mappings: bool,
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
            of_mappings: measure == Measure::Mapped,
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
    pub fn of(heap: &View, filter: &Filter, sort: Option<Measure>) -> Self {
        let (snapshot, capture) = (heap.snapshot, &heap.snapshot.capture);
        // The heap's contexts have the same indices in both views.
        let with_mappings = (!snapshot.mappings.is_empty()).then(|| View::with_mappings(snapshot));
        let view = with_mappings.as_ref().unwrap_or(heap);
        let column = |measure: Measure| {
            let values = view.contexts.iter().map(|it| measure.of_context(it, snapshot));
            Column::new(measure, measure.why_unavailable(snapshot), values)
        };
        let mut profile = Self::new(
            overview::title(snapshot),
            overview::facts(heap, filter),
            Measure::ALL.map(column).into(),
            sort.unwrap_or_else(|| default_measure(view)),
        );
        profile.id = folder_name(&snapshot.process);
        let mut calls = Calls::default();
        let stacks = calls.stacks(view).into_iter();
        profile.set_stacks(&calls, stacks.zip(view.contexts.iter().map(|it| it.truncation())));

        for (index, context) in view.contexts.iter().enumerate() {
            profile.add_notes(index, [overview::contents(context, snapshot)]);
            match context.is_mapping {
                true => profile.mappings.push(index),
                false => profile.add_accesses(index, context.stats(), capture),
            }
        }
        profile.suspects = suspects(heap).iter().map(|it| (it.context, it.rate())).collect();
        profile.candidates = candidates(heap).iter().map(|it| (it.context, it.rate())).collect();
        profile.next_step = candidates::next_step(snapshot);
        profile.memory = MemoryChart::of(snapshot);
        // That sentence stands above the chart instead.
        let growth = profile.memory.as_ref().and_then(|it| it.sentence.as_ref());
        profile.facts.retain(|fact| Some(&fact.text) != growth);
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
            let python = if call.is_python { flags::PYTHON } else { 0 };
            self.add_frame(call.name(), position, inline | standard | python);
        }
        let [truncated_root, no_stack, no_python] =
            [TRUNCATED_ROOT, NO_STACK, NO_PYTHON].map(|name| {
                self.add_frame(name.to_owned(), String::new(), flags::STANDARD | flags::MARKER)
            });
        self.no_python_frame = no_python;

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

    fn add_accesses(&mut self, context: usize, stats: &ContextStats, capture: &Capture) {
        let reason = stats.reason(capture);
        let class = reason.class().name().replace('_', " ");
        let why = reasons::explain(reason, stats, capture);
        let verdict =
            accesses::verdict(stats, capture).unwrap_or_else(|| format!("{class}: {why}"));
        self.add_notes(context, [format!("its class is {verdict}")]);
        let texts = [class, why].map(|it| self.text(it));
        self.classes.push(texts);
        self.strips.extend(Histogram::all_of(stats).map(|it| Strip::new(context, &it)));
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
