//! The diff as text.

use std::io::{self, Write};

use super::{Change, Diff, growth};
use crate::report::Measure;
use crate::report::text::{write_facts, write_stack};
use crate::snapshot::MemoryPart;
use crate::terminal::palette::{ASIDE, BAD, GOOD, HEADING, Palette};
use crate::terminal::wording::{bytes, counted};

pub fn write(diff: &Diff, rows: usize, palette: Palette, out: &mut dyn Write) -> io::Result<()> {
    writeln!(out, "{}", palette.paint(HEADING, format!("== {}", diff.title())))?;
    write_facts(&diff.facts(), palette, out)?;

    let row = |[name, old, new, change]: [&str; 4]| {
        format!("  {name:<12} {old:>14} {new:>14} {change:>14}")
    };
    writeln!(out, "\n{}", palette.paint(ASIDE, row(["", "old", "new", "change"])))?;
    for measure in diff.known_measures() {
        let totals = diff.totals(measure);
        let [old, new] = totals.map(|total| measure.cell(total));
        let change = signed(growth(totals), |amount| measure.cell(amount));
        writeln!(out, "{}", row([measure.heading(), &old, &new, &change]))?;
    }
    write_memory(diff, palette, out)?;

    let measure = diff.measure;
    let grown: Vec<_> = diff.changes.iter().take_while(|it| it.growth(measure) > 0).collect();
    let shrunk: Vec<_> =
        diff.changes.iter().rev().take_while(|it| it.growth(measure) < 0).collect();
    if grown.is_empty() && shrunk.is_empty() {
        return writeln!(out, "\nNo context differs in {}", measure.noun());
    }
    for (verb, style, changes) in [("grew", BAD, grown), ("shrank", GOOD, shrunk)] {
        if !changes.is_empty() {
            let heading = format!(
                "{} {verb} in {}",
                counted(changes.len() as u64, "context"),
                measure.noun()
            );
            writeln!(out, "\n{}", palette.paint(HEADING, heading))?;
        }
        for change in changes.iter().take(rows) {
            let amount = signed(change.growth(measure), |amount| measure.amount(amount));
            writeln!(out, "  {}  {}", palette.paint(style, amount), detail(change, measure))?;
            let calls = change.stack.iter().map(|&call| diff.calls.get(call).clone());
            write_stack(calls, change.truncation, palette, out)?;
        }
    }
    Ok(())
}

/// Unless both sides know a part, it counts as unattributed on both.
fn write_memory(diff: &Diff, palette: Palette, out: &mut dyn Write) -> io::Result<()> {
    let (Some(old), Some(new)) = (diff.old.memory, diff.new.memory) else { return Ok(()) };
    if old == new {
        return writeln!(out, "\n  The resident memory was not measured again between the two.");
    }
    let row = |[name, old, new, change]: [&str; 4]| {
        format!("  {name:<22} {old:>10} {new:>14} {change:>14}")
    };
    writeln!(out, "\n{}", palette.paint(ASIDE, row(["resident", "old", "new", "change"])))?;
    let known = MemoryPart::ALL.into_iter().filter(|&it| it != MemoryPart::Unattributed);
    let mut rows =
        Vec::from_iter(known.filter_map(|it| Some((it.label(), [old.get(it)?, new.get(it)?]))));
    let all = [old.resident(), new.resident()];
    let rest =
        [0, 1].map(|side| rows.iter().fold(all[side], |rest, it| rest.saturating_sub(it.1[side])));
    rows.extend([
        (MemoryPart::Unattributed.label(), rest),
        ("in all", all),
        ("in swap", [old.swap, new.swap]),
    ]);
    rows.into_iter().filter(|it| it.1 != [0, 0]).try_for_each(|(label, both)| {
        let ([old, new], change) = (both.map(bytes), signed(growth(both), bytes));
        writeln!(out, "{}", row([label, &old, &new, &change]))
    })
}

fn detail(change: &Change, measure: Measure) -> String {
    let [old, new] = change.values(measure).map(|value| measure.cell(value));
    let note = change.note().map_or(String::new(), |note| format!("; {note}"));
    format!("from {old} to {new}{note}")
}

fn signed(growth: i128, amount: impl Fn(u64) -> String) -> String {
    let sign = ["-", "", "+"][(growth.signum() + 1) as usize];
    format!("{sign}{}", amount(growth.unsigned_abs() as u64))
}
