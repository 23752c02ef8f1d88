//! The JSON report, streamed a context at a time. Scripts depend on its names.

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, Write};

use regex_lite::Regex;
use serde::Serialize;

use super::Filter;
use super::measure::short_lived_bytes;
use super::totals::{self, Margins, Totals};
use crate::cgroup;
use crate::snapshot::{
    Capture, Distribution, Evidence, MergedContext, Place, Safeguard, Snapshot, Ticks, Truncation,
    View,
};
use crate::symbolize::demangle;

const VERSION: u32 = 1;

/// The members, of a process or of a context, that LLVM's files do not hold.
const NOT_IMPORTED: [&str; 32] = [
    "pid",
    "uid",
    "inner_pid",
    "cgroup",
    "boot_id",
    "start_ticks",
    "exec_count",
    "started_unix_ms",
    "duration_ms",
    "from_start",
    "ending",
    "mode",
    "source",
    "mapped_bytes",
    "coverage",
    "windows",
    "sample_bytes",
    "lost_events",
    "losses",
    "unknown_frees",
    "failed_allocations",
    "ticks",
    "cut_stacks",
    "cuts",
    "live_count",
    "live_bytes",
    "peak_bytes",
    "censored_count",
    "censored_bytes",
    "short_lived_bytes",
    "sizes",
    "lifetimes_us",
];
const SIZE_RANGE: [&str; 2] = ["min_size", "max_size"];

fn unknown_members(snapshot: &Snapshot) -> Vec<&'static str> {
    let mut unknown = Vec::new();
    unknown.extend(NOT_IMPORTED.iter().filter(|_| snapshot.is_imported()));
    unknown.extend(SIZE_RANGE.iter().filter(|_| snapshot.origin.lacks_size_range));
    unknown
}

pub struct JsonWriter<W> {
    out: W,
    process_count: usize,
}

impl<W: Write> JsonWriter<W> {
    pub fn new(mut out: W, filter: &Filter) -> io::Result<Self> {
        let [focus, ignore] =
            [&filter.focus, &filter.ignore].map(|it| it.as_ref().map(Regex::as_str));
        open_list(&mut out, &Head { version: VERSION, focus, ignore }, &[], "processes")?;
        Ok(Self { out, process_count: 0 })
    }

    pub fn add(&mut self, view: &View) -> io::Result<()> {
        separate(&mut self.out, self.process_count, "\n")?;
        self.process_count += 1;
        open_list(
            &mut self.out,
            &Process::new(view.snapshot),
            &unknown_members(view.snapshot),
            "contexts",
        )?;
        self.add_contexts(view, "heap", 0)?;
        if !view.snapshot.mappings.is_empty() {
            self.add_contexts(&View::of_mappings(view.snapshot), "mmap", view.contexts.len())?;
        }
        close_list(&mut self.out)
    }

    fn add_contexts(&mut self, view: &View, kind: &'static str, before: usize) -> io::Result<()> {
        let out = &mut self.out;
        // A place occurs in many stacks, and is demangled and escaped once.
        let places = view.places.iter().map(|place| frames_json(view, place));
        let places = places.collect::<io::Result<Vec<_>>>()?;
        let unknown = unknown_members(view.snapshot);
        for (index, context) in view.contexts.iter().enumerate() {
            separate(out, before + index, "\n")?;
            open_list(
                out,
                &Context::new(kind, context, &view.snapshot.capture),
                &unknown,
                "frames",
            )?;
            for (depth, place) in view.stack(context).enumerate() {
                separate(out, depth, "")?;
                out.write_all(places[place].as_bytes())?;
            }
            close_list(out)?;
        }
        Ok(())
    }

    pub fn finish(mut self) -> io::Result<()> {
        close_list(&mut self.out)?;
        writeln!(self.out)
    }
}

