//! Chooses and reads the profiles that a report covers.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result, ensure};

use super::site_rule::infer_wrappers;
use super::{Filter, Measure, overview};
use crate::history::{Recording, Time, no_snapshot_by, period, range_of, with_recordings};
use crate::import::{self, ProfileFile, Reader, Skipped};
use crate::snapshot::{ColdRule, Snapshot, View, WrapperNames};
use crate::terminal::wording::{self, counted};

/// How stored profiles are to be read.
#[derive(Default)]
pub struct Selection {
    pub input: import::Options,
    pub filter: Filter,
    /// These are added to the recording's.
    pub wrappers: WrapperNames,
    /// Receives the recording's cold rule, and returns the rule to use instead.
    pub cold_rule: Option<Box<dyn Fn(ColdRule) -> ColdRule + Sync>>,
}

/// The latest profile of each process image. One is in memory at a time.
pub struct Profiles<'a> {
    selection: &'a Selection,
    reader: Reader,
    found: Vec<FoundProfile>,
    /// The time that was asked for, and how many recordings of then have no snapshot that old.
    at: Option<(Time, u64)>,
    /// The measures that any of the profiles lacks. The largest such profile gives the reason.
    pub unavailable: Unavailable,
    /// The files that could not be read, so that totals over the profiles may be too low.
    pub skipped: Vec<Skipped>,
}

/// For each measure that was not recorded, a sentence that says why.
pub type Unavailable = BTreeMap<Measure, String>;

struct FoundProfile {
    source: ProfileFile,
    /// Kept if it is the only profile, so that it is read only once.
    snapshot: Option<Snapshot>,
    time: Time,
    size: u64,
    unavailable: Unavailable,
}

impl<'a> Profiles<'a> {
    /// Finds the profiles at or under `path`, largest first by `order`.
    pub fn find(path: &Path, selection: &'a Selection, order: Measure) -> Result<Self> {
        let mut reader = Reader::new(&selection.input)?;
        let read = |sources: Vec<ProfileFile>, _| {
            let (is_alone, mut found) = (sources.len() == 1, Vec::new());
            reader.progress().shown_during(|| {
                for source in sources {
                    let mut snapshot = reader.read(&source)?;
                    if selection.filter.admits(&snapshot.process) {
                        selection.prepare(&mut snapshot);
                        found.push(FoundProfile::new(source, snapshot, order, is_alone));
                    }
                }
                Ok(found)
            })
        };
        let (found, skipped) =
            import::skipping_damaged(&[path.to_owned()], &selection.input, None, read)?;
        selection.ensure_any(!found.is_empty(), path)?;
        Ok(Self::of(selection, reader, found, skipped))
    }

    /// The same with each one's latest snapshot at or before `time`.
    pub fn find_at(
        path: &Path,
        time: Time,
        selection: &'a Selection,
        order: Measure,
    ) -> Result<Self> {
        let read = |mut all: Vec<Recording>| {
            all.retain(|it| selection.filter.admits(&it.process));
            let (mut found, mut skipped) = (Vec::new(), Vec::new());
            for recording in &all {
                found.push(recording.read_at(time, &mut skipped)?.map(|mut snapshot| {
                    selection.prepare(&mut snapshot);
                    FoundProfile::new(recording.source.clone(), snapshot, order, all.len() == 1)
                }));
            }
            Ok((all, found, skipped))
        };
        let ((all, mut found, damaged), mut skipped) =
            with_recordings(path, &selection.input, read)?;
        selection.ensure_any(!all.is_empty(), path)?;
        damaged.iter().for_each(|file| log::warn!("{}", file.sentence()));
        skipped.extend(damaged);
        if found.iter().all(Option::is_none) {
            return Err(no_snapshot_by(path, time, all.iter()));
        }

        let missing =
            all.iter().zip(&found).filter(|(it, found)| found.is_none() && it.started <= time);
        let missing = missing.count() as u64;
        // The recording that supersedes another comes next, but may not have begun by then.
        for at in 0..found.len() {
            let has_next = found.get(at + 1).is_some_and(Option::is_some);
            found[at].iter_mut().for_each(|it| it.source.is_superseded &= has_next);
        }
        let (found, reader) =
            (found.into_iter().flatten().collect(), Reader::new(&selection.input)?);
        Ok(Self { at: Some((time, missing)), ..Self::of(selection, reader, found, skipped) })
    }

