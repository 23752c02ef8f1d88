//! Compares each recording at an earlier time with its newest snapshot.

use std::panic::resume_unwind;
use std::path::Path;
use std::thread;

use anyhow::{Result, anyhow};

use super::baseline::{self, Baseline, Comparison};
use super::matching::Stacks;
use super::{Diff, Side};
use crate::history::{Recording, Time, adopt_frames, no_snapshot_by, with_recordings};
use crate::report::overview::{self, Fact};
use crate::report::{Measure, Selection};
use crate::snapshot::{Snapshot, Uncertainty};
use crate::terminal::wording::{self, bytes, counted};

/// Each holds two snapshots in memory.
const MAX_THREADS: usize = 4;

/// What a diff over time has to tell besides its two sides. The counts are of recordings.
#[derive(Default, serde::Serialize)]
pub struct Since {
    #[serde(rename = "unix_ms")]
    pub time: Time,
    /// They count from zero.
    began: u64,
    /// Their blocks count as freed.
    ended: u64,
    /// They count only from their first snapshot, which is later.
    partial: u64,
    /// They are left out, since they had no live bytes at either time.
    began_and_ended: u64,
    /// They are left out, since their newest snapshot is not later.
    outdated: u64,
    /// The live bytes, the name and the time of the largest that ended.
    #[serde(skip)]
    largest_ended: Option<(u64, String, Time)>,
    /// The same for the first snapshot of a partial one.
    #[serde(skip)]
    largest_partial: Option<(u64, String, Time)>,
    /// If only one is compared.
    #[serde(skip)]
    pub only: Option<Recording>,
}

/// What some of the recordings add up to.
#[derive(Default)]
struct Sum {
    sides: [Side; 2],
    stacks: Stacks,
    since: Since,
}

impl Diff {
    pub fn since(
        path: &Path,
        time: Time,
        selection: &Selection,
        measure: Option<Measure>,
    ) -> Result<Self> {
        let measure = measure.unwrap_or(Measure::Live);
        let read = |all: Vec<Recording>| {
            let mut comparisons = baseline::choose(&all, &selection.filter, time)?;
            let is_level = matches!(measure, Measure::Live | Measure::Mapped);
            let is_brief = |it: &mut Comparison| {
                is_level
                    && it.has_ended
                    && (it.is_freed || it.baseline == Baseline::Zero)
                    && it.baseline != Baseline::AtTime
            };
            let brief = comparisons.extract_if(.., is_brief).count() as u64;
            let mut sum = Sum::of(&comparisons, time, selection, measure)?;
            sum.since.began_and_ended = brief;
            Ok((all, sum))
        };
        let ((mut all, sum), skipped) = with_recordings(path, &selection.input, read)?;
        // Without a later snapshot of any process, an idle one is not known to be idle.
        let was_watched = all.iter().any(|it| it.latest > time);
        all.retain(|it| selection.filter.admits(&it.process));
        selection.ensure_any(!all.is_empty(), path)?;
        if !all.iter().any(|it| it.first().is_ok_and(|first| first <= time)) {
            return Err(no_snapshot_by(path, time, all.iter()));
        }

        let Sum { sides: [mut old, mut new], stacks, since } = sum;
        if new.processes == 0 || !was_watched {
            return Err(nothing_to_compare(path, time, &all));
        }
        old.skipped.iter().for_each(|file| log::warn!("{}", file.sentence()));
        new.skipped.extend(skipped);
        (old.path, new.path) = (wording::path(path), wording::path(path));
        let diff = Self::of([old, new], stacks, selection, measure)?;
        Ok(Self { since: Some(Since { time, ..since }), ..diff })
    }
}

fn nothing_to_compare(path: &Path, time: Time, all: &[Recording]) -> anyhow::Error {
    let ends = all.iter().flat_map(|it| [it.first().unwrap_or(it.latest), it.latest]);
    let nearest = ends.min_by_key(|it| it.0.abs_diff(time.0)).unwrap_or_default();
    anyhow!(
        "no process in {} has a snapshot both by {time} and after it; the nearest is of {nearest}",
        wording::path(path)
    )
}

impl Sum {
    fn of(all: &[Comparison], time: Time, selection: &Selection, measure: Measure) -> Result<Self> {
        let processors = thread::available_parallelism().map_or(1, usize::from);
        let threads = processors.min(MAX_THREADS).min(all.len());
        let part = |first: usize| {
            let mut sum = Self::default();
            for comparison in all.iter().skip(first).step_by(threads) {
                sum.add(comparison, time, selection, measure)?;
            }
            anyhow::Ok(sum)
        };
        thread::scope(|scope| {
            let parts = Vec::from_iter((0..threads).map(|first| scope.spawn(move || part(first))));
            let mut parts =
                parts.into_iter().map(|it| it.join().unwrap_or_else(|it| resume_unwind(it)));
            let first = parts.next().transpose()?.unwrap_or_default();
            parts.try_fold(first, |sum, part| Ok(sum.plus(part?)))
        })
    }

