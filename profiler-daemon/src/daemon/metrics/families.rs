//! The metrics' names, types and help. Dashboards depend on them.

use std::collections::BTreeMap;

use profiler_capture::session::ProbeState;
use profiler_capture::{AllocationTotals, BucketCounts};
use profiler_profile::snapshot::Distribution;
use profiler_profile::snapshot::MemoryPart;
use prometheus::TextEncoder;
use prometheus::proto::{
    Bucket, Counter, Gauge, Histogram, LabelPair, Metric, MetricFamily, MetricType,
};

use super::{Process, Registry, sharing, top_sites};
use crate::daemon::otlp;

type Pairs<'a> = [(&'a str, &'a str)];

#[derive(Default)]
struct Families {
    /// What is put before the names from now on.
    prefix: &'static str,
    all: BTreeMap<(&'static str, &'static str), MetricFamily>,
}

impl Families {
    fn get(&mut self, name: &'static str, help: &str, kind: MetricType) -> Family<'_> {
        Family(self.all.entry((self.prefix, name)).or_insert_with(|| {
            let mut family = MetricFamily::default();
            family.set_name([self.prefix, name].concat());
            family.set_help(help.into());
            family.set_field_type(kind);
            family
        }))
    }

    fn gauge(&mut self, name: &'static str, help: &str) -> Family<'_> {
        self.get(name, help, MetricType::GAUGE)
    }

    fn counter(&mut self, name: &'static str, help: &str) -> Family<'_> {
        self.get(name, help, MetricType::COUNTER)
    }

    fn histogram(&mut self, name: &'static str, help: &str) -> Family<'_> {
        self.get(name, help, MetricType::HISTOGRAM)
    }
}

/// All the series of one metric.
struct Family<'a>(&'a mut MetricFamily);

impl Family<'_> {
    fn new_series(&mut self, labels: &Pairs) -> &mut Metric {
        let labels = labels.iter().map(|&(name, value)| {
            let mut pair = LabelPair::default();
            pair.set_name(name.into());
            pair.set_value(value.into());
            pair
        });
        self.0.mut_metric().push_mut(Metric::from_label(labels.collect()))
    }

    /// Adds a series to a counter or a gauge. A value that was not measured gets no series.
    fn add(&mut self, labels: &Pairs, value: impl Into<Option<f64>>) {
        let Some(value) = value.into() else { return };
        if self.0.get_field_type() == MetricType::COUNTER {
            let mut counter = Counter::default();
            counter.set_value(value);
            self.new_series(labels).set_counter(counter);
        } else {
            let mut gauge = Gauge::default();
            gauge.set_value(value);
            self.new_series(labels).set_gauge(gauge);
        }
    }

    /// Adds a series for each of `values`, with its name in the label `key`.
    fn add_each<'a>(
        &mut self,
        labels: &Pairs,
        key: &str,
        values: impl IntoIterator<Item = (&'a str, u64)>,
    ) {
        for (name, value) in values {
            self.add(&[labels, &[(key, name)]].concat(), value as f64);
        }
    }

    /// Adds a histogram with a bucket for every `step` powers of two. The values are divided by
    /// `per_unit` to convert them to the metric's unit.
    fn add_histogram(&mut self, labels: &Pairs, values: &BucketCounts, step: u8, per_unit: f64) {
        let buckets = (2..=33).filter(|bits| bits % step == 0).map(|bits| {
            let mut bucket = Bucket::default();
            bucket.set_upper_bound(Distribution::bounds(bits).1 as f64 / per_unit);
            bucket.set_cumulative_count(values.buckets[..=usize::from(bits)].iter().sum());
            bucket
        });
        let mut histogram = Histogram::default();
        histogram.set_bucket(buckets.collect());
        histogram.set_sample_count(values.count());
        histogram.set_sample_sum(values.sum as f64 / per_unit);
        self.new_series(labels).set_histogram(histogram);
    }
}

impl Registry {
    pub fn render(&self) -> String {
        let mut out = Families::default();
        for (index, grouping) in self.groupings.iter().enumerate() {
            out.prefix = grouping.prefix;
            let running = self.members(index);
            for (values, group) in &grouping.groups {
                let labels = grouping.names.iter().zip(values);
                let labels = &Vec::from_iter(labels.map(|(name, value)| (&**name, &**value)));
                let processes = running.get(values);
                if group.has_known_rate(processes.is_some()) {
                    add_totals(&mut out, labels, &group.totals);
                }
                if let Some(processes) = processes {
                    add_running(&mut out, labels, processes);
                }
            }
        }
        out.prefix = "";
        self.add_host(&mut out);
        self.host.otlp.iter().for_each(|report| add_otlp(&mut out, report));
        add_own_process(&mut out);
        let families =
            Vec::from_iter(out.all.into_values().filter(|it| !it.get_metric().is_empty()));
        TextEncoder::new().encode_to_string(&families).expect("each family has a name and a metric")
    }

    fn add_host(&self, out: &mut Families) {
        let host = &self.host;
        let build = [("version", env!("CARGO_PKG_VERSION")), ("links", host.links)];
        out.gauge("memprofd_build_info", "The version, and the kind of BPF link.").add(&build, 1.0);
        out.gauge("memprofd_hit_cost_seconds", "The measured cost of one probe hit.")
            .add(&[], host.trap_s);
        out.gauge(
            "memprofd_budget_ratio",
            "The share of its usable time that a process may lose to profiling.",
        )
        .add(&[], host.budget);
        out.gauge(
            "memprofd_host_budget_ratio",
            "The share of the host's CPU time that profiling may use.",
        )
        .add(&[], host.host_budget);
        out.gauge(
            "memprofd_host_overhead_ratio",
            "The share of the host's CPU time that profiling used in the last minute.",
        )
        .add(&[], host.overhead);
        out.gauge("memprofd_store_bytes", "The size of the stored profiles.")
            .add(&[], host.store_bytes as f64);
        out.counter("memprofd_write_failures_total", "Profiles that could not be written.")
            .add(&[], host.write_failures as f64);
        let states = [ProbeState::Probed, ProbeState::Resting, ProbeState::Waiting]
            .map(|it| (it.name(), host.states[it as usize]));
        out.gauge("memprofd_processes", "The number of processes in each profiling state.")
            .add_each(&[], "state", states.into_iter().chain([("skipped", host.skipped as u64)]));
        out.counter("memprofd_lost_events_total", "Events that are missing from profiles.")
            .add_each(&[], "cause", self.losses.by_cause());
    }
}

fn add_otlp(out: &mut Families, report: &otlp::Report) {
    out.counter("memprofd_otlp_sent_profiles_total", "Profiles that the receiver has accepted.")
        .add(&[], report.sent as f64);
    out.gauge("memprofd_otlp_queued_profiles", "Profiles that wait to be sent.")
        .add(&[], report.queued as f64);
    out.counter("memprofd_otlp_dropped_profiles_total", "Profiles that were given up.").add_each(
        &[],
        "cause",
        report.dropped.iter().map(|(cause, &count)| (&**cause, count)),
    );
    out.counter("memprofd_otlp_retries_total", "Requests that failed, and are sent again.")
        .add(&[], report.retries as f64);
    out.counter("memprofd_otlp_unanswered_total", "Retries of requests that may have arrived.")
        .add(&[], report.unanswered as f64);
}

fn add_totals(out: &mut Families, labels: &Pairs, totals: &AllocationTotals) {
    let AllocationTotals { sizes, lifetimes } = totals;
    out.counter(
        "allocations_total",
        "Allocations. An estimate or a lower bound where the coverage is below 1.",
    )
    .add(labels, sizes.count() as f64);
    out.counter(
        "allocated_bytes_total",
        "Bytes allocated. An estimate or a lower bound where the coverage is below 1.",
    )
    .add(labels, sizes.sum as f64);
    out.histogram("allocation_size_bytes", "Sizes of allocations.")
        .add_histogram(labels, sizes, 2, 1.0);
    out.histogram("allocation_lifetime_seconds", "Lifetimes of the blocks that were seen freed.")
        .add_histogram(labels, lifetimes, 3, 1e6);
}

/// Adds the gauges of a group's running processes.
fn add_running(out: &mut Families, labels: &Pairs, processes: &[&Process]) {
    let sum = |of: fn(&Process) -> Option<u64>| {
        processes.iter().filter_map(|it| of(it)).map(|value| value as f64).reduce(|a, b| a + b)
    };
    out.gauge(
        "live_bytes",
        "Bytes allocated since the probes were last attached, and not yet freed.",
    )
    .add(labels, sum(|it| it.live_bytes));
    out.gauge("cold_bytes", "Live bytes in cold contexts, at the last snapshot.")
        .add(labels, sum(|it| it.site_metrics.cold_bytes));
    out.gauge("resident_bytes", "Resident memory, with shared pages counted once.")
        .add(labels, sharing::resident_bytes(processes) as f64);
    let readings = || processes.iter().filter_map(|it| it.counted.memory);
    let parts = MemoryPart::ALL.into_iter().filter_map(|part| {
        Some((part.name(), readings().filter_map(|it| it.get(part)).reduce(u64::saturating_add)?))
    });
    out.gauge("memory_bytes", "Resident memory by part, summed over the processes.")
        .add_each(labels, "part", parts);
    out.gauge("swap_bytes", "Memory in swap, summed over the processes.")
        .add(labels, sum(|it| Some(it.counted.memory?.swap)));
    out.gauge(
        "lower_bound_processes",
        "Processes whose allocations may be far more than were counted.",
    )
    .add(labels, sum(|it| Some(it.counted.is_lower_bound.into())));
    let coverage =
        processes.iter().map(|it| it.counted.coverage).sum::<f64>() / processes.len() as f64;
    out.gauge("coverage_ratio", "The mean share of time for which the processes were probed.")
        .add(labels, coverage);
    let overhead = processes.iter().map(|it| it.overhead).fold(0.0, f64::max);
    out.gauge(
        "overhead_ratio",
        "The largest share of the last minute that any one process lost to profiling.",
    )
    .add(labels, overhead);
    out.gauge("site_live_bytes", "Live bytes of the top sites, at the last snapshot.").add_each(
        labels,
        "site",
        top_sites(processes, |it| &it.live_bytes),
    );
    out.gauge(
        "leak_suspect_bytes_per_second",
        "The growth rate of sites whose live bytes rise steadily, at the last snapshot.",
    )
    .add_each(labels, "site", top_sites(processes, |it| &it.growth_rates));
    out.gauge(
        "leak_candidate_bytes_per_second",
        "The estimated rate of sites whose blocks outlive the windows, at the last snapshot.",
    )
    .add_each(labels, "site", top_sites(processes, |it| &it.candidate_rates));
    out.gauge(
        "site_allocated_bytes",
        "Bytes that the top sites of running processes had allocated at the last snapshot.",
    )
    .add_each(labels, "site", top_sites(processes, |it| &it.alloc_bytes));
}

fn add_own_process(out: &mut Families) {
    let Ok(own) = procfs::process::Process::myself() else { return };
    if let Ok(stat) = own.stat() {
        let ticks = (stat.utime + stat.stime).saturating_add_signed(stat.cutime + stat.cstime);
        let seconds = ticks as f64 / procfs::ticks_per_second() as f64;
        out.counter("process_cpu_seconds_total", "CPU time of the daemon and its symbolizers.")
            .add(&[], seconds);
        out.gauge("process_resident_memory_bytes", "Resident memory of the daemon.")
            .add(&[], (stat.rss * procfs::page_size()) as f64);
    }
    if let Ok(count) = own.fd_count() {
        out.gauge("process_open_fds", "Open descriptors of the daemon.").add(&[], count as f64);
    }
}
