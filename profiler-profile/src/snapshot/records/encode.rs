//! Converts the model to records.
//!
//! The decoder names every field of the model, so the compiler points out a new one.

use std::os::unix::ffi::OsStrExt;

use profiler_common::mib::Field;
use rustc_hash::FxHashMap;

use super::*;
use crate::snapshot::{self as model, Distribution, Snapshot};

/// The records of a snapshot, made one at a time.
pub fn encode(snapshot: &Snapshot) -> impl Iterator<Item = Record> {
    let mut names = Names::default();
    let locations = snapshot.locations.iter().flat_map(move |at| {
        let location = location(at, &mut names);
        std::mem::take(&mut names.unwritten).into_iter().chain([location])
    });
    let origin = Some(snapshot.origin.clone()).filter(|it| *it != Provenance::default());
    let losses = Kind::Losses(snapshot.losses.encode_to_vec());
    [process(&snapshot.process), capture(&snapshot.capture), losses]
        .into_iter()
        .chain(origin.map(Kind::Provenance))
        .chain(snapshot.modules.iter().map(module))
        .chain(locations)
        .chain(snapshot.contexts.iter().map(context).map(Kind::Context))
        .chain(snapshot.mappings.iter().map(context).map(Kind::Mapping))
        .map(|kind| Record { kind: Some(kind) })
}

#[derive(Default)]
struct Names<'a> {
    indices: FxHashMap<&'a str, u32>,
    unwritten: Vec<Kind>,
}

impl<'a> Names<'a> {
    fn index(&mut self, name: &'a str) -> u32 {
        let next = self.indices.len() as u32;
        *self.indices.entry(name).or_insert_with(|| {
            self.unwritten.push(Kind::Name(name.to_owned()));
            next
        })
    }
}

fn process(process: &model::ProcessInfo) -> Kind {
    Kind::Process(Process {
        boot_id: process.boot_id.clone(),
        pid: process.pid,
        start_ticks: process.start_ticks,
        exec_count: process.exec_count,
        exe: process.exe.as_os_str().as_bytes().to_vec(),
        comm: process.comm.clone(),
        uid: process.uid,
        real_uid: process.real_uid,
        inner_pid: process.inner_pid,
        cgroup: process.cgroup.clone(),
        labels: process.labels.clone(),
        is_forked: process.is_forked,
    })
}

fn capture(capture: &model::Capture) -> Kind {
    Kind::Capture(Capture {
        started_unix_ns: capture.started_unix_ns,
        duration_ns: capture.duration_ns,
        clock_step_ns: capture.clock_step_ns,
        from_start: capture.from_start,
        ending: capture.ending as u32,
        unknown_frees: capture.unknown_frees,
        failed_allocations: capture.failed_allocations,
        coverage: capture.coverage,
        resident_bytes: capture.resident_bytes,
        memory: capture.memory.clone(),
        timeline: capture.timeline.clone(),
        size_lifetimes: capture.size_lifetimes.clone(),
        history_step_ns: capture.history_step_ns,
        ticks: capture.ticks,
        pages: capture.pages,
        python: capture.python,
        cold_lifetime_ms: capture.cold_rule.lifetime_ms,
        cold_density: capture.cold_rule.density,
        safeguards: capture.safeguards.iter().map(|it| it.name().to_owned()).collect(),
        added_wrappers: capture.wrappers.added.clone(),
        exempt_wrappers: capture.wrappers.exempt.clone(),
    })
}

fn module(module: &model::Module) -> Kind {
    let model::Module { path, build_id, is_main, segments } = module;
    Kind::Module(Module {
        path: path.as_os_str().as_bytes().to_vec(),
        build_id: build_id.clone(),
        is_main: *is_main,
        segments: segments.clone(),
    })
}

fn location<'a>(location: &'a model::Location, names: &mut Names<'a>) -> Kind {
    let model::Location { module, offset, ref frames, ref flow } = *location;
    let frames = frames.iter().map(|model::Frame { function, source }| Frame {
        function: names.index(function),
        source: source.as_ref().map(
            |&model::SourcePosition { ref file, line, column, decl_line, from_gcc, .. }| {
                SourcePosition { file: names.index(file), line, column, decl_line, from_gcc }
            },
        ),
    });
    let kind = if location.is_python() { PYTHON } else { NATIVE };
    Kind::Location(Location { module, offset, frames: frames.collect(), kind, flow: flow.clone() })
}

fn context(context: &model::Context) -> Context {
    let stats = &context.stats;
    Context {
        stack: context.stack.to_vec(),
        truncation: context.truncation.map(|cause| cause as u32),
        mib: Field::ALL.iter().map(|&field| stats.mib.get(field)).collect(),
        live_count: stats.live_count,
        live_bytes: stats.live_bytes,
        peak_bytes: stats.peak_bytes,
        total_lifetime_us: stats.total_lifetime_us,
        sizes: buckets(&stats.sizes),
        lifetimes: buckets(&stats.lifetimes),
        evidence: stats.evidence,
        pages: stats.pages.clone(),
        findings: stats.findings.clone(),
        fine_histogram: stats.histograms.fine.clone(),
        coarse_histogram: stats.histograms.coarse.clone(),
        uncertainty: stats.uncertainty.clone(),
        history: stats.history.clone(),
        leak_candidate: stats.leak_candidate.clone(),
        earlier_growth: stats.earlier_growth.clone(),
    }
}

fn buckets(distribution: &Distribution) -> Vec<Bucket> {
    distribution.buckets().map(|(bucket, count)| Bucket { bucket: bucket.into(), count }).collect()
}
