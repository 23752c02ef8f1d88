//! Pairs the contexts of two profiles, whose addresses and lines may all differ.
//!
//! Stacks are first grouped by their functions. If one side of a group has all the call positions
//! of the other, stacks are paired by those positions. Otherwise the calls have moved and cannot be
//! paired, so the whole group becomes one context.

use std::collections::BTreeMap;
use std::hash::Hash;

use super::Change;
use crate::IndexSet;
use crate::report::calls::{Call, Calls, Position};
use crate::report::measure::Amounts;
use crate::snapshot::Truncation;

pub struct Stack {
    /// Leaf first.
    pub calls: Vec<u32>,
    pub truncation: Option<Truncation>,
    pub amounts: Amounts,
    pub is_mapping: bool,
}

/// Each side's stacks, by the positions of their calls.
type Group = [BTreeMap<Vec<u32>, Stack>; 2];

pub fn pair(old: Vec<Stack>, new: Vec<Stack>, calls: &mut Calls) -> Vec<Change> {
    let (functions, positions) = (numbered(calls, function), numbered(calls, position));
    let mut groups = BTreeMap::<_, Group>::new();
    for (side, stacks) in [old, new].into_iter().enumerate() {
        for stack in stacks {
            let key = |numbers: &[u32]| {
                Vec::from_iter(stack.calls.iter().map(|&it| numbers[it as usize]))
            };
            let (group, amounts) = (
                groups.entry((stack.is_mapping, key(&functions), stack.truncation)).or_default(),
                stack.amounts,
            );
            group[side]
                .entry(key(&positions))
                .and_modify(|known| known.amounts = known.amounts.plus(amounts))
                .or_insert(stack);
        }
    }

    let mut changes = Vec::new();
    for [mut old, new] in groups.into_values() {
        let covers = |all: &BTreeMap<_, _>, some: &BTreeMap<_, _>| {
            some.keys().all(|at| all.contains_key(at))
        };
        if covers(&new, &old) || covers(&old, &new) {
            for (at, stack) in new {
                changes.push(change(old.remove(&at).as_slice(), &[stack], calls));
            }
            changes.extend(old.into_values().map(|stack| change(&[stack], &[], calls)));
        } else {
            let [old, new] = [old, new].map(|side| Vec::from_iter(side.into_values()));
            changes.push(change(&old, &new, calls));
        }
    }
    changes
}

fn change(old: &[Stack], new: &[Stack], calls: &mut Calls) -> Change {
    let sum = |stacks: &[Stack]| stacks.iter().map(|stack| stack.amounts).reduce(Amounts::plus);
    let shown = if new.is_empty() { old } else { new };
    let mut stack = shown[0].calls.clone();
    for (depth, call) in stack.iter_mut().enumerate() {
        // The stacks differ at this depth, so no single line can be shown.
        if shown.iter().any(|other| other.calls[depth] != *call) {
            let known = calls.get(*call).clone();
            *call = calls.intern(Call { position: known.position.without_line(), ..known });
        }
    }
    let Stack { truncation, is_mapping, .. } = shown[0];
    let is_pooled = old.len() > 1 || new.len() > 1;
    Change { stack, truncation, old: sum(old), new: sum(new), is_pooled, is_mapping }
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
