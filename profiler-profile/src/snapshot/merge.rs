//! Adds up the snapshots of several processes.

use std::cmp::max_by_key;
use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::{ColdRule, Context, Ending, Frame, Location, Module, Snapshot, Truncation};

/// Modules are merged by build id, and locations by module and offset.
#[derive(Default)]
pub struct Merger {
    sum: Option<Snapshot>,
    modules: FxHashMap<(Vec<u8>, PathBuf), u32>,
    locations: FxHashMap<LocationKey, u32>,
    contexts: ContextIndex,
    mappings: ContextIndex,
    frames: usize,
    has_several: bool,
}

type ContextIndex = BTreeMap<Option<Truncation>, FxHashMap<Arc<[u32]>, usize>>;

#[derive(PartialEq, Eq, Hash)]
enum LocationKey {
    InBuild(u32, u64),
    /// Without a build id, one path can hold different builds.
    InFile(u32, u64, Vec<Frame>),
    /// An address means nothing in another process.
    Named(Vec<Frame>),
}

impl Merger {
    pub fn add(&mut self, snapshot: Snapshot) {
        self.add_with(snapshot, std::iter::empty());
    }

    /// Adds a snapshot and `more` of its contexts, which can be streamed.
    pub(crate) fn add_with(&mut self, snapshot: Snapshot, more: impl Iterator<Item = Context>) {
        let Snapshot { process, capture, losses, origin, modules, locations, contexts, mappings } =
            snapshot;
        let if_later = self.sum.is_some().then_some((capture.history_step_ns, capture.cold_rule));
        let sum = match &mut self.sum {
            None => self.sum.insert(Snapshot { process, capture, losses, ..Snapshot::default() }),
            Some(sum) => {
                if !std::mem::replace(&mut self.has_several, true) {
                    let of_first = (sum.capture.history_step_ns, sum.capture.cold_rule);
                    sum.contexts.iter_mut().for_each(|it| judge_alone(it, of_first));
                }
                let (all, one) = (&mut sum.capture, capture);
                all.started_unix_ns = all.started_unix_ns.min(one.started_unix_ns);
                (all.timeline, all.history_step_ns) = Default::default();
                // The processes may share pages, which a sum would count many times.
                (all.resident_bytes, all.memory) = Default::default();
                one.size_lifetimes.cells().for_each(|(size, lifetime, count)| {
                    all.size_lifetimes.add(size, lifetime, count)
                });
                all.safeguards.extend(one.safeguards);
                all.wrappers.extend(&one.wrappers);
                all.python = all.python.into_iter().chain(one.python).reduce(super::Python::merged);
                all.from_start &= one.from_start;
                if !one.ending.is_final() {
                    all.ending = Ending::Running;
                }
                all.coverage.sample_bytes =
                    all.coverage.sample_bytes.max(one.coverage.sample_bytes);
                // Compared as unsigned, so that any unknown source wins over the known ones.
                all.coverage.source =
                    max_by_key(all.coverage.source, one.coverage.source, |&it| it as u32);
                all.coverage.gap_margins = all.coverage.gap_margins_with(&one.coverage);
                all.coverage.lacks_mappings |= one.coverage.lacks_mappings;
                all.coverage.is_understated |= one.coverage.is_understated;
                all.ticks.hz = all.ticks.hz.max(one.ticks.hz);
                if let Some(more) = one.pages {
                    let pages = all.pages.get_or_insert_default();
                    pages.scans = pages.scans.saturating_add(more.scans);
                    pages.blocks = pages.blocks.saturating_add(more.blocks);
                }
                for (total, more) in [
                    (&mut all.duration_ns, one.duration_ns),
                    (&mut all.unknown_frees, one.unknown_frees),
                    (&mut all.failed_allocations, one.failed_allocations),
                    (&mut all.coverage.unprobed_ns, one.coverage.unprobed_ns),
                    (&mut all.coverage.windows, one.coverage.windows),
                    (&mut all.ticks.seen, one.ticks.seen),
                    (&mut all.ticks.missed, one.ticks.missed),
                    (&mut all.ticks.lost, one.ticks.lost),
                    (&mut all.ticks.brief_threads, one.ticks.brief_threads),
                ] {
                    *total = total.saturating_add(more);
                }
                sum.losses = sum.losses.combined(losses, u64::saturating_add);
                sum
            }
        };

        sum.origin.add(origin);

        let mut module_id = |module: Module| {
            let path =
                if module.build_id.is_empty() { module.path.clone() } else { PathBuf::new() };
            *self.modules.entry((module.build_id.clone(), path)).or_insert_with(|| {
                sum.modules.push(module);
                sum.modules.len() as u32 - 1
            })
        };
        let module_ids: Vec<u32> = modules.into_iter().map(&mut module_id).collect();

        let mut location_id = |mut location: Location| {
            location.module = location.module.map(|module| module_ids[module as usize]);
            let key = match location.module {
                Some(module) if sum.modules[module as usize].build_id.is_empty() => {
                    LocationKey::InFile(module, location.offset, location.frames.clone())
                }
                Some(module) => LocationKey::InBuild(module, location.offset),
                None => LocationKey::Named(location.frames.clone()),
            };
            let next = sum.locations.len() as u32;
            let id = *self.locations.entry(key).or_insert(next);
            match sum.locations.get_mut(id as usize) {
                // Prefer the location with more detail, since only some hosts may have had the
                // debug files.
                Some(known) => {
                    if detail(&location) > detail(known) {
                        std::mem::swap(known, &mut location);
                    }
                    known.flow = known.flow.take().or(location.flow);
                }
                None => sum.locations.push(location),
            }
            id
        };
        let location_ids: Vec<u32> = locations.into_iter().map(&mut location_id).collect();

        let contexts = contexts.into_iter().chain(more).map(|mut context| {
            if_later.inspect(|&it| judge_alone(&mut context, it));
            context
        });
        let known = sum.contexts.len();
        add_contexts(contexts, &location_ids, &mut self.contexts, &mut sum.contexts);
        self.frames += sum.contexts[known..].iter().map(|it| it.stack.len()).sum::<usize>();
        add_contexts(mappings.into_iter(), &location_ids, &mut self.mappings, &mut sum.mappings);
    }