/// Writes `object` with null for its `unknown` members, and one more: a list that is left open.
fn open_list(
    out: &mut impl Write,
    object: &impl Serialize,
    unknown: &[&str],
    member: &str,
) -> io::Result<()> {
    let mut text = if unknown.is_empty() {
        serde_json::to_string(object)?
    } else {
        let mut object = serde_json::to_value(object)?;
        unknown.iter().for_each(|name| _ = object.get_mut(name).map(serde_json::Value::take));
        object.to_string()
    };
    text.pop();
    write!(out, "{text},\"{member}\":[")
}

fn close_list(out: &mut impl Write) -> io::Result<()> {
    out.write_all(b"]}")
}

fn separate(out: &mut impl Write, index: usize, space: &str) -> io::Result<()> {
    if index > 0 {
        out.write_all(b",")?;
    }
    out.write_all(space.as_bytes())
}

#[derive(Serialize)]
struct Head<'a> {
    version: u32,
    focus: Option<&'a str>,
    ignore: Option<&'a str>,
}

#[derive(Serialize)]
struct Process<'a> {
    pid: u32,
    exe: Cow<'a, str>,
    comm: &'a str,
    uid: u32,
    inner_pid: u32,
    cgroup: &'a str,
    unit: Option<&'a str>,
    container_id: Option<&'a str>,
    resident_bytes: Option<u64>,
    boot_id: &'a str,
    start_ticks: u64,
    exec_count: u32,
    started_unix_ms: u64,
    duration_ms: f64,
    from_start: bool,
    ending: &'static str,
    exact: bool,
    basis: &'static str,
    mode: &'static str,
    source: &'static str,
    mapped_bytes: Option<u64>,
    coverage: f64,
    windows: u64,
    sample_bytes: u64,
    lost_events: u64,
    losses: BTreeMap<&'static str, u64>,
    safeguards: &'a BTreeSet<Safeguard>,
    unknown_frees: u64,
    failed_allocations: u64,
    ticks: Ticks,
    cold_lifetime_ms: u64,
    cold_density: f64,
    cut_stacks: u64,
    cuts: BTreeMap<&'static str, u64>,
    #[serde(flatten)]
    totals: Totals,
    modules: Vec<Module<'a>>,
}

#[derive(Serialize)]
struct Module<'a> {
    path: Cow<'a, str>,
    build_id: Option<String>,
}

impl<'a> Process<'a> {
    fn new(snapshot: &'a Snapshot) -> Self {
        let Snapshot { process, capture, losses, .. } = snapshot;
        let cuts = totals::cut_stacks(snapshot);
        let modules = snapshot.modules.iter().map(|module| Module {
            path: module.path.to_string_lossy(),
            build_id: (!module.build_id.is_empty()).then(|| hex::encode(&module.build_id)),
        });
        Self {
            pid: process.pid,
            exe: process.exe.to_string_lossy(),
            comm: &process.comm,
            uid: process.uid,
            inner_pid: process.inner_pid,
            cgroup: &process.cgroup,
            unit: cgroup::unit(&process.cgroup),
            container_id: cgroup::container_id(&process.cgroup),
            resident_bytes: (capture.resident_bytes > 0).then_some(capture.resident_bytes),
            boot_id: &process.boot_id,
            start_ticks: process.start_ticks,
            exec_count: process.exec_count,
            started_unix_ms: capture.started_unix_ns / 1_000_000,
            duration_ms: capture.duration_ns as f64 / 1e6,
            from_start: capture.from_start,
            ending: capture.ending.name(),
            exact: snapshot.is_exact(),
            basis: snapshot.basis(),
            mode: capture.coverage.mode(),
            source: capture.coverage.source_name(),
            mapped_bytes: (!capture.coverage.lacks_mappings)
                .then(|| totals::sum(snapshot.mappings.iter().map(|it| it.stats.live_bytes))),
            coverage: capture.coverage.share_of(capture.duration_ns),
            windows: capture.coverage.windows,
            sample_bytes: capture.coverage.sample_bytes,
            lost_events: losses.total(),
            losses: BTreeMap::from_iter(losses.reported()),
            safeguards: &capture.safeguards,
            unknown_frees: capture.unknown_frees,
            failed_allocations: capture.failed_allocations,
            ticks: capture.ticks,
            cold_lifetime_ms: capture.cold_rule.lifetime_ms,
            cold_density: capture.cold_rule.density,
            cut_stacks: totals::sum(cuts.values().copied()),
            cuts: cuts.into_iter().map(|(cut, count)| (cut.name(), count)).collect(),
            totals: Totals::of(snapshot),
            modules: modules.collect(),
        }
    }
}

