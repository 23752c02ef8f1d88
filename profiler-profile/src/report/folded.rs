//! Folded stacks, as flamegraph.pl, inferno and speedscope read them.

use std::collections::BTreeMap;
use std::io::{self, Write};

use super::calls::Calls;
use super::{Measure, overview};
use crate::snapshot::View;

/// One line for each chain of functions, from the process to the leaf.
pub fn write(view: &View, measure: Measure, out: &mut dyn Write) -> io::Result<()> {
    let mappings = (measure == Measure::Mapped).then(|| View::of_mappings(view.snapshot));
    let (view, mut calls) = (mappings.as_ref().unwrap_or(view), Calls::default());
    let stacks = calls.stacks(view);
    // The format cannot escape its separator, which occurs in Rust's array types.
    let frame = |name: String| name.replace(';', ",");
    let names: Vec<_> = calls.all.iter().map(|call| frame(call.name())).collect();

    let mut values = BTreeMap::<_, u64>::new();
    for (context, stack) in view.contexts.iter().zip(stacks) {
        if let value @ 1.. = measure.of_context(context, view.snapshot) {
            let truncation = context.truncation().map(|_| super::TRUNCATED_ROOT);
            let callees = stack.iter().rev().map(|&call| names[call as usize].as_str());
            let sum =
                values.entry(Vec::from_iter(truncation.into_iter().chain(callees))).or_default();
            *sum = sum.saturating_add(value);
        }
    }
    let process = frame(overview::process(view.snapshot));
    for (chain, value) in values {
        write!(out, "{process}")?;
        chain.iter().try_for_each(|name| write!(out, ";{name}"))?;
        writeln!(out, " {value}")?;
    }
    Ok(())
}
