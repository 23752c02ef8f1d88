//! Chooses among snapshots, so that each process counts once and with its latest numbers.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use anyhow::{Context, Result, bail};

use super::{FileKind, ProfileFile};
use crate::snapshot::{Ending, ImageId, Provenance, RecordingId, Snapshot};

/// When each image was last recorded, and in which file.
type Latest = BTreeMap<ImageId, (u64, ProfileFile)>;

/// The executable and the ending of the recording in each file.
type Programs = BTreeMap<PathBuf, (PathBuf, Ending)>;

/// A snapshot that `merge` wrote.
struct Sum {
    source: ProfileFile,
    recordings: Vec<RecordingId>,
    is_imported: bool,
}

/// Returns merged snapshots first, then single recordings ordered by process, then LLVM's files.
pub fn each_process_once(sources: Vec<ProfileFile>) -> Result<Vec<ProfileFile>> {
    let (snapshots, llvms): (Vec<_>, Vec<_>) =
        sources.into_iter().partition(|source| source.kind == FileKind::Snapshot);
    let (mut single, mut sums) = (Latest::new(), Vec::new());
    let (mut programs, mut with_pages) = (Programs::new(), BTreeSet::new());
    for source in snapshots {
        let head = Snapshot::read_head(&source.path).with_context(|| source.cannot_read())?;
        let recordings = head.recordings();
        if head.origin != Provenance::default() {
            sums.push(Sum { source, recordings, is_imported: head.is_imported() });
        } else {
            // Of two recorders that watch a process at once, only one gets its page evidence.
            let image = &recordings[0].image;
            if head.capture.pages.is_some_and(|it| it.blocks > 0) {
                with_pages.insert(image.clone()).then(|| single.remove(image));
            } else if with_pages.contains(image) {
                continue;
            }
            programs.insert(source.path.clone(), (head.process.exe, head.capture.ending));
            note(&mut single, recordings, &source);
        }
    }

    sums.sort_by_cached_key(|sum| {
        let times = sum.recordings.iter().map(|recording| u128::from(recording.taken_unix_ns));
        Reverse((sum.recordings.len(), times.sum::<u128>(), sum.is_imported))
    });
    let (mut chosen, mut summed) = (Vec::new(), Latest::new());
    for Sum { source, recordings, is_imported } in sums {
        let is_known = |it: &RecordingId| has_since(&single, it) || has_since(&summed, it);
        if !is_imported && recordings.iter().all(is_known) {
            continue;
        }
        for RecordingId { image, taken_unix_ns } in &recordings {
            let later = single.remove(image).filter(|(taken, _)| taken > taken_unix_ns);
            if let Some((_, other)) = later.as_ref().or(summed.get(image)) {
                bail!(
                    "process {} would count twice: it is in {:?}, and was merged into {:?}, from \
                     which it cannot be taken out; merge the snapshots that were recorded instead",
                    image.pid,
                    other.path,
                    source.path
                );
            }
        }
        note(&mut summed, recordings, &source);
        chosen.push(source);
    }
    chosen.extend(mark_superseded(single, &programs).chain(llvms));
    Ok(chosen)
}

/// Each start of the daemon gives a process a new exec count. Such a recording differs from one
/// after an exec in that the one before it did not end with an exec.
fn mark_superseded(
    single: Latest,
    programs: &Programs,
) -> impl Iterator<Item = ProfileFile> + use<> {
    let process = |image: &ImageId| (image.pid, image.start_ticks, image.boot_id.clone());
    let mut all =
        Vec::from_iter(single.into_iter().map(|(image, it)| (process(&image), it.0, it.1)));
    all.sort();
    for at in 1..all.len() {
        let [(exe, ending), (next_exe, _)] = [at - 1, at].map(|at| &programs[&all[at].2.path]);
        all[at - 1].2.is_superseded =
            all[at - 1].0 == all[at].0 && exe == next_exe && !ending.is_final();
    }
    all.into_iter().map(|(_, _, source)| source)
}

fn has_since(latest: &Latest, recording: &RecordingId) -> bool {
    latest.get(&recording.image).is_some_and(|&(taken, _)| taken >= recording.taken_unix_ns)
}

fn note(latest: &mut Latest, recordings: Vec<RecordingId>, source: &ProfileFile) {
    for recording in recordings {
        if !has_since(latest, &recording) {
            latest.insert(recording.image, (recording.taken_unix_ns, source.clone()));
        }
    }
}
