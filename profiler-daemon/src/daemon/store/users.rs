//! Whose evidence a recording is, and whose evidence a build's merged profile takes in.

use std::collections::BTreeSet;
use std::str::FromStr;

use nix::unistd::User;
use profiler_capture::process;
use profiler_profile::snapshot::ProcessInfo;

/// One entry of the setting `merge_users`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum MergeUser {
    /// The user who ran the build first.
    First,
    All,
    Uid(u32),
}

impl FromStr for MergeUser {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let text = text.trim();
        match (text, text.parse()) {
            ("first", _) => Ok(Self::First),
            ("all", _) => Ok(Self::All),
            (_, Ok(uid)) => Ok(Self::Uid(uid)),
            _ => match User::from_name(text) {
                Ok(Some(user)) => Ok(Self::Uid(user.uid.as_raw())),
                Ok(None) => {
                    Err(r#"there is no such user; give a name, a uid, "first" or "all""#.into())
                }
                Err(error) => Err(format!("cannot look up the user: {error}")),
            },
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct MergeUsers(BTreeSet<MergeUser>);

impl MergeUsers {
    /// An empty list stands for the first user.
    pub fn new(list: &[MergeUser]) -> Self {
        Self(if list.is_empty() {
            [MergeUser::First].into()
        } else {
            list.iter().copied().collect()
        })
    }

    pub(super) fn contains(&self, uid: u32, first: Option<u32>) -> bool {
        self.0.contains(&MergeUser::All)
            || self.0.contains(&MergeUser::Uid(uid))
            || (self.0.contains(&MergeUser::First) && first == Some(uid))
    }
}

/// The real uid, since whoever starts a set-user-ID program chooses what it does.
pub(super) fn user_of(process: &ProcessInfo) -> u32 {
    process.real_uid.unwrap_or(process.uid)
}

/// `None` if the process has ended.
pub(super) fn current_user_of(process: &ProcessInfo) -> Option<u32> {
    // In this order, the user cannot be that of a later process with the same id.
    let (uid, now) = (process::real_uid(process.pid)?, process::stat(process.pid).ok()?);
    (now.starttime == process.start_ticks && now.state != 'Z').then_some(uid)
}
