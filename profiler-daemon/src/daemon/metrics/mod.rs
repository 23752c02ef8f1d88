//! The metrics registry. It is separate from the session, so a scrape never waits for the session.

mod families;
mod grouping;
pub mod sharing;

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::time::Duration;

use profiler_capture::Summary;
use profiler_capture::process::Memory;
use profiler_capture::session::{ManagedProcess, ProbeState};
use profiler_profile::labels::Key;
use profiler_profile::report::{self, Measure};
use profiler_profile::snapshot::{Class, Growth, Losses, ProcessInfo, View};
use profiler_profile::terminal::wording::escaped;
use rustc_hash::FxHashMap;

use grouping::{Grouping, Values};

const TOP_SITES: usize = 5;
const MAX_LABEL: usize = 200;

#[derive(Default)]
pub struct Process {
    pid: u32,
    /// Its group in each of the registry's groupings.
    groups: Vec<Values>,
    exec_count: u32,
    /// The totals that have already been added to the counters.
    counted: Summary,
    /// `None` while the process is not probed.
    live_bytes: Option<u64>,
    memory: Memory,
    shared: Option<sharing::Shared>,
    overhead: f64,
    site_metrics: SiteMetrics,
}

/// The metrics that can only be computed from a symbolized snapshot.
#[derive(Default)]
pub struct SiteMetrics {
    /// `None` if accesses were not sampled.
    cold_bytes: Option<u64>,
    live_bytes: BySite,
    alloc_bytes: BySite,
    /// The growth of the leak suspects, in bytes per second.
    growth_rates: BySite,
    /// The estimated rates of the leak candidates, in bytes per second.
    candidate_rates: BySite,
}

type BySite = Vec<(String, u64)>;

#[derive(Default)]
pub struct Host {
    pub links: &'static str,
    pub trap_s: f64,
    pub budget: f64,
    pub host_budget: f64,
    pub overhead: f64,
    pub skipped: usize,
    pub states: [u64; 3],
    pub write_failures: u64,
    pub store_bytes: u64,
    pub otlp: Option<super::otlp::Report>,
}

pub struct Registry {
    pub host: Host,
    groupings: Vec<Grouping>,
    processes: FxHashMap<u32, Process>,
    losses: Losses,
}

impl SiteMetrics {
    pub fn of(view: &View) -> Self {
        let capture = &view.snapshot.capture;
        let cold =
            view.contexts.iter().map(|it| it.stats()).filter(|it| it.class(capture) == Class::Cold);
        let cold_bytes = (capture.ticks.hz > 0).then(|| cold.map(|it| it.live_bytes).sum());
        let (live_bytes, alloc_bytes) = report::top_sites(view, TOP_SITES)
            .map(|(name, amounts)| {
                let name = label(&name);
                ((name.clone(), amounts[Measure::Live]), (name, amounts[Measure::Allocated]))
            })
            .unzip();
        // A rate that has gone unmeasured for longer than it was measured is out of date.
        let is_current = |growth: Growth| growth.unconfirmed_seconds <= growth.age_seconds;
        let suspects =
            report::suspects(view).into_iter().filter(|it| is_current(it.growth)).take(TOP_SITES);
        let rates = suspects.map(|it| {
            (label(&it.site.replace("  ", " ")), it.growth.bytes_per_second.ceil() as u64)
        });
        let candidates = report::candidates(view);
        let sites = candidates.chunk_by(|a, b| a.site == b.site).take(TOP_SITES);
        let candidate_rates = Vec::from_iter(sites.map(|contexts| {
            let rate: f64 = contexts.iter().map(|it| it.evidence.bytes_per_second).sum();
            (label(&contexts[0].site.replace("  ", " ")), rate.ceil() as u64)
        }));
        Self { cold_bytes, live_bytes, alloc_bytes, growth_rates: rates.collect(), candidate_rates }
    }
}

fn label(text: &str) -> String {
    escaped(text).chars().take(MAX_LABEL).collect()
}

impl Registry {
    pub fn new(group_by: &[Key]) -> Self {
        let by_labels = (!group_by.is_empty()).then(|| Grouping::by_labels(group_by));
        let groupings = [Grouping::by_exe_and_unit()].into_iter().chain(by_labels).collect();
        let (host, processes, losses) = Default::default();
        Self { host, groupings, processes, losses }
    }

