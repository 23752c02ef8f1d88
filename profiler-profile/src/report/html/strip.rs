//! The data of a heat strip. `page/strip.js` draws it.

use std::cmp::Reverse;
use std::ops::Range;

use serde::Serialize;

use crate::report::accesses::Histogram;
use crate::report::totals::sum;
use crate::terminal::wording::{counted, number, percent};

const MAX_CELLS: usize = 64;
const MAX_NAMED_RANGES: usize = 6;

#[derive(Serialize)]
pub struct Strip {
    context: usize,
    cells: Vec<u64>,
    /// `None` if the cells are equal parts of blocks of several sizes.
    bytes: Option<StripBytes>,
    summary: String,
}

#[derive(Serialize)]
struct StripBytes {
    cell: u64,
    block: u64,
}

impl Strip {
    pub fn new(context: usize, histogram: &Histogram) -> Self {
        let counters_in_cell = histogram.counters_in_cell(MAX_CELLS) as u64;
        let bytes = (histogram.counter_bytes()).map(|bytes| bytes * counters_in_cell);
        let bytes =
            bytes.zip(histogram.block_bytes).map(|(cell, block)| StripBytes { cell, block });
        Self { context, cells: histogram.cells(MAX_CELLS), bytes, summary: summary(histogram) }
    }
}

/// Names the ranges of offsets that were accessed most. They are not rounded to the strip's cells.
fn summary(histogram: &Histogram) -> String {
    let (mut ranges, mut start) = (Vec::new(), 0);
    for run in histogram.counters.chunk_by(|a, b| (*a > 0) == (*b > 0)) {
        let end = start + run.len() as u64;
        ranges.extend((run[0] > 0).then(|| (start..end, sum(run.iter().copied()))));
        start = end;
    }
    ranges.sort_by_key(|&(_, accesses)| Reverse(accesses));
    let all = sum(ranges.iter().map(|it| it.1));
    let rest = ranges.split_off(ranges.len().min(MAX_NAMED_RANGES));
    let mut parts = Vec::from_iter(ranges.into_iter().map(|(counters, accesses)| {
        format!("{} ({})", offsets(histogram, counters), percent(accesses, all))
    }));
    if !rest.is_empty() {
        let share = percent(sum(rest.iter().map(|it| it.1)), all);
        parts.push(format!("and {} ({share})", counted(rest.len() as u64, "more range")));
    }
    let blocks = if histogram.is_coarse { " in blocks over 64 KiB" } else { "" };
    format!("accesses by offset{blocks}: {}", parts.join(", "))
}

fn offsets(histogram: &Histogram, Range { start, end }: Range<u64>) -> String {
    let [first, last] = match histogram.counter_bytes().zip(histogram.block_bytes) {
        Some((each, block)) => [start * each, end.saturating_mul(each).min(block) - 1].map(number),
        None => [start, end].map(|counter| percent(counter, histogram.counters.len() as u64)),
    };
    format!("{first} to {last}")
}
