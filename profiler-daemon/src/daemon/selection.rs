//! The rules that choose which processes the daemon profiles.

use std::path::Path;

use profiler_profile::labels::{self, LabelRule};
use profiler_profile::snapshot::ProcessInfo;
use regex_lite::Regex;

use super::config::values;

#[derive(Clone, Debug, Default, clap::Args, serde::Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Rules {
    /// The process's name, as `ps -e` shows it, contains a match of this
    #[arg(long, value_name = "REGEX")]
    #[serde(deserialize_with = "values::list")]
    pub comm: Vec<Regex>,
    /// The whole path of the process's executable matches this
    #[arg(long, value_name = "GLOB")]
    #[serde(deserialize_with = "values::list")]
    pub exe: Vec<glob::Pattern>,
    /// The process is in or below this control group
    #[arg(long, value_name = "PATH")]
    #[serde(deserialize_with = "values::list")]
    pub cgroup: Vec<String>,
    /// The process is in this systemd unit or slice; this and --cgroup count as one kind
    #[arg(long, value_name = "NAME")]
    #[serde(deserialize_with = "values::list")]
    pub unit: Vec<String>,
    /// The process has this effective user id
    #[arg(long, value_name = "N", value_parser = values::parsed::<u32>)]
    #[serde(deserialize_with = "values::list")]
    pub uid: Vec<u32>,
    /// The process has such a label; each key counts as a kind
    #[arg(id = "select_label", long = "select-label", value_name = "KEY=GLOB")]
    #[serde(deserialize_with = "values::pairs")]
    pub label: Vec<LabelRule>,
}

impl Rules {
    /// Overrides `other`: each kind of rule that `self` has replaces that kind in `other`.
    pub fn over(self, other: Self) -> Self {
        fn either<T>(first: Vec<T>, second: Vec<T>) -> Vec<T> {
            if first.is_empty() { second } else { first }
        }
        let (cgroup, unit) = match self.cgroup.is_empty() && self.unit.is_empty() {
            true => (other.cgroup, other.unit),
            false => (self.cgroup, self.unit),
        };
        Self {
            comm: either(self.comm, other.comm),
            exe: either(self.exe, other.exe),
            cgroup,
            unit,
            uid: either(self.uid, other.uid),
            label: either(self.label, other.label),
        }
    }

    pub fn and(mut self, other: Self) -> Self {
        self.comm.extend(other.comm);
        self.exe.extend(other.exe);
        self.cgroup.extend(other.cgroup);
        self.unit.extend(other.unit);
        self.uid.extend(other.uid);
        self.label.extend(other.label);
        self
    }

    /// Whether it has a rule on what a process can change without an exec.
    fn tests_changeable_facts(&self) -> bool {
        self.comm.len() + self.cgroup.len() + self.unit.len() + self.uid.len() + self.label.len()
            > 0
    }

    /// For each kind of rule that is in use, apart from labels, tells whether any rule of that kind matches.
    fn verdicts(&self, process: &ProcessInfo) -> impl Iterator<Item = bool> {
        let in_cgroup = |wanted: &String| {
            let wanted = wanted.strip_prefix("/sys/fs/cgroup").unwrap_or(wanted);
            Path::new(&process.cgroup).starts_with(Path::new("/").join(wanted))
        };
        let in_unit = |unit: &String| {
            let mut parts = process.cgroup.split('/');
            parts.any(|part| part == unit || part.strip_suffix(".service") == Some(unit))
        };
        let exe = process.exe.to_string_lossy();
        [
            (self.comm.len(), self.comm.iter().any(|it| it.is_match(&process.comm))),
            (self.exe.len(), self.exe.iter().any(|it| it.matches(&exe))),
            (
                self.cgroup.len() + self.unit.len(),
                self.cgroup.iter().any(in_cgroup) || self.unit.iter().any(in_unit),
            ),
            (self.uid.len(), self.uid.contains(&process.uid)),
        ]
        .into_iter()
        .filter_map(|(entries, matches)| (entries > 0).then_some(matches))
    }
}

#[derive(Clone, Debug, Default)]
pub struct Selection {
    pub select: Rules,
    pub exclude: Rules,
}

impl Selection {
    /// Whether a process can come to be refused without an exec.
    pub fn can_change_its_verdict(&self) -> bool {
        self.select.tests_changeable_facts() || self.exclude.tests_changeable_facts()
    }

    /// Returns the reason why a process must not be profiled, or `None` if it may be.
    pub fn refusal(&self, process: &ProcessInfo) -> Option<&'static str> {
        let verdicts = |rules| labels::verdicts(rules, &process.labels);
        self.refusal_without_labels(process)
            .or_else(|| verdicts(&self.select.label).any(|it| !it).then_some("not selected"))
            .or_else(|| verdicts(&self.exclude.label).any(|it| it).then_some("excluded"))
    }

    pub fn refusal_without_labels(&self, process: &ProcessInfo) -> Option<&'static str> {
        if !self.select.verdicts(process).all(|matches| matches) {
            Some("not selected")
        } else if self.exclude.verdicts(process).any(|matches| matches) {
            Some("excluded")
        } else if process.pid == 1 && self.select.comm.is_empty() && self.select.exe.is_empty() {
            Some("PID 1 is taken only by its name or executable")
        } else {
            None
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn refusal(select: &str, exclude: &str, pid: u32) -> Option<&'static str> {
        let selection = Selection {
            select: toml::from_str(select).unwrap(),
            exclude: toml::from_str(exclude).unwrap(),
        };
        selection.refusal(&ProcessInfo {
            pid,
            comm: "redis-server".into(),
            exe: "/usr/bin/redis-check-rdb".into(),
            cgroup: "/system.slice/redis.service".into(),
            uid: 105,
            labels: [("team".into(), "cache".into()), ("tier".into(), "1".into())].into(),
            ..ProcessInfo::default()
        })
    }

    #[test]
    fn one_entry_of_each_kind_must_match() {
        for select in [
            "",
            "comm = ['^x', '^redis']",
            "exe = '/usr/*'\nuid = 105",
            "unit = 'redis'\ncgroup = '/x'",
            "cgroup = 'system.slice/'",
            "label = ['team=db', 'team=ca*', 'tier=1']",
            "label = { team = ['db', 'cache'], tier = 1 }",
        ] {
            assert_eq!(refusal(select, "", 7), None, "{select}");
        }
        for select in [
            "comm = 'redis'\nuid = 0",
            "exe = 'redis*'",
            "unit = 'redi'",
            "cgroup = '/system'",
            "label = ['team=cache', 'tier=2']",
        ] {
            assert_eq!(refusal(select, "", 7), Some("not selected"), "{select}");
        }
    }

    #[test]
    fn any_exclusion_wins_and_pid_1_must_be_named() {
        assert_eq!(
            refusal("comm = 'redis'", "comm = 'x'\nunit = 'system.slice'", 7),
            Some("excluded")
        );
        assert_eq!(refusal("", "label = ['team=db', 'tier=1']", 7), Some("excluded"));
        assert!(refusal("uid = 105", "", 1).is_some());
        assert_eq!(refusal("comm = 'redis'", "", 1), None);
    }
}
