//! Pairs the contexts of two profiles, whose addresses and lines may all differ.
//!
//! Stacks are first grouped by their functions. If one side of a group has all the call positions
//! of the other, stacks are paired by those positions. Otherwise the calls have moved and cannot be
//! paired, so the whole group becomes one context.

use std::hash::Hash;

use indexmap::map::{Entry, IndexMap};
use rustc_hash::{FxBuildHasher, FxHashMap};

use super::Change;
use crate::IndexSet;
use crate::report::calls::{Call, Calls, Position};
use crate::report::measure::Amounts;
use crate::snapshot::{Location, MergedContext, Snapshot, Truncation, View};

struct Stack {
    /// Leaf first.
    calls: Vec<u32>,
    truncation: Option<Truncation>,
    sides: Sides,
    is_mapping: bool,
}

/// The stacks of both sides. Equal ones are added up at once, as many processes run one program.
#[derive(Default)]
pub struct Stacks {
    calls: Calls,
    /// By its calls, its truncation, and whether it is of mappings.
    all: IndexMap<(Vec<u32>, Option<Truncation>, bool), Sides, FxBuildHasher>,
}

/// The old and the new. `None` where that side has no such stack.
type Sides = [Option<Amounts>; 2];

impl Stacks {
    /// The old side is 0, and the new one 1.
    pub fn add(&mut self, side: usize, snapshot: &Snapshot) {
        let view = View::with_mappings(snapshot);
        let rows = self.rows_of(&view);
        self.add_amounts(side, &view, &rows);
    }

    /// For two snapshots of one recording. Its tables only grow, so the old contexts can be found
    /// by their indices, which is much quicker than by their frames.
    pub fn add_both(&mut self, old: &Snapshot, new: &Snapshot) {
        let [old_view, new_view] = [old, new].map(View::with_mappings);
        let rows = self.rows_of(&new_view);
        self.add_amounts(1, &new_view, &rows);
        let known = FxHashMap::from_iter(new_view.contexts.iter().map(identity).zip(rows));
        let found = old_view.contexts.iter().map(|it| known.get(&identity(it)).copied());
        let found = has_tables_of(new, old).then(|| found.collect()).flatten();
        let rows: Vec<_> = found.unwrap_or_else(|| self.rows_of(&old_view));
        self.add_amounts(0, &old_view, &rows);
    }

    /// For each context, an index into `all`.
    fn rows_of(&mut self, view: &View) -> Vec<usize> {
        let row = |(context, calls): (&MergedContext, _)| {
            let entry = self.all.entry((calls, context.truncation(), context.is_mapping));
            let row = entry.index();
            entry.or_default();
            row
        };
        view.contexts.iter().zip(self.calls.stacks(view)).map(row).collect()
    }

    fn add_amounts(&mut self, side: usize, view: &View, rows: &[usize]) {
        for (context, &row) in view.contexts.iter().zip(rows) {
            add_to(&mut self.all[row][side], Some(Amounts::of(context, view.snapshot)));
        }
    }

    pub fn plus(mut self, other: Self) -> Self {
        let own_calls = Vec::from_iter(other.calls.all.into_iter().map(|it| self.calls.intern(it)));
        for (mut key, sides) in other.all {
            key.0.iter_mut().for_each(|call| *call = own_calls[*call as usize]);
            let own = self.all.entry(key).or_default();
            own.iter_mut().zip(sides).for_each(|(own, other)| add_to(own, other));
        }
        self
    }

    pub fn pair(self) -> (Vec<Change>, Calls) {
        let Self { mut calls, all } = self;
        let (functions, positions) = (numbered(&calls, function), numbered(&calls, position));
        let key = |stack: &[u32], numbers: &[u32]| {
            Vec::from_iter(stack.iter().map(|&it| numbers[it as usize]))
        };
        let mut groups = IndexMap::<_, Vec<Stack>, FxBuildHasher>::default();
        for ((calls, truncation, is_mapping), sides) in all {
            let group = groups.entry((key(&calls, &functions), truncation, is_mapping));
            let group = group.or_insert_with(|| Vec::with_capacity(1));
            group.push(Stack { calls, truncation, sides, is_mapping });
        }

        let mut changes = Vec::new();
        for mut group in groups.into_values() {
            if group.len() > 1 {
                group = by_position(group, |stack| key(stack, &positions));
            }
            let has_all = |side: usize| group.iter().all(|it| it.sides[side].is_some());
            if has_all(0) || has_all(1) {
                changes.extend(group.chunks(1).map(|stack| change(stack, &mut calls)));
            } else {
                changes.push(change(&group, &mut calls));
            }
        }
        (changes, calls)
    }
}

