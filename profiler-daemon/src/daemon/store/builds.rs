//! Keeps one merged profile for each build. Every process counts exactly once in it, even if the
//! daemon is killed in the middle of a merge.
//!
//! | In a build's directory | Contents |
//! |---|---|
//! | `running/NAME` | a hard link to the latest snapshot of each process |
//! | `ended-N/NAME` | the snapshots to add to `sum-N`; if that exists, they are already in it |
//! | `sum-N` | a snapshot of all processes that have ended |
//! | `merged.profdata` | the latest sum plus the running processes |

use std::collections::BTreeSet;
use std::path::Path;
use std::{fs, io};

use anyhow::{Context, Result};
use profiler_profile::export;
use profiler_profile::snapshot::{ColdRule, Merger, ReadError, Snapshot};

use super::children;

const RUNNING: &str = "running";

/// No more processes are added to a sum once it has this many contexts, frames or locations.
const MAX_SUM_SIZE: [usize; 3] = [500_000, 32_000_000, 1_000_000];

pub fn add(build: &Path, name: &str, snapshot: &Path) -> io::Result<()> {
    fs::create_dir_all(build.join(RUNNING))?;
    let temporary = build.join(".tmp-link");
    let _absent = fs::remove_file(&temporary);
    fs::hard_link(snapshot, &temporary)?;
    fs::rename(temporary, build.join(RUNNING).join(name))
}

pub fn has_parts(build: &Path) -> bool {
    children(build).any(|entry| children(&entry).next().is_some())
}

pub fn merge(build: &Path, running: &BTreeSet<String>, rule: ColdRule) -> Result<()> {
    let numbered = |prefix: &str, number: u64| build.join(format!("{prefix}-{number}"));
    let number_of = |path: &Path, prefix: &str| {
        path.file_name()?.to_str()?.strip_prefix(prefix)?.parse::<u64>().ok()
    };
    let mut latest = children(build).filter_map(|path| number_of(&path, "sum-")).max().unwrap_or(0);
    let mut merger = Merger::default();
    if latest > 0 {
        add_part(&mut merger, &numbered("sum", latest))?;
    }

    let ended = numbered("ended", latest + 1);
    for part in children(&build.join(RUNNING)) {
        let name = part.file_name().unwrap_or_default();
        if !running.contains(&*name.to_string_lossy()) {
            fs::create_dir_all(&ended)?;
            fs::rename(&part, ended.join(name))?;
        }
    }
    children(&ended).try_for_each(|part| add_part(&mut merger, &part))?;
    if let Some(sum) = merger.sum().filter(|_| ended.exists()) {
        latest += 1;
        export::write_snapshot(&numbered("sum", latest), sum)?;
    }

    children(&build.join(RUNNING)).try_for_each(|part| add_part(&mut merger, &part))?;
    if let Some(sum) = merger.sum() {
        sum.capture.cold_rule = rule;
        export::write_indexed(&build.join("merged.profdata"), sum)?;
    }
    for path in children(build) {
        if number_of(&path, "sum-").is_some_and(|number| number < latest) {
            fs::remove_file(path)?;
        } else if number_of(&path, "ended-").is_some_and(|number| number <= latest) {
            fs::remove_dir_all(path)?;
        }
    }
    Ok(())
}

fn add_part(merger: &mut Merger, part: &Path) -> Result<()> {
    if merger.size().into_iter().zip(MAX_SUM_SIZE).any(|(size, max)| size >= max) {
        log::warn!("{} is left out of its build's profile, which is full", part.display());
        return Ok(());
    }
    match Snapshot::read(part) {
        Ok(snapshot) => merger.add(snapshot),
        // Retrying cannot repair the file, so skip it and merge the others.
        Err(error @ (ReadError::Damaged(_) | ReadError::NotASnapshot)) => {
            log::warn!("{} is left out of its build's profile: {error}", part.display());
        }
        Err(error) => return Err(error).with_context(|| format!("cannot read {}", part.display())),
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use profiler_profile::snapshot::Context;

    fn store(build: &Path, name: &str, alloc_count: u64) {
        let mut snapshot = Snapshot { contexts: vec![Context::default()], ..Snapshot::default() };
        snapshot.contexts[0].stats.mib.alloc_count = alloc_count;
        let file = tempfile::NamedTempFile::new_in(build).unwrap();
        snapshot.write_to(file.as_file()).unwrap();
        add(build, name, file.path()).unwrap();
    }

    fn count_in(sum: &Path) -> u64 {
        Snapshot::read(sum).unwrap().contexts[0].stats.mib.alloc_count
    }

    #[test]
    fn a_full_sum_takes_no_further_process() {
        let folder = tempfile::tempdir().unwrap();
        let build = folder.path();
        let mut full = Snapshot { locations: vec![Default::default()], ..Snapshot::default() };
        full.contexts
            .push(Context { stack: vec![0; MAX_SUM_SIZE[1]].into(), ..Context::default() });
        let mut merger = Merger::default();
        merger.add(full);
        store(build, "a", 1);
        add_part(&mut merger, &build.join("running/a")).unwrap();
        assert_eq!(merger.size(), [1, MAX_SUM_SIZE[1], 1]);
    }

    #[test]
    fn a_process_counts_once_though_it_is_stored_twice_and_the_clean_up_is_cut_short() {
        let folder = tempfile::tempdir().unwrap();
        let (build, rule) = (folder.path(), ColdRule::default());
        store(build, "a", 1);
        merge(build, &["a".to_owned()].into(), rule).unwrap();
        store(build, "a", 10);
        fs::copy(build.join("running/a"), build.join("kept")).unwrap();
        merge(build, &BTreeSet::new(), rule).unwrap();
        assert_eq!(count_in(&build.join("sum-1")), 10);

        fs::create_dir(build.join("ended-1")).unwrap();
        fs::rename(build.join("kept"), build.join("ended-1/a")).unwrap();
        store(build, "b", 200);
        merge(build, &BTreeSet::new(), rule).unwrap();
        assert_eq!(count_in(&build.join("sum-2")), 210);
        assert!(!has_parts(build) && !build.join("sum-1").exists());
    }
}
