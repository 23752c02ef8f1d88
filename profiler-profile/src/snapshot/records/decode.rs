//! Converts records to the model, and checks every index.
//!
//! A cause or kind that a later release added is read as "unknown". It must never make a profile
//! look better than it is.

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;

use profiler_common::mib::{Field, MemInfoBlock};
use prost::DecodeError;
use prost::encoding::{WireType, decode_key, decode_varint, skip_field};

use super::*;
use crate::snapshot::{
    self as model, ColdRule, Distribution, Ending, Losses, ReadError, Safeguard, Snapshot,
    Truncation,
};

type Result<T, E = ReadError> = std::result::Result<T, E>;

const USUAL_FRAMES: usize = 128;

/// `name_bytes` limits the memory for the names that are copied into frames.
pub fn decode(
    records: impl Iterator<Item = Result<Record>>,
    mut name_bytes: usize,
) -> Result<Snapshot> {
    let (mut info, mut taken, mut lost) = (None, None, None);
    let (mut snapshot, mut names) = (Snapshot::default(), vec![]);
    let Snapshot { origin, modules, locations, contexts, mappings, .. } = &mut snapshot;
    for record in records {
        match record?.kind {
            Some(Kind::Process(record)) => info = Some(process(record)),
            Some(Kind::Capture(record)) => taken = Some(capture(record)),
            Some(Kind::Losses(record)) => lost = Some(losses(&record).map_err(ReadError::damaged)?),
            Some(Kind::Module(record)) => modules.push(module(record)),
            Some(Kind::Name(name)) => names.push(name),
            Some(Kind::Location(Location { kind, .. })) if kind > PYTHON => {
                locations.push(Default::default())
            }
            Some(Kind::Location(record)) => {
                locations.push(location(record, modules, &names, &mut name_bytes)?);
            }
            Some(Kind::Context(record)) => contexts.push(context(record, locations.len())?),
            Some(Kind::Mapping(record)) => mappings.push(context(record, locations.len())?),
            Some(Kind::Provenance(record)) => *origin = record,
            None => {}
        }
    }
    let missing = |kind| ReadError::damaged(format_args!("it has no {kind} record"));
    Ok(Snapshot {
        process: info.ok_or_else(|| missing("process"))?,
        capture: taken.ok_or_else(|| missing("capture"))?,
        losses: lost.ok_or_else(|| missing("losses"))?,
        ..snapshot
    })
}

/// `locations` is the number of locations in the snapshot.
pub fn decode_context(encoded: &[u8], locations: usize) -> Result<model::Context> {
    // Prost would grow these two lists step by step, which takes a quarter of its time.
    let stack = Vec::with_capacity(encoded.len().min(USUAL_FRAMES));
    let empty = Context { stack, mib: Vec::with_capacity(Field::ALL.len()), ..Context::default() };
    let mut record = Record { kind: Some(Kind::Context(empty)) };
    record.merge(encoded).map_err(ReadError::damaged)?;
    match record.kind {
        Some(Kind::Context(record)) => context(record, locations),
        _ => Err(ReadError::damaged("a record is of two kinds")),
    }
}

fn look_up<'a, T>(table: &'a [T], index: u32, what: &str) -> Result<&'a T> {
    table.get(index as usize).ok_or_else(|| absent(what, index))
}

fn absent(what: &str, index: u32) -> ReadError {
    ReadError::damaged(format_args!("it refers to {what} {index}, which does not exist"))
}

fn process(record: Process) -> model::ProcessInfo {
    model::ProcessInfo {
        boot_id: record.boot_id,
        pid: record.pid,
        start_ticks: record.start_ticks,
        exec_count: record.exec_count,
        exe: OsString::from_vec(record.exe).into(),
        comm: record.comm,
        uid: record.uid,
        real_uid: record.real_uid,
        inner_pid: record.inner_pid,
        cgroup: record.cgroup,
        labels: record.labels,
        is_forked: record.is_forked,
    }
}

