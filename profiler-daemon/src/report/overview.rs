//! The sentences about a whole profile that the text report and the summary share.

use std::collections::BTreeMap;

use super::totals::{self, Totals};
use super::wording::{self, bytes, counted, number, percent};
use crate::snapshot::{Cut, ProcessInfo, Snapshot};

pub fn process(process: &ProcessInfo) -> String {
    format!("{} (pid {})", wording::escaped(&process.comm), process.pid)
}

pub fn heap(totals: &Totals) -> String {
    format!(
        "{} in {}; peak {}; {} live in {}",
        bytes(totals.alloc_bytes),
        counted(totals.alloc_count, "allocation"),
        bytes(totals.peak_bytes),
        bytes(totals.live_bytes),
        counted(totals.live_count, "block"),
    )
}

pub fn exactness(snapshot: &Snapshot) -> String {
    if snapshot.is_exact() {
        return "exact: no event was lost".to_owned();
    }
    let Snapshot { losses, capture, .. } = snapshot;
    let (coverage, mut parts) = (capture.coverage, Vec::new());
    if losses.total() > 0 {
        parts.push(format!(
            "{} lost ({})",
            counted(losses.total(), "event"),
            causes(losses.by_cause())
        ));
    }
    if coverage.unprobed_ns > 0 {
        let probed =
            percent(capture.duration_ns.saturating_sub(coverage.unprobed_ns), capture.duration_ns);
        parts.push(format!(
            "probed for {probed} of the time, in {}",
            counted(coverage.windows, "window")
        ));
    }
    if coverage.sample_bytes > 0 {
        parts.push(format!("sampled about once in {}", bytes(coverage.sample_bytes)));
    }
    let totals = Totals::of(snapshot);
    if totals.censored_bytes > 0 {
        parts.push(format!(
            "{} censored, neither live nor known to be freed",
            bytes(totals.censored_bytes)
        ));
    }
    let basis = if snapshot.basis() == "estimate" { "estimates" } else { "lower bounds" };
    format!("NOT EXACT, totals are {basis}: {}", parts.join("; "))
}

/// `None` when every stack reaches its root.
pub fn cut_stacks(cuts: &BTreeMap<Cut, u64>, alloc_count: u64) -> Option<String> {
    let cut = totals::sum(cuts.values().copied());
    (cut > 0).then(|| {
        let causes = causes(cuts.iter().map(|(cut, &count)| (cut.name(), count)));
        let share = percent(cut, alloc_count);
        format!("cut stacks: {} of the allocations, {share} ({causes})", number(cut))
    })
}

fn causes(counts: impl IntoIterator<Item = (&'static str, u64)>) -> String {
    let present = counts.into_iter().filter(|&(_, count)| count > 0);
    let parts: Vec<_> =
        present.map(|(cause, count)| format!("{cause} {}", number(count))).collect();
    parts.join(", ")
}