    /// The number of contexts, stack frames and locations in the sum.
    pub fn size(&self) -> [usize; 3] {
        let contexts = self.sum.as_ref().map_or(0, |sum| sum.contexts.len() + sum.mappings.len());
        [contexts, self.frames, self.locations.len()]
    }

    /// `None` until something is added. It has the first snapshot's process, and the durations
    /// added up.
    pub fn sum(&mut self) -> Option<&mut Snapshot> {
        self.sum.as_mut()
    }
}

/// Notes what a sum would no longer show.
fn judge_alone(context: &mut Context, (history_step_ns, rule): (u64, ColdRule)) {
    context.stats.judge_history(history_step_ns);
    context.stats.note_findings(rule);
}

fn add_contexts(
    more: impl Iterator<Item = Context>,
    location_ids: &[u32],
    index: &mut ContextIndex,
    all: &mut Vec<Context>,
) {
    let mut ids = Vec::new();
    for context in more {
        ids.clear();
        ids.extend(context.stack.iter().map(|&at| location_ids[at as usize]));
        let known = index.entry(context.truncation).or_default();
        if let Some(&at) = known.get(ids.as_slice()) {
            all[at].stats.merge_recording(&context.stats);
        } else {
            let stack = Arc::from(ids.as_slice());
            known.insert(Arc::clone(&stack), all.len());
            all.push(Context { stack, ..context });
        }
    }
}

fn detail(location: &Location) -> Option<bool> {
    location.frames.first().map(|frame| frame.source.is_some())
}
