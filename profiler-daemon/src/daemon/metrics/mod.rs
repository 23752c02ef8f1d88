//! The metrics registry. It is separate from the session, so a scrape never waits for the session.

mod families;
pub mod sharing;

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use profiler_capture::process::Memory;
use profiler_capture::session::{ManagedProcess, ProbeState};
use profiler_capture::{AllocationTotals, Summary};
use profiler_profile::cgroup;
use profiler_profile::report::{self, Measure};
use profiler_profile::snapshot::{Class, Growth, Losses, ProcessInfo, View};
use profiler_profile::terminal::wording::escaped;
use rustc_hash::FxHashMap;

/// The limit on distinct pairs of executable and unit. Any further pairs are labelled "other".
const MAX_GROUPS: usize = 200;
const TOP_SITES: usize = 5;
const MAX_LABEL: usize = 200;

/// A group's series are kept for this long after its last process has ended.
const LINGER: Duration = Duration::from_secs(300);

/// A process whose probes have been off for this long has no known rate of allocations.
const STALE: Duration = Duration::from_secs(10);

#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
struct Labels {
    exe: String,
    unit: String,
}

/// The processes of one executable in one unit.
struct Group {
    totals: AllocationTotals,
    updated: Instant,
    /// When the rate of any of its processes was last known.
    measured: Option<Instant>,
}

#[derive(Default)]
pub struct Process {
    pid: u32,
    labels: Labels,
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
}

#[derive(Default)]
pub struct Registry {
    pub host: Host,
    groups: BTreeMap<Labels, Group>,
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
    pub fn update<'a>(&mut self, processes: impl Iterator<Item = ManagedProcess<'a>>) {
        self.host.states = [0; 3];
        for ManagedProcess { target, state, overhead, .. } in processes {
            self.host.states[state as usize] += 1;
            let process = self.count(&target.info, &target.summary);
            process.live_bytes = (state == ProbeState::Probed).then_some(target.summary.live_bytes);
            (process.memory, process.overhead) = (target.memory, overhead);
        }
        self.groups.retain(|_, group| group.updated.elapsed() < LINGER);
    }

    fn by_labels(&self) -> BTreeMap<&Labels, Vec<&Process>> {
        let mut groups = BTreeMap::<_, Vec<_>>::new();
        self.processes.values().for_each(|it| groups.entry(&it.labels).or_default().push(it));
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
            let unit = label(cgroup::unit(&info.cgroup).unwrap_or_default());
            let mut labels = Labels { exe: label(&info.exe.to_string_lossy()), unit };
            if self.groups.len() >= MAX_GROUPS && !self.groups.contains_key(&labels) {
                labels = Labels { exe: "other".into(), unit: "other".into() };
            }
            Process { pid: info.pid, labels, exec_count: info.exec_count, ..Process::default() }
        });
        let now = Instant::now();
        let group = self.groups.entry(process.labels.clone()).or_insert(Group {
            totals: AllocationTotals::default(),
            updated: now,
            measured: None,
        });
        group.updated = now;
        if summary.coverage > 0.0 {
            group.measured =
                group.measured.max(now.checked_sub(Duration::from_nanos(summary.off_ns)));
        }
        let mut new = summary.totals;
        new.combine(&process.counted.totals, u64::saturating_sub);
        group.totals.combine(&new, u64::saturating_add);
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
    use super::*;

    fn end(metrics: &mut Registry, exe: &str, bytes: u64) {
        let mut summary = Summary { coverage: 1.0, ..Summary::default() };
        summary.totals.sizes.sum = bytes;
        metrics.note_end(&ProcessInfo { exe: exe.into(), ..ProcessInfo::default() }, &summary);
    }

    #[test]
    fn series_are_capped_without_losing_a_byte_and_expire() {
        let mut metrics = Registry::default();
        (0..MAX_GROUPS + 50).for_each(|index| end(&mut metrics, &format!("/bin/{index}"), 10));
        let text = metrics.render();
        assert_eq!(text.matches("\nmemprofd_allocated_bytes_total{").count(), MAX_GROUPS + 1);
        assert!(
            text.contains("memprofd_allocated_bytes_total{exe=\"other\",unit=\"other\"} 500\n")
        );

        for group in metrics.groups.values_mut() {
            group.updated -= LINGER;
        }
        metrics.update([].into_iter());
        assert!(!metrics.render().contains("exe="));
    }

    #[test]
    fn a_rate_that_is_not_being_measured_has_no_series() {
        let has_series = |coverage, off: Duration| {
            let summary = Summary { coverage, off_ns: off.as_nanos() as u64, ..Summary::default() };
            let mut metrics = Registry::default();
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
        let mut metrics = Registry::default();
        end(&mut metrics, "/a\"} 1\nfake 1\x1b", 1);
        assert!(
            metrics.render().contains(r#"{exe="/a\"} 1\\nfake 1\\u{1b}",unit=""} 1"#),
            "{}",
            metrics.render()
        );
    }
}
