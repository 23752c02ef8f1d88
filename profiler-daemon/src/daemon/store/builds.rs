//! Keeps one merged profile for each build. Any user can run a binary and forge its events, so each
//! has an [`Aggregate`] of their own, and the merged profile takes in only the chosen ones.
//!
//! | In a build's directory | Contents |
//! |---|---|
//! | `users/UID/` | one user's aggregate |
//! | `first-user` | the uid of the user who ran the build first |
//! | `merged.evidence` | a snapshot of the chosen aggregates, with their running processes |
//! | `merged.profdata` | the same for clang |
//! | `merged-users` | whose aggregates those two hold, one a line; empty while that is changing |
//!
//! An earlier release kept one aggregate of all users, in the build's directory itself. That
//! *mixed* one cannot be taken apart. It stays where it is, gets no new recordings, and is always
//! taken in. The empty file `upgraded` has the time at which it was closed.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use anyhow::Result;
use profiler_profile::export;
use profiler_profile::file::file_name;
use profiler_profile::import::{self, EVIDENCE_EXTENSION, ProfileFile, SET_ASIDE_EXTENSION};
use profiler_profile::snapshot::{ColdRule, Merger, ProcessInfo, Snapshot};

use super::aggregate::{Aggregate, MAX_SUM_SIZE, list, modified, read, set_aside};
use super::retention::{Item, Keep};
use super::users::{MergeUsers, user_of};
use super::{build_name, children, remove_partial_files};

const USERS: &str = "users";
const FIRST_USER: &str = "first-user";
const MERGED: &str = "merged.profdata";
const MERGED_USERS: &str = "merged-users";
const UPGRADED: &str = "upgraded";

/// No more aggregates are taken in once the merged profile is as large as this many full ones.
const MAX_FULL_AGGREGATES: usize = 3;

/// Whose aggregate it is.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Owner {
    Mixed,
    User(u32),
}

impl Owner {
    fn line(self) -> String {
        match self {
            Self::Mixed => "mixed\n".into(),
            Self::User(uid) => format!("{uid}\n"),
        }
    }
}

pub struct Build<'a> {
    pub folder: &'a Path,
    /// The store's `profiles/`.
    pub profiles: &'a Path,
}

