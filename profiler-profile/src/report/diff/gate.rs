//! Decides whether a total grew by more than is allowed, or that the profiles cannot tell.

use std::collections::BTreeMap;

use crate::report::{Margins, Measure, overview};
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
    pub unbounded: Option<String>,
    /// For each process: when its recording began, its total and its resident bytes.
    recordings: BTreeMap<(String, u32, u64), (u64, u64, u64)>,
}

impl Doubt {
    pub fn add(&mut self, snapshot: &Snapshot, measure: Measure) {
        let Snapshot { process, capture, origin, .. } = snapshot;
        let (total, margins) = (measure.total(snapshot), Margins::of_totals(snapshot));
        let interval = capture.coverage.sample_bytes as f64;
        let own_margin = match (measure, margins) {
            _ if snapshot.is_exact() || snapshot.is_imported() => Some(0.0),
            (Measure::Count, Some(it)) => Some(it.alloc_count as f64),
            (Measure::Allocated, Some(it)) => Some(it.alloc_bytes as f64),
            (Measure::Live, Some(it)) => it.live_bytes.map(|it| it as f64),
            // A sample adds at most the interval times its bytes to the variance.
            (_, Some(it)) => it.live_bytes.map(|_| margin(total as f64 * interval, interval)),
            (_, None) => None,
        };
        self.squared_margin += own_margin.unwrap_or(0.0).powi(2);
        if own_margin.is_none() || snapshot.basis() == "lower_bound" {
            let (name, noun) = (overview::process(snapshot), measure.noun());
            self.unbounded.get_or_insert(format!("{name} has only a lower bound of its {noun}"));
        }
        if measure == Measure::Live && origin.recordings.is_empty() && !snapshot.is_imported() {
            let recording = (capture.started_unix_ns, total, capture.resident_bytes);
            let id = (process.boot_id.clone(), process.pid, process.start_ticks);
            self.recordings.extend((!capture.from_start).then_some((id, recording)));
        }
    }
}

/// A later recording of a process does not see the blocks of an earlier one, which may all still be
/// live. Gives how much of those the growth of its resident memory leaves room for.
fn unseen_growth(old: &Doubt, new: &Doubt) -> f64 {
    let unseen = new.recordings.iter().filter_map(|(id, &(started, total, resident))| {
        let &(old_started, old_total, old_resident) = old.recordings.get(id)?;
        let beyond_seen =
            (resident as f64 - old_resident as f64) - (total as f64 - old_total as f64);
        (started > old_started).then_some(beyond_seen.clamp(0.0, old_total as f64))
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
    } else if excess + margin + unseen_growth(old, new) > 0.0 {
        let why = "the new profile began after the old one's blocks were allocated, and the resident memory grew";
        Verdict::Unknown(why.into())
    } else {
        Verdict::Within
    }
}