    fn of(
        selection: &'a Selection,
        reader: Reader,
        mut found: Vec<FoundProfile>,
        skipped: Vec<Skipped>,
    ) -> Self {
        let superseded = Vec::from_iter(found.extract_if(.., |it| it.source.is_superseded));
        if let Some(FoundProfile { source, .. }) = superseded.last() {
            let (all, last) = (counted(superseded.len() as u64, "earlier recording"), &source.path);
            log::info!("each process counts once, which leaves out {all}, such as {last:?}");
        }
        found.sort_by_key(|it| Reverse(it.size));
        let mut unavailable = Unavailable::new();
        unavailable
            .extend(found.iter_mut().rev().flat_map(|it| std::mem::take(&mut it.unavailable)));
        Self { selection, reader, found, at: None, unavailable, skipped }
    }

    pub fn count(&self) -> usize {
        self.found.len()
    }

    /// Says which snapshots stand for the time that was asked for, if one was.
    pub fn time_note(&self) -> Option<String> {
        let ((time, missing), times) = (self.at?, self.found.iter().map(|it| it.time));
        let (profiles, taken) = (counted(self.count() as u64, "profile"), period(range_of(times)?));
        let missing = match missing {
            0 => String::new(),
            _ => format!("; no snapshot is that old in {}", counted(missing, "other recording")),
        };
        Some(format!("as of {time}: {profiles}, taken {taken}{missing}"))
    }

    pub fn for_each(self, mut visit: impl FnMut(View) -> std::io::Result<()>) -> Result<()> {
        self.for_each_snapshot(|snapshot, _| Ok(visit(View::new(snapshot))?))
    }

    /// `visit` also gets the file of the profile's latest snapshot.
    pub fn for_each_snapshot(
        mut self,
        mut visit: impl FnMut(&Snapshot, ProfileFile) -> Result<()>,
    ) -> Result<()> {
        for FoundProfile { source, snapshot, time, .. } in self.found {
            let read_again = || {
                let mut snapshot = match self.at {
                    None => self.reader.read(&source)?,
                    Some(_) => (Recording::open(source.clone())?.read_at(time, &mut Vec::new())?)
                        .with_context(|| {
                        format!("{}: it has just expired", source.cannot_read())
                    })?,
                };
                self.selection.prepare(&mut snapshot);
                anyhow::Ok(snapshot)
            };
            visit(&snapshot.map_or_else(read_again, Ok)?, source)?;
        }
        Ok(())
    }
}

impl FoundProfile {
    fn new(source: ProfileFile, snapshot: Snapshot, order: Measure, is_alone: bool) -> Self {
        let (size, time) = (order.total(&snapshot), snapshot.capture.time());
        let unavailable = unavailable(&snapshot);
        Self { source, snapshot: is_alone.then_some(snapshot), time, size, unavailable }
    }
}

impl Selection {
    pub(super) fn ensure_any(&self, is_any: bool, path: &Path) -> Result<()> {
        let path = wording::path(path);
        ensure!(is_any, "no process in {path} has that --pid, --comm or --select-label");
        Ok(())
    }

    pub(super) fn prepare(&self, snapshot: &mut Snapshot) {
        if let Some(cold_rule) = &self.cold_rule {
            snapshot.capture.cold_rule = cold_rule(snapshot.capture.cold_rule);
        }
        snapshot.capture.wrappers.extend(&self.wrappers);
        // This comes before the filter, which would hide some callers.
        infer_wrappers(snapshot);
        self.filter.drop_other_contexts(snapshot);
    }
}

pub fn unavailable(snapshot: &Snapshot) -> Unavailable {
    let reason = |measure: Measure| {
        let (why, process) = (measure.why_unavailable(snapshot)?, overview::process(snapshot));
        Some((measure, format!("{process} does not tell its {}: {why}", measure.noun())))
    };
    Measure::ALL.into_iter().filter_map(reason).collect()
}
