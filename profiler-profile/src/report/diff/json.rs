//! The diff as JSON. Scripts depend on its member names.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::io::{self, Write};

use serde::Serialize;

use super::{Change, Diff, Side};
use crate::report::Measure;
use crate::report::calls::{Call, Position};
use crate::report::json_stream::{close_list, object, open_list, separate};
use crate::report::measure::Amounts;
use crate::report::memory::Reading;
use crate::snapshot::Truncation;

const VERSION: u32 = 1;

/// Each measure under its name in the JSON report, or null if it was not measured.
type Values = BTreeMap<&'static str, Option<u64>>;

pub fn write(diff: &Diff, limit: Option<usize>, mut out: &mut dyn Write) -> io::Result<()> {
    let differs = |change: &&Change| diff.known_measures().any(|it| change.growth(it) != 0);
    let mut changes = Vec::from_iter(diff.changes.iter().filter(differs));
    let all = changes.len();
    if let Some(limit) = limit {
        changes.sort_by_key(|change| Reverse(change.growth(diff.measure).abs()));
        changes.truncate(limit);
        changes.sort_by_key(|change| Reverse(change.growth(diff.measure)));
    }
    let head = object! {
        version: VERSION,
        measure: member(diff.measure),
        growth: diff.growth(),
        since: &diff.since,
        old: totals(diff, &diff.old),
        new: totals(diff, &diff.new),
        omitted_contexts: all - changes.len(),
    };
    open_list(&mut out, &head, &[], "contexts")?;
    for (index, change) in changes.into_iter().enumerate() {
        separate(&mut out, index, "")?;
        serde_json::to_writer(&mut out, &context(diff, change))?;
    }
    close_list(&mut out)?;
    writeln!(out)
}

fn totals(diff: &Diff, side: &Side) -> impl Serialize {
    object! {
        processes: side.processes,
        exact: side.inexact.is_empty() && side.skipped.is_empty(),
        duration_ms: side.durations().map(|[_, longest]| longest as f64 / 1e6),
        taken_unix_ms: side.period(),
        memory: side.memory.as_ref().map(Reading),
        #[serde(flatten)]
        values: values(diff, side.totals),
    }
}

fn context(diff: &Diff, change: &Change) -> impl Serialize {
    object! {
        kind: if change.is_mapping { "mmap" } else { "heap" },
        growth: change.growth(diff.measure),
        old: change.old.map(|amounts| values(diff, amounts)),
        new: change.new.map(|amounts| values(diff, amounts)),
        pooled: change.is_pooled,
        cut: change.truncation.map(Truncation::name),
        site: diff.calls.site_depth(&change.stack),
        frames: Vec::from_iter(change.stack.iter().map(|&call| frame(diff.calls.get(call)))),
    }
}

fn frame(call: &Call) -> impl Serialize {
    let (file, line, offset) = match &call.position {
        Position::Source { file, line, .. } => (Some(file), Some(*line), None),
        Position::Code { module, offset, .. } => (module.as_ref(), None, Some(*offset)),
        Position::Within(file) => (file.as_ref(), None, None),
    };
    let inline = call.is_inline;
    object! { function: &call.function, file: file, line: line, offset: offset, inline: inline }
}

fn values(diff: &Diff, amounts: Amounts) -> Values {
    let value = |measure| (!diff.unavailable.contains_key(&measure)).then_some(amounts[measure]);
    Measure::ALL.map(|measure| (member(measure), value(measure))).into()
}

fn member(measure: Measure) -> &'static str {
    match measure {
        Measure::Live => "live_bytes",
        Measure::Peak => "peak_bytes",
        Measure::Allocated => "alloc_bytes",
        Measure::Count => "alloc_count",
        Measure::ShortLived => "short_lived_bytes",
        Measure::Cold => "cold_bytes",
        Measure::Mapped => "mapped_bytes",
    }
}
