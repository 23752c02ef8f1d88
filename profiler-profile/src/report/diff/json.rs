//! A diff for scripts, which depend on its names.

use std::collections::BTreeMap;
use std::io::{self, Write};

use serde::{Serialize, Serializer};

use super::{Change, Diff, Side};
use crate::report::Measure;
use crate::report::calls::{Call, Position};
use crate::report::measure::Amounts;
use crate::snapshot::Truncation;

const VERSION: u32 = 1;

/// By the names of the JSON report. Null where a measure is not known.
type Values = BTreeMap<&'static str, Option<u64>>;

#[derive(Serialize)]
struct Report<'a> {
    version: u32,
    measure: &'static str,
    growth: i128,
    old: Totals,
    new: Totals,
    #[serde(serialize_with = "changed_contexts")]
    contexts: &'a Diff,
}

#[derive(Serialize)]
struct Totals {
    processes: u64,
    exact: bool,
    #[serde(flatten)]
    values: Values,
}

#[derive(Serialize)]
struct Context<'a> {
    growth: i128,
    old: Option<Values>,
    new: Option<Values>,
    pooled: bool,
    cut: Option<&'static str>,
    frames: Vec<Frame<'a>>,
}

#[derive(Serialize)]
struct Frame<'a> {
    function: Option<&'a str>,
    file: Option<&'a str>,
    line: Option<u32>,
    offset: Option<u64>,
    inline: bool,
}

pub fn write(diff: &Diff, out: &mut dyn Write) -> io::Result<()> {
    let totals = |side: &Side| Totals {
        processes: side.processes,
        exact: side.doubts.is_empty(),
        values: values(diff, side.totals),
    };
    let report = Report {
        version: VERSION,
        measure: member(diff.measure),
        growth: diff.growth(),
        old: totals(&diff.old),
        new: totals(&diff.new),
        contexts: diff,
    };
    serde_json::to_writer(&mut *out, &report)?;
    writeln!(out)
}

fn changed_contexts<S: Serializer>(diff: &&Diff, serializer: S) -> Result<S::Ok, S::Error> {
    let differs = |change: &&Change| diff.known_measures().any(|it| change.growth(it) != 0);
    serializer.collect_seq(diff.changes.iter().filter(differs).map(|change| Context {
        growth: change.growth(diff.measure),
        old: change.old.map(|amounts| values(diff, amounts)),
        new: change.new.map(|amounts| values(diff, amounts)),
        pooled: change.is_pooled,
        cut: change.cut.map(Truncation::name),
        frames: change.stack.iter().map(|&call| frame(diff.calls.get(call))).collect(),
    }))
}

fn frame(call: &Call) -> Frame<'_> {
    let (file, line, offset) = match &call.position {
        Position::Source { file, line, .. } => (Some(file), Some(*line), None),
        Position::Code { module, offset, .. } => (module.as_ref(), None, Some(*offset)),
        Position::Within(file) => (file.as_ref(), None, None),
    };
    let (function, file) = (call.function.as_deref(), file.map(String::as_str));
    Frame { function, file, line, offset, inline: call.is_inline }
}

fn values(diff: &Diff, amounts: Amounts) -> Values {
    Measure::ALL.map(|it| (member(it), diff.lack(it).is_none().then_some(amounts[it]))).into()
}

fn member(measure: Measure) -> &'static str {
    match measure {
        Measure::Live => "live_bytes",
        Measure::Peak => "peak_bytes",
        Measure::Allocated => "alloc_bytes",
        Measure::Count => "alloc_count",
        Measure::ShortLived => "short_lived_bytes",
        Measure::Cold => "cold_bytes",
    }
}
