//! Merges profiles into a snapshot, pooling the evidence of equal contexts.

use std::fs::File;

use anyhow::{Context as _, Result};

use super::Inputs;
use crate::import::{FileKind, ProfileFile};
use crate::snapshot::{Body, Capture, ColdRule, Context, Merger, ProcessInfo, Snapshot};

#[derive(Default)]
struct Sum {
    merger: Merger,
    for_llvm: bool,
    program: Option<ProcessInfo>,
    /// The strictest cold rule among the stored snapshots.
    rule: Option<ColdRule>,
}

/// The result lists the recordings that it contains, so that a later merge cannot add one again.
pub fn to_snapshot(inputs: Inputs) -> Result<Snapshot> {
    add_up(inputs, Sum::default())
}

/// LLVM's formats have no list of recordings. That of a fleet would take gigabytes.
pub(super) fn sum_for_llvm(inputs: Inputs) -> Result<Snapshot> {
    add_up(inputs, Sum { for_llvm: true, ..Sum::default() })
}

fn add_up(Inputs { sources, reader, cold_rule }: Inputs, mut sum: Sum) -> Result<Snapshot> {
    let mut raw = Vec::new();
    for source in sources {
        match source.kind {
            FileKind::Snapshot => sum.add_stored(source).with_context(|| source.cannot_read())?,
            FileKind::Raw => raw.push(source),
            FileKind::Indexed => sum.add(reader.read(source)?, std::iter::empty()),
        }
    }
    if !raw.is_empty() {
        let imported = reader.read_raw(&raw, sum.for_llvm)?;
        if raw.len() == sources.len() {
            let cold_rule = cold_rule(ColdRule::default());
            return Ok(Snapshot { capture: Capture { cold_rule, ..imported.capture }, ..imported });
        }
        sum.add(imported, std::iter::empty());
    }
    let mut snapshot = sum.merger.sum().map(std::mem::take).unwrap_or_default();
    snapshot.process = sum.program.unwrap_or_default();
    snapshot.capture.cold_rule = cold_rule(sum.rule.unwrap_or_default());
    Ok(snapshot)
}

impl Sum {
    /// Each context is added as it is decoded, while it is still in the processor's cache.
    fn add_stored(&mut self, source: &ProfileFile) -> Result<()> {
        let body = Body::read_from(File::open(&source.path)?)?;
        let (mut snapshot, contexts) = body.decode()?;
        let own = snapshot.capture.cold_rule;
        self.rule = Some(self.rule.map_or(own, |known| strictest(known, own)));
        let mut outcome = Ok(());
        let censor = |mut context: Context| {
            if source.is_superseded {
                context.stats.censor_live();
            }
            context
        };
        snapshot.mappings = snapshot.mappings.into_iter().map(censor).collect();
        let contexts = contexts.map_while(|it| it.map_err(|error| outcome = Err(error)).ok());
        self.add(snapshot, contexts.map(censor));
        Ok(outcome?)
    }

    fn add(&mut self, mut snapshot: Snapshot, more: impl Iterator<Item = Context>) {
        snapshot.origin.recordings = if self.for_llvm { Vec::new() } else { snapshot.recordings() };
        self.program = Some(match self.program.take() {
            Some(known) => in_common(known, &snapshot.process),
            None => snapshot.process.clone(),
        });
        self.merger.add_with(snapshot, more);
    }
}

fn strictest(a: ColdRule, b: ColdRule) -> ColdRule {
    ColdRule { lifetime_ms: a.lifetime_ms.max(b.lifetime_ms), density: a.density.min(b.density) }
}

/// A merge of several processes has no pid. It keeps the name, the executable and each label only if
/// all agree.
fn in_common(mut a: ProcessInfo, b: &ProcessInfo) -> ProcessInfo {
    a.labels.retain(|key, value| b.labels.get(key) == Some(value));
    ProcessInfo {
        labels: a.labels,
        comm: if a.comm == b.comm { a.comm } else { "merged".into() },
        exe: if a.exe == b.exe { a.exe } else { Default::default() },
        ..ProcessInfo::default()
    }
}
