//! Chooses and reads the profiles that a report covers.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Result, ensure};

use super::site_rule::infer_wrappers;
use super::{Filter, Measure, overview};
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
    pub cold_rule: Option<Box<dyn Fn(ColdRule) -> ColdRule>>,
}

/// The latest profile of each process image. One is in memory at a time.
pub struct Profiles<'a> {
    selection: &'a Selection,
    reader: Reader,
    found: Vec<FoundProfile>,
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
                    let snapshot = selection.read(&mut reader, &source)?;
                    if selection.filter.admits(&snapshot.process) {
                        let (size, unavailable) = (order.total(&snapshot), unavailable(&snapshot));
                        let snapshot = is_alone.then_some(snapshot);
                        found.push(FoundProfile { source, snapshot, size, unavailable });
                    }
                }
                Ok(found)
            })
        };
        let (mut found, skipped) =
            import::skipping_damaged(&[path.to_owned()], &selection.input, None, read)?;
        let path = wording::path(path);
        ensure!(!found.is_empty(), "no process in {path} has that --pid, --comm or --select-label");
        let superseded = Vec::from_iter(found.extract_if(.., |it| it.source.is_superseded));
        if let Some(FoundProfile { source, .. }) = superseded.last() {
            let (all, last) = (counted(superseded.len() as u64, "earlier recording"), &source.path);
            log::info!("each process counts once, which leaves out {all}, such as {last:?}");
        }
        found.sort_by_key(|it| Reverse(it.size));
        let mut unavailable = Unavailable::new();
        unavailable
            .extend(found.iter_mut().rev().flat_map(|it| std::mem::take(&mut it.unavailable)));
        Ok(Self { selection, reader, found, unavailable, skipped })
    }

    pub fn for_each(mut self, mut visit: impl FnMut(View) -> std::io::Result<()>) -> Result<()> {
        self.found.into_iter().try_for_each(|FoundProfile { source, snapshot, .. }| {
            let snapshot =
                snapshot.map_or_else(|| self.selection.read(&mut self.reader, &source), Ok)?;
            Ok(visit(View::new(&snapshot))?)
        })
    }
}

impl Selection {
    fn read(&self, reader: &mut Reader, source: &ProfileFile) -> Result<Snapshot> {
        let mut snapshot = reader.read(source)?;
        if let Some(cold_rule) = &self.cold_rule {
            snapshot.capture.cold_rule = cold_rule(snapshot.capture.cold_rule);
        }
        snapshot.capture.wrappers.extend(&self.wrappers);
        // This comes before the filter, which would hide some callers.
        infer_wrappers(&mut snapshot);
        self.filter.drop_other_contexts(&mut snapshot);
        Ok(snapshot)
    }
}

fn unavailable(snapshot: &Snapshot) -> Unavailable {
    let reason = |measure: Measure| {
        let (why, process) = (measure.why_unavailable(snapshot)?, overview::process(snapshot));
        Some((measure, format!("{process} does not tell its {}: {why}", measure.noun())))
    };
    Measure::ALL.into_iter().filter_map(reason).collect()
}
