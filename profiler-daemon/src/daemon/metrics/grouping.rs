//! Divides the processes into a bounded number of groups, each of which has its own series.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use profiler_capture::AllocationTotals;
use profiler_profile::cgroup;
use profiler_profile::labels::Key;
use profiler_profile::snapshot::ProcessInfo;

use super::label;

/// The processes of any further group have "other" for each label.
pub const MAX_GROUPS: usize = 200;

/// A group's series are kept for this long after its last process has ended.
pub const LINGER: Duration = Duration::from_secs(300);

/// A process whose probes have been off for this long has no known rate of allocations.
pub const STALE: Duration = Duration::from_secs(10);

/// The values of a group's labels, in the order of [`Grouping::names`].
pub type Values = Vec<String>;

pub struct Grouping {
    /// How the names of its metrics begin.
    pub prefix: &'static str,
    pub names: Vec<String>,
    /// `None` for the executable and the unit.
    keys: Option<Vec<Key>>,
    pub groups: BTreeMap<Values, Group>,
}

pub struct Group {
    pub totals: AllocationTotals,
    pub updated: Instant,
    /// When the rate of any of its processes was last known.
    measured: Option<Instant>,
}

impl Grouping {
    pub fn by_exe_and_unit() -> Self {
        let names = vec!["exe".into(), "unit".into()];
        Self { prefix: "memprofd_", names, keys: None, groups: BTreeMap::new() }
    }

    pub fn by_labels(keys: &[Key]) -> Self {
        let names = keys.iter().map(Key::with_underscores).collect();
        Self { prefix: "memprofd_group_", names, keys: Some(keys.into()), groups: BTreeMap::new() }
    }

    pub fn group_of(&self, process: &ProcessInfo) -> Values {
        let value = |Key(key): &Key| label(process.labels.get(key).map_or("", String::as_str));
        let values = match &self.keys {
            Some(keys) => keys.iter().map(value).collect(),
            None => {
                let unit = cgroup::unit(&process.cgroup).unwrap_or_default();
                vec![label(&process.exe.to_string_lossy()), label(unit)]
            }
        };
        match self.groups.len() < MAX_GROUPS || self.groups.contains_key(&values) {
            true => values,
            false => vec!["other".into(); values.len()],
        }
    }

    /// `off` is how long the process's probes have been off, or `None` if they were never on.
    pub fn add(&mut self, group: &Values, totals: &AllocationTotals, off: Option<Duration>) {
        let now = Instant::now();
        let new = || Group { totals: AllocationTotals::default(), updated: now, measured: None };
        let group = self.groups.entry(group.clone()).or_insert_with(new);
        group.updated = now;
        group.measured = group.measured.max(off.and_then(|it| now.checked_sub(it)));
        group.totals.combine(totals, u64::saturating_add);
    }

    pub fn expire(&mut self) {
        self.groups.retain(|_, group| group.updated.elapsed() < LINGER);
    }
}

impl Group {
    /// A counter that stood still would give a rate of 0.
    pub fn has_known_rate(&self, is_running: bool) -> bool {
        self.measured.is_some_and(|it| !is_running || it.elapsed() < STALE)
    }
}
