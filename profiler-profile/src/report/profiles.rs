//! Chooses and reads the profiles that a report covers.

use std::cmp::Reverse;
use std::path::Path;

use anyhow::{Result, ensure};

use super::{Filter, Measure, overview};
use crate::import::{self, Reader, Source};
use crate::snapshot::{ColdRule, Snapshot, View};
use crate::terminal::wording;

/// How stored profiles are to be read.
#[derive(Default)]
pub struct Selection {
    pub input: import::Options,
    pub filter: Filter,
    /// Gives the rule that takes the place of the recording's.
    pub cold_rule: Option<Box<dyn Fn(ColdRule) -> ColdRule>>,
}

/// The latest profile of each process image. One is in memory at a time.
pub struct Profiles<'a> {
    selection: &'a Selection,
    reader: Reader,
    found: Vec<Found>,
}

struct Found {
    source: Source,
    /// Kept where it is the only one, so that it is read once.
    snapshot: Option<Snapshot>,
    size: u64,
    /// For each measure that it cannot tell, a sentence that says why.
    lacks: Vec<(Measure, String)>,
}

impl<'a> Profiles<'a> {
    /// Those at or under `path`, the largest by `order` first. A damaged one fails here.
    pub fn find(path: &Path, selection: &'a Selection, order: Measure) -> Result<Self> {
        let sources = import::find(&[path.to_owned()], &selection.input, None)?;
        let (mut reader, is_alone) = (Reader::new(&selection.input)?, sources.len() == 1);
        let mut found = Vec::new();
        reader.progress().shown_during(|| {
            for source in sources {
                let snapshot = selection.read(&mut reader, &source)?;
                if selection.filter.admits(&snapshot.process) {
                    let (size, lacks) = (order.total(&snapshot), lacks(&snapshot));
                    found.push(Found {
                        source,
                        snapshot: is_alone.then_some(snapshot),
                        size,
                        lacks,
                    });
                }
            }
            anyhow::Ok(())
        })?;
        ensure!(
            !found.is_empty(),
            "no process in {} has that --pid or --comm",
            wording::path(path)
        );
        found.sort_by_key(|it| Reverse(it.size));
        Ok(Self { selection, reader, found })
    }

    /// Why one of them cannot tell this measure, if any cannot.
    pub fn lack(&self, measure: Measure) -> Option<&str> {
        let mut lacks = self.found.iter().flat_map(|it| &it.lacks);
        lacks.find(|(lacking, _)| *lacking == measure).map(|(_, why)| why.as_str())
    }

    pub fn for_each(mut self, mut visit: impl FnMut(View) -> std::io::Result<()>) -> Result<()> {
        self.found.into_iter().try_for_each(|Found { source, snapshot, .. }| {
            let snapshot =
                snapshot.map_or_else(|| self.selection.read(&mut self.reader, &source), Ok)?;
            Ok(visit(View::new(&snapshot))?)
        })
    }
}

impl Selection {
    fn read(&self, reader: &mut Reader, source: &Source) -> Result<Snapshot> {
        let mut snapshot = reader.read(source)?;
        if let Some(cold_rule) = &self.cold_rule {
            snapshot.capture.cold_rule = cold_rule(snapshot.capture.cold_rule);
        }
        self.filter.drop_other_contexts(&mut snapshot);
        Ok(snapshot)
    }
}

fn lacks(snapshot: &Snapshot) -> Vec<(Measure, String)> {
    let lack = |measure: Measure| {
        let (why, process) = (measure.lack(snapshot)?, overview::process(snapshot));
        Some((measure, format!("{process} does not tell its {}: {why}", measure.noun())))
    };
    Measure::ALL.into_iter().filter_map(lack).collect()
}