fn capture(record: Capture) -> model::Capture {
    let safeguard = |name: &String| Safeguard::from_name(name).unwrap_or(Safeguard::Unknown);
    model::Capture {
        started_unix_ns: record.started_unix_ns,
        duration_ns: record.duration_ns,
        clock_step_ns: record.clock_step_ns,
        from_start: record.from_start,
        ending: Ending::from_repr(record.ending).unwrap_or(Ending::Unknown),
        unknown_frees: record.unknown_frees,
        failed_allocations: record.failed_allocations,
        coverage: record.coverage,
        resident_bytes: record.resident_bytes,
        memory: record.memory,
        timeline: record.timeline,
        size_lifetimes: record.size_lifetimes,
        history_step_ns: record.history_step_ns,
        ticks: record.ticks,
        pages: record.pages,
        wrappers: model::WrapperNames {
            added: record.added_wrappers,
            exempt: record.exempt_wrappers,
            inferred: vec![],
        },
        python: record.python,
        safeguards: record.safeguards.iter().map(safeguard).collect(),
        cold_rule: ColdRule { lifetime_ms: record.cold_lifetime_ms, density: record.cold_density },
    }
}

fn losses(mut record: &[u8]) -> Result<Losses, DecodeError> {
    let mut losses = Losses { unknown: 0, ..Losses::decode(record)? };
    while !record.is_empty() {
        let (tag, wire_type) = decode_key(&mut record)?;
        // A field that is not a plain count still says that something was lost.
        let count = match wire_type {
            WireType::Varint => decode_varint(&mut record)?,
            _ => skip_field(wire_type, tag, &mut record, Default::default()).map(|()| 1)?,
        };
        if tag as usize > losses.by_cause().len() {
            losses.unknown = losses.unknown.saturating_add(count);
        }
    }
    Ok(losses)
}

fn module(record: Module) -> model::Module {
    model::Module {
        path: OsString::from_vec(record.path).into(),
        build_id: record.build_id,
        is_main: record.is_main,
        segments: record.segments,
    }
}

/// Subtracts from `name_bytes` the length of each name that it copies.
fn location(
    record: Location,
    modules: &[model::Module],
    names: &[String],
    name_bytes: &mut usize,
) -> Result<model::Location> {
    if let Some(module) = record.module {
        look_up(modules, module, "module")?;
    }
    let mut name = |index| {
        let name = look_up(names, index, "name")?;
        let problem = "its frames repeat long names far more than a program's do";
        *name_bytes =
            name_bytes.checked_sub(name.len()).ok_or_else(|| ReadError::damaged(problem))?;
        Result::<_>::Ok(name.clone())
    };
    let mut frames = Vec::with_capacity(record.frames.len());
    for frame in record.frames {
        let source =
            frame.source.map(|SourcePosition { file, line, column, decl_line, from_gcc }| {
                name(file).map(|file| model::SourcePosition {
                    file,
                    line,
                    column,
                    decl_line,
                    from_gcc,
                    is_python: record.kind == PYTHON,
                })
            });
        frames.push(model::Frame { function: name(frame.function)?, source: source.transpose()? });
    }
    Ok(model::Location { module: record.module, offset: record.offset, frames, flow: record.flow })
}

fn context(record: Context, locations: usize) -> Result<model::Context> {
    if let Some(&index) = record.stack.iter().max().filter(|&&it| it as usize >= locations) {
        return Err(absent("location", index));
    }
    let mut mib = MemInfoBlock::default();
    for (&field, value) in Field::ALL.iter().zip(record.mib) {
        mib.set(field, value);
    }
    let cause = |code| Truncation::from_repr(code).unwrap_or(Truncation::Unknown);
    Ok(model::Context {
        stack: record.stack.into(),
        truncation: record.truncation.map(cause),
        stats: model::ContextStats {
            mib,
            live_count: record.live_count,
            live_bytes: record.live_bytes,
            peak_bytes: record.peak_bytes,
            total_lifetime_us: record.total_lifetime_us,
            sizes: distribution(&record.sizes)?,
            lifetimes: distribution(&record.lifetimes)?,
            evidence: record.evidence,
            pages: record.pages,
            findings: record.findings,
            uncertainty: record.uncertainty,
            history: record.history,
            earlier_growth: record.earlier_growth,
            leak_candidate: record.leak_candidate,
            histograms: model::Histograms {
                fine: record.fine_histogram,
                coarse: record.coarse_histogram,
            },
        },
    })
}

fn distribution(buckets: &[Bucket]) -> Result<Distribution> {
    let mut distribution = Distribution::default();
    for &Bucket { bucket, count } in buckets {
        if bucket > Distribution::LAST_BUCKET.into() {
            return Err(ReadError::damaged(format_args!("a distribution has no bucket {bucket}")));
        }
        distribution.add_to_bucket(bucket as u8, count);
    }
    Ok(distribution)
}
