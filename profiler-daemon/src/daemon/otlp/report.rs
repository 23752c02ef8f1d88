//! What became of the profiles, for `status` and the metrics. Scripts depend on the names.

use std::collections::BTreeMap;
use std::fmt;

use profiler_profile::terminal::wording::{counted, escaped, number};
use serde::{Deserialize, Serialize};
use strum::{IntoStaticStr, VariantArray};

/// Why a profile was dropped.
#[derive(Clone, Copy, IntoStaticStr, VariantArray)]
#[strum(serialize_all = "snake_case")]
pub enum Cause {
    Rejected,
    Unconfirmed,
    QueueFull,
    TooOld,
    Damaged,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Report {
    /// The scheme, host and port.
    pub endpoint: String,
    pub sent: u64,
    pub queued: u64,
    pub dropped: BTreeMap<String, u64>,
    /// The requests that failed, and were to be sent again.
    pub retries: u64,
    /// Those of them that the receiver may have taken.
    pub unanswered: u64,
    /// That of the latest request.
    pub last_error: Option<String>,
}

impl Report {
    pub(super) fn new() -> Self {
        let dropped = Cause::VARIANTS.iter().map(|it| (<&str>::from(it).into(), 0)).collect();
        let (endpoint, sent, queued, retries, unanswered, last_error) = Default::default();
        Self { endpoint, sent, queued, dropped, retries, unanswered, last_error }
    }

    pub(super) fn count_dropped(&mut self, cause: Cause, profiles: u64) {
        self.dropped.entry(<&str>::from(cause).into()).and_modify(|it| *it += profiles);
    }
}

impl fmt::Display for Report {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let [queued, dropped] = [self.queued, self.dropped.values().sum()].map(number);
        let (sent, endpoint) = (counted(self.sent, "profile"), escaped(&self.endpoint));
        write!(
            out,
            "{sent} sent, {queued} queued and {dropped} dropped; the endpoint is {endpoint}"
        )?;
        self.last_error.iter().try_for_each(|error| write!(out, "; {}", escaped(error)))
    }
}