#[derive(Serialize)]
struct Context {
    kind: &'static str,
    #[serde(flatten)]
    totals: Totals,
    error: Option<Margins>,
    growth: Option<crate::snapshot::Growth>,
    short_lived_bytes: u64,
    min_size: u64,
    max_size: u64,
    mean_lifetime_ms: f64,
    sizes: Vec<Bucket>,
    lifetimes_us: Vec<Bucket>,
    accesses: Option<u64>,
    histogram: Option<Vec<u64>>,
    coarse_histogram: Option<Vec<u64>>,
    class: &'static str,
    evidence: Option<Densities>,
    cut: Option<&'static str>,
}

#[derive(Serialize)]
struct Densities {
    density: f64,
    density_upper_bound: f64,
    #[serde(flatten)]
    sums: Evidence,
}

impl Context {
    fn new(kind: &'static str, context: &MergedContext, capture: &Capture) -> Self {
        let stats = context.stats();
        let mut totals = Totals::default();
        totals.add(stats);
        Self {
            kind,
            totals,
            error: Margins::of(stats, capture),
            growth: stats.growth(capture),
            short_lived_bytes: short_lived_bytes(stats),
            min_size: stats.mib.min_size,
            max_size: stats.mib.max_size,
            mean_lifetime_ms: totals::mean_lifetime_us(stats) / 1e3,
            sizes: buckets(&stats.sizes),
            lifetimes_us: buckets(&stats.lifetimes),
            accesses: stats.accesses(),
            histogram: stats.histogram(),
            coarse_histogram: stats.coarse_histogram(),
            class: stats.class(capture).name(),
            evidence: stats.evidence.density_bound().map(|density_upper_bound| Densities {
                density: stats.density(),
                density_upper_bound,
                sums: stats.evidence,
            }),
            cut: context.cut().map(Truncation::name),
        }
    }
}

#[derive(Serialize)]
struct Bucket {
    min: u64,
    max: u64,
    count: u64,
}

fn buckets(distribution: &Distribution) -> Vec<Bucket> {
    let bucket = |(bucket, count)| {
        let (min, max) = Distribution::bounds(bucket);
        Bucket { min, max, count }
    };
    distribution.buckets().map(bucket).collect()
}

#[derive(Serialize)]
struct Frame<'a> {
    function: Option<Cow<'a, str>>,
    file: Option<&'a str>,
    line: Option<u32>,
    column: Option<u32>,
    inline: bool,
    module: Option<Cow<'a, str>>,
    offset: u64,
}

/// A place's frames with commas between them. A nameless place has one frame.
fn frames_json(view: &View, place: &Place) -> io::Result<String> {
    let frames = (0..place.frames.len().max(1)).map(|index| {
        let frame = place.frames.get(index);
        let source = frame.and_then(|frame| frame.source.as_ref());
        serde_json::to_string(&Frame {
            function: frame.map(|frame| demangle(&frame.function)),
            file: source.map(|source| source.file.as_str()).filter(|file| !file.is_empty()),
            line: source.map(|source| source.line).filter(|&line| line != 0),
            column: source.map(|source| source.column).filter(|&column| column != 0),
            inline: place.is_inline(index),
            module: view.module(place).map(|module| module.path.to_string_lossy()),
            offset: place.offset,
        })
    });
    Ok(frames.collect::<Result<Vec<_>, _>>()?.join(","))
}
