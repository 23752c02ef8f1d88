//! From the model to records. Structs are taken apart whole, so that no new field is forgotten.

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
    [process(&snapshot.process), capture(&snapshot.capture), Kind::Losses(snapshot.losses)]
        .into_iter()
        .chain(
            (snapshot.origin != Origin::default()).then(|| Kind::Origin(snapshot.origin.clone())),
        )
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

fn code<T: PartialEq>(table: &[T], value: T) -> u32 {
    table.iter().position(|entry| *entry == value).expect("the table lists every variant") as u32
}

fn process(process: &model::ProcessInfo) -> Kind {
    let model::ProcessInfo {
        boot_id,
        pid,
        start_ticks,
        exec_count,
        exe,
        comm,
        uid,
        inner_pid,
        cgroup,
    } = process.clone();
    let exe = exe.as_os_str().as_bytes().to_vec();
    Kind::Process(Process {
        boot_id,
        pid,
        start_ticks,
        exec_count,
        exe,
        comm,
        uid,
        inner_pid,
        cgroup,
    })
}

fn capture(capture: &model::Capture) -> Kind {
    let model::Capture {
        started_unix_ns,
        duration_ns,
        from_start,
        ending,
        unknown_frees,
        failed_allocations,
        coverage,
        resident_bytes,
        timeline,
        lives,
        history_step_ns,
        ticks,
        cold_rule,
        safeguards,
    } = capture.clone();
    Kind::Capture(Capture {
        started_unix_ns,
        duration_ns,
        from_start,
        ending: code(&ENDINGS, ending),
        unknown_frees,
        failed_allocations,
        coverage,
        resident_bytes,
        timeline,
        lives,
        history_step_ns,
        ticks,
        cold_lifetime_ms: cold_rule.lifetime_ms,
        cold_density: cold_rule.density,
        safeguards: safeguards.iter().map(|it| it.name().to_owned()).collect(),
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
    let model::Location { module, offset, ref frames } = *location;
    let frames = frames.iter().map(|model::Frame { function, source }| Frame {
        function: names.index(function),
        source: source.as_ref().map(
            |&model::SourcePosition { ref file, line, column, decl_line, from_gcc }| {
                SourcePosition { file: names.index(file), line, column, decl_line, from_gcc }
            },
        ),
    });
    Kind::Location(Location { module, offset, frames: frames.collect() })
}

fn context(context: &model::Context) -> Context {
    let model::Context { stack, cut, stats } = context;
    let model::ContextStats {
        ref mib,
        live_count,
        live_bytes,
        peak_bytes,
        total_lifetime_us,
        ref sizes,
        ref lifetimes,
        evidence,
        ref histograms,
        ref uncertainty,
        ref history,
    } = *stats;
    Context {
        stack: stack.to_vec(),
        cut: cut.map(|cut| code(&CUTS, cut)),
        mib: Field::ALL.iter().map(|&field| mib.get(field)).collect(),
        live_count,
        live_bytes,
        peak_bytes,
        total_lifetime_us,
        sizes: buckets(sizes),
        lifetimes: buckets(lifetimes),
        evidence,
        fine_histogram: histograms.fine.clone(),
        coarse_histogram: histograms.coarse.clone(),
        uncertainty: uncertainty.clone(),
        history: history.clone(),
    }
}

fn buckets(distribution: &Distribution) -> Vec<Bucket> {
    distribution.buckets().map(|(bucket, count)| Bucket { bucket: bucket.into(), count }).collect()
}