    fn add(
        &mut self,
        &Comparison { recording, baseline, is_freed, .. }: &Comparison,
        time: Time,
        selection: &Selection,
        measure: Measure,
    ) -> Result<()> {
        let Self { sides: [old_side, new_side], stacks, since } = self;
        let mut new = recording.read_latest()?;
        // The daemon writes a running process again unless it is idle and has nothing live.
        if new.capture.time() <= time && Measure::Live.total(&new) > 0 {
            since.outdated += 1;
            return Ok(());
        }
        let mut old = match baseline {
            Baseline::AtTime => recording.read_at(time, &mut old_side.skipped)?,
            _ => None,
        };
        if baseline == Baseline::Zero {
            since.began += 1;
            if new.process.is_forked {
                leave_out_inherited(&mut new);
            }
        } else if old.is_none() {
            let first = old.insert(recording.read_first(&mut old_side.skipped)?);
            since.partial += 1;
            since.largest_partial = since.largest_partial.take().max(described(first));
        }
        old.iter_mut().for_each(|old| adopt_frames(old, &new));
        selection.prepare(&mut new);
        if is_freed {
            since.ended += 1;
            since.largest_ended = since.largest_ended.take().max(described(&new));
            let contexts = new.contexts.iter_mut().chain(&mut new.mappings);
            contexts.for_each(|it| (it.stats.live_count, it.stats.live_bytes) = (0, 0));
        }
        if let Some(mut old) = old {
            selection.prepare(&mut old);
            old_side.add(&old, measure);
            stacks.add_both(&old, &new);
        } else {
            stacks.add(1, &new);
        }
        new_side.add(&new, measure);
        since.only = (new_side.processes == 1).then(|| recording.clone());
        Ok(())
    }

    fn plus(self, other: Self) -> Self {
        let ([old, new], [other_old, other_new]) = (self.sides, other.sides);
        let (sides, one, two) =
            ([old.plus(other_old), new.plus(other_new)], self.since, other.since);
        let since = Since {
            began: one.began + two.began,
            ended: one.ended + two.ended,
            partial: one.partial + two.partial,
            outdated: one.outdated + two.outdated,
            largest_ended: one.largest_ended.max(two.largest_ended),
            largest_partial: one.largest_partial.max(two.largest_partial),
            only: one.only.or(two.only).filter(|_| sides[1].processes == 1),
            ..one
        };
        Self { sides, stacks: self.stacks.plus(other.stacks), since }
    }
}

/// The shim's table of a child has the blocks of its parent, which are no growth.
fn leave_out_inherited(snapshot: &mut Snapshot) {
    for stats in snapshot.contexts.iter_mut().map(|it| &mut it.stats) {
        let Uncertainty { earlier_count, earlier_bytes, .. } = stats.uncertainty();
        for count in [&mut stats.mib.alloc_count, &mut stats.live_count] {
            *count = count.saturating_sub(earlier_count);
        }
        for bytes in [&mut stats.mib.total_size, &mut stats.live_bytes, &mut stats.peak_bytes] {
            *bytes = bytes.saturating_sub(earlier_bytes);
        }
    }
}

fn described(snapshot: &Snapshot) -> Option<(u64, String, Time)> {
    Some((Measure::Live.total(snapshot), overview::process(snapshot), snapshot.capture.time()))
}

impl Since {
    /// Why some growth may be missing.
    pub fn gap(&self) -> Option<String> {
        let unwritten =
            || format!("there is no later snapshot of {}", counted(self.outdated, "recording"));
        self.partial_gap().or_else(|| (self.outdated > 0).then(unwritten))
    }

    fn partial_gap(&self) -> Option<String> {
        let (_, process, first) = self.largest_partial.as_ref()?;
        Some(format!(
            "no snapshot is that old, as after a restart of the daemon, so growth counts only from \
             the first in {}, such as {process} from {first}",
            counted(self.partial, "recording")
        ))
    }

    pub fn facts(&self) -> Vec<Fact> {
        let tally = |what, count| {
            (count > 0).then(|| Fact::plain(format!("{what}: {}", counted(count, "profile"))))
        };
        let ended = self.largest_ended.as_ref().map(|(live, process, time)| {
            Fact::warning(format!(
                "ended since, so that their blocks count as freed: {}, such as {process} with {} \
                 live at {time}; select it alone to see what grew until then",
                counted(self.ended, "profile"),
                bytes(*live),
            ))
        });
        let facts = [
            tally("began since, and counted from zero", self.began),
            ended,
            self.partial_gap().map(Fact::warning),
            tally("began and ended since, and left out", self.began_and_ended),
            tally("not written since, and left out", self.outdated),
        ];
        facts.into_iter().flatten().collect()
    }
}
