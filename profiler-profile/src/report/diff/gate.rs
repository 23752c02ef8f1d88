//! Decides whether a total grew by more than is allowed, or that the profiles cannot tell.

use std::collections::{BTreeMap, BTreeSet};

use crate::report::totals::{self, Totals};
use crate::report::{Margins, Measure, advice, overview};
use crate::snapshot::{Snapshot, margin};

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Verdict {
    Within,
    Above,
    /// The true growth may be on either side of the limit, for this reason.
    Unknown(String),
}

/// How far one side's total may be from the truth.
#[derive(Default)]
pub(super) struct Doubt {
    /// The sum of the squares of its processes' 95% margins.
    squared_margin: f64,
    /// Why the truth may be any amount higher.
    unbounded: Option<String>,
    /// The recording of each process that was attached to while it ran.
    recordings: BTreeMap<(String, u32, u64), Recording>,
    mapped_bytes: f64,
    /// Whether an allocator without probes may hand out the mapped bytes.
    has_large_mappings: bool,
}

#[derive(Clone, Copy)]
struct Recording {
    started_unix_ns: u64,
    exec_count: u32,
    total: f64,
    resident_bytes: f64,
}

impl Doubt {
    pub fn add(&mut self, snapshot: &Snapshot, measure: Measure) {
        let Snapshot { process, capture, origin, .. } = snapshot;
        let (total, margins) = (measure.total(snapshot), Margins::of_totals(snapshot));
        let interval = capture.coverage.sample_bytes as f64;
        let own_margin = match (measure, margins) {
            _ if snapshot.is_exact() || snapshot.is_imported() => Some(0.0),
            // Mappings are never sampled, but those from before a gap are censored.
            (Measure::Mapped, _) => (capture.coverage.unprobed_ns == 0).then_some(0.0),
            (Measure::Count, Some(it)) => Some(it.alloc_count as f64),
            (Measure::Allocated, Some(it)) => Some(it.alloc_bytes as f64),
            (Measure::Live, Some(it)) => it.live_bytes.map(|it| it as f64),
            // A sample adds at most the interval times its bytes to the variance.
            (_, Some(it)) => it.live_bytes.map(|_| margin(total as f64 * interval, interval)),
            (_, None) => None,
        };
        self.squared_margin += own_margin.unwrap_or(0.0).powi(2);
        if own_margin.is_none()
            || snapshot.basis() == "lower_bound"
            || snapshot.losses.skipped_files > 0
            || (matches!(measure, Measure::Live | Measure::Mapped) && spans_restart(snapshot))
        {
            let (name, noun) = (overview::process(snapshot), measure.noun());
            self.unbounded.get_or_insert(format!("{name} has only a lower bound of its {noun}"));
        }
        self.mapped_bytes += totals::mapped_bytes(snapshot) as f64;
        self.has_large_mappings |= advice::mapped_beside_heap(snapshot) > 0;
        if origin.recordings.is_empty() && !snapshot.is_imported() && !capture.from_start {
            let recording = Recording {
                started_unix_ns: capture.started_unix_ns,
                exec_count: process.exec_count,
                total: total as f64,
                resident_bytes: capture.resident_bytes as f64,
            };
            self.recordings
                .insert((process.boot_id.clone(), process.pid, process.start_ticks), recording);
        }
    }

    pub fn plus(mut self, other: Self) -> Self {
        self.squared_margin += other.squared_margin;
        self.unbounded = self.unbounded.or(other.unbounded);
        self.recordings.extend(other.recordings);
        self.mapped_bytes += other.mapped_bytes;
        self.has_large_mappings |= other.has_large_mappings;
        self
    }
}

/// Whether it is a merge that has censored a process's blocks from before a restart of the daemon.
fn spans_restart(snapshot: &Snapshot) -> bool {
    let images = snapshot.origin.recordings.iter().map(|it| &it.image);
    let processes = BTreeSet::from_iter(images.map(|it| (it.pid, it.start_ticks, &it.boot_id)));
    processes.len() < snapshot.origin.recordings.len() && Totals::of(snapshot).censored_bytes > 0
}

/// A later recording of a process lacks the blocks of an earlier one. Gives how much that can hide.
fn growth_between_recordings(old: &Doubt, new: &Doubt, measure: Measure) -> f64 {
    let unseen = new.recordings.iter().filter_map(|(id, new)| {
        let old = old.recordings.get(id).filter(|old| old.started_unix_ns < new.started_unix_ns)?;
        // Those blocks may all still be live, as far as the resident memory leaves room for them.
        let room = (new.resident_bytes - old.resident_bytes) - (new.total - old.total);
        Some(match measure {
            Measure::Live | Measure::Peak => room.clamp(0.0, old.total),
            Measure::Mapped => old.total,
            // Two attaches are two periods to compare, but the daemon's totals have started over.
            _ if new.exec_count == old.exec_count => 0.0,
            _ => old.total,
        })
    });
    unseen.sum()
}

pub(super) fn judge(
    growth: i128,
    allowed: u64,
    [old, new]: [&Doubt; 2],
    measure: Measure,
) -> Verdict {
    let margin = (old.squared_margin + new.squared_margin).sqrt();
    let excess = (growth - i128::from(allowed)) as f64;
    let may_be_heap =
        new.has_large_mappings && !matches!(measure, Measure::Count | Measure::Mapped);
    let is_above = excess > margin;
    // A higher truth in the old profile would undo a failure, and one in the new profile a pass.
    if let Some(why) = &(if is_above { old } else { new }).unbounded {
        Verdict::Unknown(why.clone())
    } else if is_above {
        Verdict::Above
    } else if excess + margin > 0.0 {
        Verdict::Unknown(format!(
            "the growth has a margin of ± {}",
            measure.cell(margin.ceil() as u64)
        ))
    } else if excess + margin + growth_between_recordings(old, new, measure) > 0.0 {
        Verdict::Unknown(
            "a process was attached to anew, so the new profile lacks its earlier blocks".into(),
        )
    } else if may_be_heap && excess + margin + new.mapped_bytes - old.mapped_bytes > 0.0 {
        Verdict::Unknown(
            "the program's own mappings grew, and an allocator may hand those out".into(),
        )
    } else {
        Verdict::Within
    }
}