fn identity<'a>(context: &'a MergedContext) -> (&'a [u32], Option<Truncation>, bool) {
    (context.measured_stack(), context.truncation(), context.is_mapping)
}

fn has_tables_of(new: &Snapshot, old: &Snapshot) -> bool {
    let is_same = |(new, old): (&Location, &Location)| {
        (new.module, new.offset, &new.frames) == (old.module, old.offset, &old.frames)
    };
    new.modules.starts_with(&old.modules) && new.locations.iter().zip(&old.locations).all(is_same)
}

fn add_to(sum: &mut Option<Amounts>, other: Option<Amounts>) {
    *sum = sum.iter().copied().chain(other).reduce(Amounts::plus);
}

/// Adds up the stacks whose calls have the same positions. The new side's lines are kept.
fn by_position(group: Vec<Stack>, positions: impl Fn(&[u32]) -> Vec<u32>) -> Vec<Stack> {
    let mut sums = IndexMap::<_, Stack, FxBuildHasher>::default();
    for stack in group {
        match sums.entry(positions(&stack.calls)) {
            Entry::Vacant(entry) => _ = entry.insert(stack),
            Entry::Occupied(mut entry) => {
                let sum = entry.get_mut();
                if sum.sides[1].is_none() && stack.sides[1].is_some() {
                    sum.calls = stack.calls;
                }
                sum.sides.iter_mut().zip(stack.sides).for_each(|(sum, it)| add_to(sum, it));
            }
        }
    }
    sums.into_values().collect()
}

fn change(stacks: &[Stack], calls: &mut Calls) -> Change {
    let on = |side: usize| stacks.iter().filter(move |it| it.sides[side].is_some());
    let shown = Vec::from_iter(on(usize::from(on(1).next().is_some())));
    let mut stack = shown[0].calls.clone();
    for (depth, call) in stack.iter_mut().enumerate() {
        // The stacks differ at this depth, so no single line can be shown.
        if shown.iter().any(|other| other.calls[depth] != *call) {
            let known = calls.get(*call).clone();
            *call = calls.intern(Call { position: known.position.without_line(), ..known });
        }
    }
    let Stack { truncation, is_mapping, .. } = *shown[0];
    let [old, new] =
        [0, 1].map(|side| stacks.iter().filter_map(|it| it.sides[side]).reduce(Amounts::plus));
    let is_pooled = on(0).count() > 1 || on(1).count() > 1;
    Change { stack, truncation, old, new, is_pooled, is_mapping }
}

/// Numbers the calls so that calls with equal keys get the same number.
fn numbered<'a, K: Hash + Eq>(calls: &'a Calls, key: fn(&'a Call) -> K) -> Vec<u32> {
    let mut keys = IndexSet::default();
    calls.all.iter().map(|call| keys.insert_full(key(call)).0 as u32).collect()
}

/// An unsymbolized call is identified by its module. The executable's name is ignored, because it
/// may have been renamed.
fn function(call: &Call) -> (Option<&str>, Option<&str>) {
    match (&call.function, &call.position) {
        // Names such as `<module>` occur in many files, whose directory may change with a release.
        (Some(function), Position::Source { file, .. }) if call.is_python => {
            (Some(function), file.rsplit('/').next())
        }
        (Some(function), _) => (Some(without_clone_suffix(function)), None),
        (None, Position::Code { is_main: true, .. }) => (None, Some("")),
        (None, Position::Code { module, .. }) => (None, module.as_deref()),
        (None, _) => (None, None),
    }
}

/// Compilers number their specialised copies of a function anew in each build.
fn without_clone_suffix(function: &str) -> &str {
    const MARKS: [&str; 7] =
        [" [clone ", ".constprop.", ".isra.", ".part.", ".lto_priv.", ".llvm.", ".cold"];
    let end = MARKS.iter().filter_map(|mark| function.find(mark)).min();
    &function[..end.unwrap_or(function.len())]
}

/// Lines are relative to the function's declaration, so that an edit above it changes nothing.
fn position(call: &Call) -> (u64, Option<u32>) {
    match call.position {
        Position::Source { line, column, function_line, .. } => {
            (line.wrapping_sub(function_line).into(), Some(column))
        }
        Position::Code { offset, .. } => (offset, None),
        Position::Within(_) => (0, None),
    }
}
