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

/// A snapshot that `merge` or the daemon has added up. Its recordings are read again where they are
/// needed, since those of a fleet would take gigabytes.
struct Sum {
    source: ProfileFile,
    /// Of two that overlap, the one with the higher rank may hold all of the other.
    rank: (usize, u128, bool),
    boots: BTreeSet<String>,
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
            let times = recordings.iter().map(|it| u128::from(it.taken_unix_ns));
            let rank = (recordings.len(), times.sum(), head.is_imported());
            let mut boots = BTreeSet::new();
            boots.extend(recordings.into_iter().map(|it| it.image.boot_id));
            sums.push(Sum { source, rank, boots });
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

    sums.sort_by_key(|sum| Reverse(sum.rank));
    let single_boots = BTreeSet::from_iter(single.keys().map(|it| it.boot_id.clone()));
    let mut chosen = Vec::new();
    for group in sharing_a_boot(&sums) {
        match group[..] {
            [alone] if alone.boots.is_disjoint(&single_boots) => chosen.push(alone),
            _ => chosen.extend(without_overlap(&group, &mut single)?),
        }
    }
    let sums = chosen.into_iter().map(|sum| sum.source.clone());
    Ok(sums.chain(mark_superseded(single, &programs)).chain(llvms).collect())
}

/// Groups the sums so that no process can be in two groups. Each group keeps their order.
fn sharing_a_boot(sums: &[Sum]) -> Vec<Vec<&Sum>> {
    let mut of_boot = BTreeMap::<&str, Vec<usize>>::new();
    for (index, sum) in sums.iter().enumerate() {
        sum.boots.iter().for_each(|boot| of_boot.entry(boot).or_default().push(index));
    }
    let (mut ungrouped, mut groups) = (BTreeSet::from_iter(0..sums.len()), Vec::new());
    while let Some(first) = ungrouped.pop_first() {
        let (mut group, mut unvisited) = (BTreeSet::from([first]), vec![first]);
        while let Some(index) = unvisited.pop() {
            let others = sums[index].boots.iter().flat_map(|it| of_boot.remove(&**it)).flatten();
            unvisited.extend(others.filter(|it| ungrouped.remove(it) && group.insert(*it)));
        }
        groups.push(group.into_iter().map(|index| &sums[index]).collect());
    }
    groups
}

/// Leaves out the sums that add nothing, and takes from `single` what the others hold.
fn without_overlap<'a>(sums: &[&'a Sum], single: &mut Latest) -> Result<Vec<&'a Sum>> {
    let (mut chosen, mut summed) = (Vec::new(), Latest::new());
    for &sum @ Sum { source, .. } in sums {
        let head = Snapshot::read_head(&source.path).with_context(|| source.cannot_read())?;
        let recordings = head.recordings();
        let is_known = |it: &RecordingId| has_since(single, it) || has_since(&summed, it);
        if !head.is_imported() && recordings.iter().all(is_known) {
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
        note(&mut summed, recordings, source);
        chosen.push(sum);
    }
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
