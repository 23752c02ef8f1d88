//! Chooses what each recording is compared with in a diff over time.
//!
//! A recording's counts begin at zero, so it is only ever compared with itself. The growth of a
//! process that several daemons have recorded is the sum of that in each recording.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::Result;

use crate::history::{Recording, Time};
use crate::report::Filter;
use crate::snapshot::Ending;

/// The length of the kernel's clock tick, which is the same on every x86-64 host.
const TICK_MS: u64 = 10;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Baseline {
    /// Its latest snapshot at or before the time.
    AtTime,
    /// It has none, although the program ran then.
    First,
    /// The program began later.
    Zero,
}

pub struct Comparison<'a> {
    pub recording: &'a Recording,
    pub baseline: Baseline,
    pub has_ended: bool,
    /// Whether its blocks count as freed. Otherwise a restarted service would seem to have doubled.
    /// If nothing runs any more, the question is what grew until the end.
    pub is_freed: bool,
}

/// Leaves out the recordings that had ended by `time`. `all` is in the order of processes, and
/// then of time.
pub fn choose<'a>(
    all: &'a [Recording],
    filter: &Filter,
    time: Time,
) -> Result<Vec<Comparison<'a>>> {
    let (boots, mut comparisons) = (Boots::of(all), Vec::new());
    let is_same_program = |one: &Recording, next: &Recording| {
        let [one_id, next_id] =
            [&one.process, &next.process].map(|it| (it.pid, it.start_ticks, &it.boot_id));
        one_id == next_id && !one.ending.is_final()
    };
    for recordings in all.chunk_by(is_same_program) {
        let (first, last) = (&recordings[0], &recordings[recordings.len() - 1]);
        let has_ended = last.ending.is_final() || last.exited_by.is_some() || boots.is_over(last);
        for (index, recording) in recordings.iter().enumerate() {
            let may_have_run = recording.exited_by.map_or(!has_ended, |it| it > time);
            let may_be_idle = recording.ending == Ending::Running
                && may_have_run
                && index + 1 == recordings.len();
            if !filter.admits(&recording.process) || (recording.latest <= time && !may_be_idle) {
                continue;
            }
            let baseline = if recording.first()? <= time {
                Baseline::AtTime
            } else if index > 0 || first.started <= time || boots.has_started(first, time) {
                Baseline::First
            } else {
                Baseline::Zero
            };
            comparisons.push(Comparison { recording, baseline, has_ended, is_freed: false });
        }
    }
    if comparisons.iter().any(|it| !it.has_ended && it.recording.latest > time) {
        comparisons.iter_mut().for_each(|it| it.is_freed = it.has_ended);
    }
    Ok(comparisons)
}

/// What the recordings tell of the boots of their hosts.
#[derive(Default)]
struct Boots<'a> {
    /// By boot id. The boot was no later, since no process is recorded before it starts.
    times: BTreeMap<&'a str, u64>,
    /// The newest recording in each store.
    newest: BTreeMap<Option<&'a Path>, &'a Recording>,
}

impl<'a> Boots<'a> {
    fn of(all: &'a [Recording]) -> Self {
        let mut boots = Self::default();
        for recording in all {
            let time = recording.started.0.saturating_sub(ms_since_boot(recording));
            let known = boots.times.entry(&recording.process.boot_id).or_insert(time);
            *known = time.min(*known);
            let newest = boots.newest.entry(store_of(recording)).or_insert(recording);
            if recording.latest > newest.latest {
                *newest = recording;
            }
        }
        boots
    }

    /// Whether the recording's host has been restarted since.
    fn is_over(&self, recording: &Recording) -> bool {
        let newest = self.newest[&store_of(recording)];
        newest.process.boot_id != recording.process.boot_id && newest.started > recording.latest
    }

    /// Whether its program surely ran at `time`. An exec does not change a process's start.
    fn has_started(&self, recording: &Recording, time: Time) -> bool {
        let boot = self.times[recording.process.boot_id.as_str()];
        recording.process.exec_count == 0 && boot.saturating_add(ms_since_boot(recording)) <= time.0
    }
}

fn ms_since_boot(recording: &Recording) -> u64 {
    recording.process.start_ticks.saturating_mul(TICK_MS)
}

fn store_of(recording: &Recording) -> Option<&Path> {
    recording.source.path.parent()?.parent()
}