    pub fn update<'a>(&mut self, processes: impl Iterator<Item = ManagedProcess<'a>>) {
        self.host.states = [0; 3];
        for ManagedProcess { target, state, overhead, .. } in processes {
            self.host.states[state as usize] += 1;
            let process = self.count(&target.info, &target.summary);
            process.live_bytes = (state == ProbeState::Probed).then_some(target.summary.live_bytes);
            (process.memory, process.overhead) = (target.memory, overhead);
        }
        self.groupings.iter_mut().for_each(Grouping::expire);
    }

    /// The running processes of each group of one grouping.
    fn members(&self, grouping: usize) -> BTreeMap<&Values, Vec<&Process>> {
        let mut groups = BTreeMap::<_, Vec<_>>::new();
        self.processes
            .values()
            .for_each(|it| groups.entry(&it.groups[grouping]).or_default().push(it));
        groups
    }

    pub fn note_end(&mut self, info: &ProcessInfo, summary: &Summary) {
        self.count(info, summary);
        self.processes.remove(&info.pid);
    }

    pub fn note_sites(&mut self, info: &ProcessInfo, site_metrics: SiteMetrics) {
        if let Some(process) =
            self.processes.get_mut(&info.pid).filter(|it| it.exec_count == info.exec_count)
        {
            process.site_metrics = site_metrics;
        }
    }

    /// Adds the growth of `summary` since the last call to the counters.
    pub fn count(&mut self, info: &ProcessInfo, summary: &Summary) -> &mut Process {
        let process = self.processes.entry(info.pid).or_insert_with(|| {
            let groups = self.groupings.iter().map(|it| it.group_of(info)).collect();
            Process { pid: info.pid, groups, exec_count: info.exec_count, ..Process::default() }
        });
        let mut new = summary.totals;
        new.combine(&process.counted.totals, u64::saturating_sub);
        let off = (summary.coverage > 0.0).then(|| Duration::from_nanos(summary.off_ns));
        for (grouping, group) in self.groupings.iter_mut().zip(&process.groups) {
            grouping.add(group, &new, off);
        }
        let newly_lost = summary.losses.combined(process.counted.losses, u64::saturating_sub);
        self.losses = self.losses.combined(newly_lost, u64::saturating_add);
        process.counted = *summary;
        process
    }
}

/// Returns a group's largest sites by one measure. Sites with the same name are added up.
fn top_sites<'a>(
    processes: &[&'a Process],
    of: fn(&SiteMetrics) -> &BySite,
) -> Vec<(&'a str, u64)> {
    let mut sums: BTreeMap<&str, u64> = BTreeMap::new();
    for (name, value) in processes.iter().flat_map(|it| of(&it.site_metrics)) {
        let sum = sums.entry(name).or_default();
        *sum = sum.saturating_add(*value);
    }
    let mut sums: Vec<_> = sums.into_iter().filter(|&(_, sum)| sum > 0).collect();
    sums.sort_by_key(|&(_, sum)| Reverse(sum));
    sums.truncate(TOP_SITES);
    sums
}

#[cfg(test)]
mod tests {
    use super::grouping::{LINGER, MAX_GROUPS, STALE};
    use super::*;

    fn end(metrics: &mut Registry, exe: &str, bytes: u64) {
        let mut summary = Summary { coverage: 1.0, ..Summary::default() };
        summary.totals.sizes.sum = bytes;
        metrics.note_end(&ProcessInfo { exe: exe.into(), ..ProcessInfo::default() }, &summary);
    }

    #[test]
    fn series_are_capped_without_losing_a_byte_and_expire() {
        let mut metrics = Registry::new(&[]);
        (0..MAX_GROUPS + 50).for_each(|index| end(&mut metrics, &format!("/bin/{index}"), 10));
        let text = metrics.render();
        assert_eq!(text.matches("\nmemprofd_allocated_bytes_total{").count(), MAX_GROUPS + 1);
        assert!(
            text.contains("memprofd_allocated_bytes_total{exe=\"other\",unit=\"other\"} 500\n")
        );

        for group in metrics.groupings[0].groups.values_mut() {
            group.updated -= LINGER;
        }
        metrics.update([].into_iter());
        assert!(!metrics.render().contains("exe="));
    }

    #[test]
    fn groups_by_label_are_capped_too_and_leave_the_other_series_alone() {
        let mut metrics = Registry::new(&["k8s.pod.name", "team"].map(|it| it.parse().unwrap()));
        let mut plain = Registry::new(&[]);
        let mut summary = Summary { coverage: 1.0, ..Summary::default() };
        summary.totals.sizes.sum = 10;
        for pid in 0..MAX_GROUPS as u32 + 50 {
            let labels = [("k8s.pod.name".into(), format!("web-{pid}"))].into();
            let info = ProcessInfo { pid, labels, ..ProcessInfo::default() };
            metrics.count(&info, &summary);
            plain.count(&info, &summary);
        }
        let (text, name) = (metrics.render(), "\nmemprofd_group_allocated_bytes_total{");
        assert_eq!(text.matches(name).count(), MAX_GROUPS + 1);
        assert!(text.contains(&format!("{name}k8s_pod_name=\"web-7\",team=\"\"}} 10\n")));
        assert!(text.contains(&format!("{name}k8s_pod_name=\"other\",team=\"other\"}} 500\n")));
        let released =
            |text: &str| text.lines().filter(|it| it.contains("exe=")).collect::<String>();
        assert_eq!(released(&text), released(&plain.render()));
    }

    #[test]
    fn a_rate_that_is_not_being_measured_has_no_series() {
        let has_series = |coverage, off: Duration| {
            let summary = Summary { coverage, off_ns: off.as_nanos() as u64, ..Summary::default() };
            let mut metrics = Registry::new(&[]);
            metrics.count(&ProcessInfo::default(), &summary);
            let text = metrics.render();
            assert!(text.contains("\nmemprofd_coverage_ratio{"));
            text.contains("\nmemprofd_alloc")
        };
        assert!(has_series(0.1, Duration::from_secs(1)));
        assert!(!has_series(0.0, Duration::ZERO) && !has_series(0.1, STALE));
    }

    #[test]
    fn a_name_cannot_add_a_line_or_a_label() {
        let mut metrics = Registry::new(&[]);
        end(&mut metrics, "/a\"} 1\nfake 1\x1b", 1);
        assert!(
            metrics.render().contains(r#"{exe="/a\"} 1\\nfake 1\\u{1b}",unit=""} 1"#),
            "{}",
            metrics.render()
        );
    }
}
