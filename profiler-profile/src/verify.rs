//! Checks one profile file of any kind.

use std::path::Path;

use anyhow::{Context, Result, bail};
use profiler_memprof::verify::{Ids, Sound, impossibility};
use profiler_memprof::{indexed, raw};

use crate::import::{Binary, FileKind, ProfileFile};
use crate::snapshot::{ContextStats, Snapshot};
use crate::terminal::wording;

pub fn verify(file: &Path, binary: Option<&Binary>) -> Result<Sound> {
    let source = ProfileFile::at(file)?;
    let bytes = source.bytes()?;
    let check = || {
        let (mut sound, build_ids): (_, Vec<_>) = match source.kind {
            FileKind::Snapshot => {
                let snapshot = Snapshot::read_from(bytes.as_slice())?;
                let sound = verify_snapshot(&snapshot)?;
                (sound, snapshot.modules.into_iter().map(|it| it.build_id).collect())
            }
            FileKind::Raw => {
                let sound = raw::verify(&bytes)?;
                let segments = raw::dumps(&bytes).take(1).flatten().flat_map(|dump| dump.segments);
                (sound, segments.map(|it| it.build_id).collect())
            }
            FileKind::Indexed => (
                indexed::verify(&bytes)?,
                indexed::Reader::new(&bytes)?.header().binary_ids.clone(),
            ),
        };
        match binary {
            Some(_) if source.kind == FileKind::Indexed && build_ids.is_empty() => {
                sound.cautions.push("it has no build id to compare with the binary's".into());
            }
            Some(binary) => _ = Binary::among(std::slice::from_ref(binary), &build_ids)?,
            None => {}
        }
        if sound.contexts == 0 {
            sound.cautions.push("it has no context, so it gives no hint".into());
        }
        anyhow::Ok(sound)
    };
    check().with_context(|| format!("{} is bad", wording::path(file)))
}

/// The checksum and every index were already checked when the snapshot was read.
fn verify_snapshot(snapshot: &Snapshot) -> Result<Sound> {
    for (number, context) in (1..).zip(&snapshot.contexts) {
        let stats = &context.stats;
        // Estimated totals are scaled independently, so they need not be consistent.
        let excess = || excess_of_live(stats).filter(|_| snapshot.is_exact());
        if let Some(problem) = impossibility(&stats.mib).or_else(excess) {
            bail!("context record {number}: {problem}");
        }
    }
    Ok(Sound {
        format: "memprofd snapshot with a right checksum".into(),
        records: snapshot.contexts.len(),
        contexts: snapshot.contexts.len(),
        ids: Ids::Positions,
        cautions: vec![],
    })
}

fn excess_of_live(stats: &ContextStats) -> Option<String> {
    let most_bytes = stats.live_bytes.max(stats.peak_bytes);
    (stats.live_count > stats.mib.alloc_count || most_bytes > stats.mib.total_size)
        .then(|| "more is live than was allocated".into())
}
