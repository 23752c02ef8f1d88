//! Describes a context's class and its access histograms in text.

use super::reasons::explain;
use super::{Measure, totals};
use crate::snapshot::{Capture, ContextStats, GRANULE_BYTES, View};
use crate::terminal::wording::{bytes, counted, number};

const BAR_CELLS: usize = 32;
const LEVELS: [char; 8] = ['▁', '▂', '▃', '▄', '▅', '▆', '▇', '█'];

pub fn bytes_in_class(stats: &ContextStats, capture: &Capture, class: &str) -> u64 {
    if stats.class(capture).name() == class { stats.mib.total_size } else { 0 }
}

/// How accesses were sampled, and the bytes in each class.
pub fn overview(view: &View) -> String {
    let capture = &view.snapshot.capture;
    if let Some(why) = Measure::Cold.why_unavailable(view.snapshot) {
        return format!("{why}, so nothing is cold");
    }
    let [cold, not_cold, unknown] = ["cold", "not_cold", "unknown"].map(|class| {
        let each = view.contexts.iter().map(|it| bytes_in_class(it.stats(), capture, class));
        bytes(totals::sum(each))
    });
    if view.snapshot.is_imported() {
        return format!("{cold} cold, {not_cold} not cold, {unknown} unknown, by LLVM's rule");
    }
    let lost = match capture.ticks.lost.saturating_add(capture.ticks.missed) {
        0 => String::new(),
        lost => format!(" ({} lost)", number(lost)),
    };
    let pages = capture.pages.map_or(String::new(), |it| {
        format!(" and {} of {}", counted(it.scans, "scan"), counted(it.blocks, "placed block"))
    });
    format!(
        "{cold} cold, {not_cold} not cold, {unknown} unknown, from {} at {} Hz{lost}{pages}",
        counted(capture.ticks.seen, "tick"),
        capture.ticks.hz,
    )
}

/// A context's class with the reason. `None` in a profile without any accesses.
pub fn verdict(stats: &ContextStats, capture: &Capture) -> Option<String> {
    let reason = stats.reason(capture);
    let (class, why) = (reason.class().name().replace('_', " "), explain(reason, stats, capture));
    if stats.is_imported() {
        let accesses = stats.accesses().map_or("not counted".to_owned(), number);
        return Some(format!("{class}, {why}; accesses: {accesses}"));
    }
    let accesses = match stats.evidence.operand_ticks {
        0 if stats.pages.is_some() || !stats.evidence.is_measured() => String::new(),
        0 => "; no access was seen".to_owned(),
        ticks => format!(
            "; about {:.1e} accesses, from {}",
            stats.mib.total_access_count as f64,
            counted(ticks, "tick")
        ),
    };
    capture.has_accesses().then(|| format!("{class}: {why}{accesses}"))
}

/// Where in its blocks a context was accessed.
pub struct Histogram {
    pub counters: Vec<u64>,
    /// Whether it has the large blocks, each counted in equal parts, or the others by granule.
    pub is_coarse: bool,
    /// The bytes that the counters span. `None` for large blocks of several sizes.
    pub block_bytes: Option<u64>,
}

impl Histogram {
    /// One for small blocks and one for large blocks, each only if an access was sampled.
    pub fn all_of(stats: &ContextStats) -> impl Iterator<Item = Self> {
        let (min_size, max_size) = (stats.mib.min_size, stats.mib.max_size);
        let fine = stats.histogram_if_hit().map(|counters| {
            let block_bytes = Some(max_size.min(GRANULE_BYTES * counters.len() as u64));
            Self { counters, is_coarse: false, block_bytes }
        });
        let block_bytes = (min_size == max_size).then_some(max_size);
        let coarse = stats.coarse_histogram();
        let coarse = coarse.map(|counters| Self { counters, is_coarse: true, block_bytes });
        fine.into_iter().chain(coarse).filter(|it| it.counters.iter().any(|&count| count > 0))
    }

    pub fn counter_bytes(&self) -> Option<u64> {
        let part = |block: u64| block.div_ceil(self.counters.len() as u64);
        if self.is_coarse { self.block_bytes.map(part) } else { Some(GRANULE_BYTES) }
    }

    pub fn counters_in_cell(&self, max_cells: usize) -> usize {
        self.counters.len().div_ceil(max_cells)
    }

    /// Adds up neighbouring counters.
    pub fn cells(&self, max_cells: usize) -> Vec<u64> {
        let cells = self.counters.chunks(self.counters_in_cell(max_cells));
        cells.map(|cell| totals::sum(cell.iter().copied())).collect()
    }
}

/// The lines about one context: its class with the reason, and its histograms.
pub fn lines(stats: &ContextStats, capture: &Capture) -> Vec<String> {
    let bars = Histogram::all_of(stats).map(|histogram| {
        let end = match histogram.is_coarse {
            true => "the end of a large block".to_owned(),
            false => bytes(GRANULE_BYTES * histogram.counters.len() as u64),
        };
        format!("0 |{}| {end}", bar(&histogram.cells(BAR_CELLS)))
    });
    verdict(stats, capture).into_iter().chain(bars).collect()
}

/// Draws a dot for an empty cell, and otherwise a bar scaled to the largest cell.
fn bar(cells: &[u64]) -> String {
    let most = cells.iter().copied().max().unwrap_or(0) as f64;
    let level = |count| (count as f64 / most * LEVELS.len() as f64).ceil() as usize;
    cells.iter().map(|&count| if count == 0 { '·' } else { LEVELS[level(count) - 1] }).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bar_tells_few_from_none() {
        assert_eq!(bar(&[0, 1, 500, 1000]), "·▁▄█");
        assert_eq!(bar(&[u64::MAX; 2]), "██");
    }
}