impl Build<'_> {
    /// Called before a daemon writes anything.
    pub fn open(&self) {
        children(&self.folder.join(USERS)).for_each(|it| remove_partial_files(&it));
        if self.aggregate(Owner::Mixed).exists() {
            // Without it, a recovery takes every stored profile for a part of the mixed aggregate.
            let _exists_or_full = File::create_new(self.folder.join(UPGRADED));
        }
    }

    /// Notes that the recording `name` is of this build and this user.
    pub fn add(&self, name: &str, uid: u32) -> io::Result<()> {
        if self.aggregate(Owner::Mixed).has_running(name) {
            return Ok(());
        }
        self.aggregate(Owner::User(uid)).add(name)
    }

    /// The user for whom the recording `name` has been added, if it has not ended.
    pub fn user_running(&self, name: &str) -> Option<u32> {
        let mut uids = self.uids().unwrap_or_default().into_iter();
        uids.find(|&uid| self.aggregate(Owner::User(uid)).has_running(name))
    }

    /// The recordings whose files a merge may still need.
    pub fn parts(&self) -> Vec<PathBuf> {
        let owners = self.owners().unwrap_or_default();
        owners.into_iter().flat_map(|owner| self.aggregate(owner).parts()).collect()
    }

    /// Reads and writes only what is out of date. Returns the users who are left out.
    pub fn merge(
        &self,
        running: &BTreeSet<String>,
        rule: ColdRule,
        users: &MergeUsers,
    ) -> Result<Vec<u32>> {
        let (mut chosen, mut left_out) = (self.owners()?, Vec::new());
        let first = self.first_user(&chosen)?;
        chosen.retain(|&owner| match owner {
            Owner::User(uid) if !users.contains(uid, first) => {
                left_out.push(uid);
                false
            }
            _ => true,
        });
        if !self.is_current(&chosen) {
            self.write_merged(chosen, first, running, rule)?;
        }
        for &uid in &left_out {
            let aggregate = self.aggregate(Owner::User(uid));
            if aggregate.needs_settling(running) {
                aggregate.settle(running, || self.recover(Owner::User(uid)))?;
                aggregate.clean_up()?;
            }
        }
        Ok(left_out)
    }

    /// What retention may delete. The merged profile goes together with the aggregates in it, so a
    /// user who is left out neither keeps it alive nor takes it along.
    pub fn items(&self) -> Vec<Item> {
        let (first_user, users) = (self.folder.join(FIRST_USER), self.folder.join(USERS));
        let mut merged =
            Vec::from_iter(children(self.folder).filter(|it| *it != first_user && *it != users));
        let (held, mut items) = (self.held().unwrap_or_default(), Vec::new());
        for folder in children(&users) {
            if held.lines().any(|line| line == file_name(&folder)) {
                merged.push(folder);
            } else {
                let aggregate = Aggregate { folder: folder.clone(), profiles: self.profiles };
                let keep = if aggregate.parts().is_empty() { Keep::No } else { Keep::InUse };
                items.push(Item::of(vec![folder], keep));
            }
        }
        items.extend((!merged.is_empty()).then(|| Item::of(merged, Keep::No)));
        // Otherwise a user could become the first by filling the store.
        items.push(match items.is_empty() {
            true => {
                Item::of(vec![self.folder.into()], Keep::Last).changed_at(modified(self.folder))
            }
            false => Item::of(vec![first_user], Keep::InUse),
        });
        items
    }

    fn is_current(&self, chosen: &[Owner]) -> bool {
        let files = self.merged_files();
        if chosen.is_empty() {
            return self.held().is_none() && !files.iter().any(|it| it.exists());
        }
        self.holds_just(chosen)
            && files.iter().all(|it| it.metadata().is_ok_and(|it| it.len() > 0))
            && !chosen.iter().any(|&owner| self.aggregate(owner).needs_merge())
    }

    fn write_merged(
        &self,
        mut chosen: Vec<Owner>,
        first: Option<u32>,
        running: &BTreeSet<String>,
        rule: ColdRule,
    ) -> Result<()> {
        // If there is not room for all, the largest of the later users are left out.
        chosen.sort_by_cached_key(|&owner| match owner {
            Owner::User(uid) if first != Some(uid) => {
                (self.aggregate(owner).sum_bytes() + 1, owner)
            }
            _ => (0, owner),
        });
        let (mut all, mut held) = (Merger::default(), Vec::new());
        for &owner in &chosen {
            let aggregate = self.aggregate(owner);
            let mut one = aggregate.settle(running, || self.recover(owner))?;
            let mut sizes = all.size().into_iter().zip(MAX_SUM_SIZE);
            if sizes.any(|(size, max)| size >= MAX_FULL_AGGREGATES * max) {
                log::warn!(
                    "{:?} is left out of its build's profile, which is full",
                    aggregate.folder
                );
                continue;
            }
            aggregate.add_running(&mut one)?;
            if all.sum().is_none() {
                all = one;
            } else if let Some(sum) = one.sum() {
                all.add(std::mem::take(sum));
            }
            held.push(owner);
        }

        let (list, [profdata, evidence]) = (self.folder.join(MERGED_USERS), self.merged_files());
        let changes_users = !list.exists() || !self.holds_just(&held);
        if changes_users {
            // After a kill from here on, the files must not pass for those of the old users.
            File::create(&list)?.sync_all()?;
        }
        if let Some(sum) = all.sum() {
            let ProcessInfo { comm, exe, uid, .. } = std::mem::take(&mut sum.process);
            sum.process = ProcessInfo { comm, exe, uid, ..ProcessInfo::default() };
            sum.capture.cold_rule = rule;
            export::write_snapshot(&evidence, sum)?;
            export::write_indexed(&profdata, sum)?;
        } else {
            for file in [profdata, evidence].iter().filter(|it| it.exists()) {
                fs::remove_file(file)?;
            }
        }
        if held.is_empty() {
            fs::remove_file(list)?;
        } else if changes_users {
            write_text(&list, &lines(&held))?;
        }
        chosen.iter().try_for_each(|&owner| self.aggregate(owner).clean_up())
    }

    /// Chooses the user whose recording began first, unless one has been chosen.
    fn first_user(&self, owners: &[Owner]) -> Result<Option<u32>> {
        let file = self.folder.join(FIRST_USER);
        match fs::read(&file) {
            Ok(text) => match String::from_utf8_lossy(&text).trim().parse() {
                Ok(uid) => return Ok(Some(uid)),
                Err(_) => set_aside(&file, &file.with_added_extension(SET_ASIDE_EXTENSION))?,
            },
            Err(error) if error.kind() == io::ErrorKind::NotFound => {}
            Err(error) => return Err(error.into()),
        }
        let mut starts = Vec::new();
        for &owner in owners {
            let Some((started, process)) = self.aggregate(owner).beginning()? else { continue };
            starts.push(match owner {
                Owner::Mixed => (None, user_of(&process)),
                Owner::User(uid) => (Some(started), uid),
            });
        }
        // An aggregate that cannot be read may still be recovered.
        let any = || self.uids().ok()?.first().copied();
        let first = starts.into_iter().min().map(|(_, uid)| uid).or_else(any);
        first.map(|uid| write_text(&file, &Owner::User(uid).line())).transpose()?;
        Ok(first)
    }

    /// Replaces a sum of which no copy can be read. `None` if its recordings are to be added again.
    fn recover(&self, owner: Owner) -> Result<Option<Snapshot>> {
        let aggregate = self.aggregate(owner);
        let (folder, [profdata, evidence]) = (aggregate.folder.display(), self.merged_files());
        let aside = format!("{MERGED}.{}.{SET_ASIDE_EXTENSION}", aggregate.latest_sum()?);
        let aside = aggregate.folder.join(aside);
        // Nothing can be taken out of a merged file, so it must hold no other user, and no process
        // that is still to be added.
        let is_usable = |file: &Path| {
            !aside.exists()
                && self.holds_just(&[owner])
                && aggregate.has_no_part_from(modified(file))
        };
        for file in [&evidence, &profdata].into_iter().filter(|it| is_usable(it)) {
            let import = || import::Reader::new(&Default::default())?.read(&ProfileFile::at(file)?);
            if let Ok(sum) = import() {
                log::warn!("the aggregate in {folder} is recovered from {}", file_name(file));
                aggregate.add_again_what_ended_last()?;
                return Ok(Some(sum));
            }
        }

        log::warn!("the aggregate in {folder} is rebuilt from the profiles that are still stored");
        if profdata.exists() && self.may_hold(owner) {
            set_aside(&profdata, &aside)?;
        }
        let upgraded = (self.aggregate(Owner::Mixed).exists())
            .then(|| modified(&self.folder.join(UPGRADED)).unwrap_or_else(SystemTime::now));
        for profile in list(self.profiles)? {
            let file = export::snapshot_in(&profile);
            let Some(snapshot) = read(&file)? else { continue };
            let its_owner = match modified(&file) < upgraded {
                true => Owner::Mixed,
                false => Owner::User(user_of(&snapshot.process)),
            };
            if its_owner == owner && build_name(&snapshot) == Some(file_name(self.folder)) {
                aggregate.add_again(&file_name(&profile))?;
            }
        }
        Ok(None)
    }

    /// Whether the merged files hold these aggregates and no others.
    fn holds_just(&self, owners: &[Owner]) -> bool {
        // An earlier release wrote no list.
        self.held().unwrap_or_else(|| Owner::Mixed.line()) == lines(owners)
    }

    fn may_hold(&self, owner: Owner) -> bool {
        let has_it = |list: &str| list.split_inclusive('\n').any(|line| line == owner.line());
        self.held().is_none_or(|list| list.is_empty() || has_it(&list))
    }

    fn held(&self) -> Option<String> {
        match fs::read_to_string(self.folder.join(MERGED_USERS)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => None,
            text => Some(text.unwrap_or_default()),
        }
    }

    fn merged_files(&self) -> [PathBuf; 2] {
        let profdata = self.folder.join(MERGED);
        let evidence = profdata.with_extension(EVIDENCE_EXTENSION);
        [profdata, evidence]
    }

    fn owners(&self) -> io::Result<Vec<Owner>> {
        let all = [Owner::Mixed].into_iter().chain(self.uids()?.into_iter().map(Owner::User));
        Ok(all.filter(|&owner| self.aggregate(owner).exists()).collect())
    }

    fn uids(&self) -> io::Result<BTreeSet<u32>> {
        let folders = list(&self.folder.join(USERS))?;
        Ok(folders.iter().filter_map(|it| file_name(it).parse().ok()).collect())
    }

    fn aggregate(&self, owner: Owner) -> Aggregate<'_> {
        let folder = match owner {
            Owner::Mixed => self.folder.to_owned(),
            Owner::User(uid) => self.folder.join(USERS).join(uid.to_string()),
        };
        Aggregate { folder, profiles: self.profiles }
    }
}

fn lines(owners: &[Owner]) -> String {
    BTreeSet::from_iter(owners).into_iter().map(|owner| owner.line()).collect()
}

fn write_text(file: &Path, text: &str) -> Result<()> {
    export::write_atomically(file, |out| {
        out.write_all(text.as_bytes())?;
        out.flush()?;
        out.get_ref().sync_data()
    })
}
