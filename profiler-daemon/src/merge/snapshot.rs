//! The sum as a snapshot, in which the evidence of equal contexts is pooled.

use anyhow::Result;

use super::Inputs;
use crate::input::Kind;
use crate::snapshot::{ColdRule, Merger, ProcessInfo, Snapshot};

/// It lists the recordings in it, so that none can be added a second time.
pub fn to_snapshot(Inputs { sources, reader, cold_rule }: Inputs) -> Result<Snapshot> {
    let (mut named, mut raw) = (Merger::default(), Merger::default());
    let (mut program, mut rule) = (None, None);
    for source in sources {
        let mut snapshot = reader.read_unnamed(source)?;
        snapshot.origin.recordings = snapshot.recordings();
        if source.kind == Kind::Snapshot {
            let own = snapshot.capture.cold_rule;
            rule = Some(rule.map_or(own, |known| strictest(known, own)));
        }
        program = Some(match program {
            Some(known) => in_common(known, &snapshot.process),
            None => snapshot.process.clone(),
        });
        if source.kind == Kind::Raw { &mut raw } else { &mut named }.add(snapshot);
    }
    if let Some(mut sum) = raw.into_sum() {
        reader.name_raw(&mut sum);
        named.add(sum);
    }
    let mut sum = named.into_sum().unwrap_or_default();
    sum.process = program.unwrap_or_default();
    sum.capture.cold_rule = cold_rule(rule.unwrap_or_default());
    Ok(sum)
}

fn strictest(a: ColdRule, b: ColdRule) -> ColdRule {
    ColdRule { lifetime_ms: a.lifetime_ms.max(b.lifetime_ms), density: a.density.min(b.density) }
}

/// Several processes have no pid, and a name only if they agree on it.
fn in_common(a: ProcessInfo, b: &ProcessInfo) -> ProcessInfo {
    ProcessInfo {
        comm: if a.comm == b.comm { a.comm } else { "merged".into() },
        exe: if a.exe == b.exe { a.exe } else { Default::default() },
        ..ProcessInfo::default()
    }
}
