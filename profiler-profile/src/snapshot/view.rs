//! A snapshot as every output shows it. The view borrows the contexts and never changes them.

use std::cmp::Reverse;
use std::hash::Hasher;
use std::ops::Range;

use hashbrown::hash_table::{Entry, HashTable};
use rustc_hash::{FxHashMap, FxHasher};

use super::operator_new::is_operator_new;
use super::{Context, ContextStats, Frame, Location, Module, Snapshot, Truncation};

/// The contexts without their `operator new` frames, merged where their symbolized stacks are
/// equal.
pub struct View<'a> {
    pub snapshot: &'a Snapshot,
    pub places: Vec<Place<'a>>,
    /// Most bytes first, unless the view is [unsorted](Self::unsorted).
    pub contexts: Vec<MergedContext<'a>>,
    place_of_location: Vec<u32>,
}

/// A group of locations that have the same symbolized frames.
#[derive(Clone, Copy, Debug)]
pub struct Place<'a> {
    /// An index into [`Snapshot::modules`]: the first module that has this build id.
    pub module: Option<u32>,
    pub offset: u64,
    /// Inlined callees first, the real function last.
    pub frames: &'a [Frame],
    /// See [`CallFlow::grows_container`](super::CallFlow::grows_container).
    pub grows_container: bool,
}

/// One or more measured contexts whose symbolized stacks are equal.
pub struct MergedContext<'a> {
    /// The leaf's place. It is kept apart because an inlined `operator new` may have been removed.
    leaf: Option<u32>,
    /// The locations above the leaf.
    callers: &'a [u32],
    first: &'a Context,
    /// The summed statistics, if more than one context was merged.
    sum: Option<Box<ContextStats>>,
    /// Whether it is of the program's own mappings, and not of its heap.
    pub is_mapping: bool,
}

impl<'a> View<'a> {
    pub fn new(snapshot: &'a Snapshot) -> Self {
        Self::of(snapshot, &snapshot.contexts, &[])
    }

    /// A view of the program's own mappings instead of its heap.
    pub(crate) fn of_mappings(snapshot: &'a Snapshot) -> Self {
        Self::of(snapshot, &[], &snapshot.mappings)
    }

    /// The contexts of [`Self::new`], in the same order, and then those of the mappings.
    pub fn with_mappings(snapshot: &'a Snapshot) -> Self {
        Self::of(snapshot, &snapshot.contexts, &snapshot.mappings)
    }

    /// The contexts of [`Self::new`] as they lie in memory, which makes a pass over many quicker.
    pub(crate) fn unsorted(snapshot: &'a Snapshot) -> Self {
        Self::in_given_order(snapshot, &snapshot.contexts, &[])
    }

    fn of(snapshot: &'a Snapshot, heap: &'a [Context], mappings: &'a [Context]) -> Self {
        let mut view = Self::in_given_order(snapshot, heap, mappings);
        view.contexts.sort_by_cached_key(|context| {
            let mib = &context.stats().mib;
            (context.is_mapping, Reverse((mib.total_size, mib.alloc_count)))
        });
        view
    }

    fn in_given_order(
        snapshot: &'a Snapshot,
        heap: &'a [Context],
        mappings: &'a [Context],
    ) -> Self {
        let mut places = Places::new(&snapshot.modules);
        let locations = &snapshot.locations;
        let place_of_location = locations.iter().map(|at| places.intern(at, &at.frames)).collect();
        let leaf_of_location: Vec<_> = locations
            .iter()
            .map(|at| frames_above_new(&at.frames).map(|frames| places.intern(at, frames)))
            .collect();

        let mut view = Self { snapshot, places: places.all, contexts: vec![], place_of_location };
        view.contexts = view.merge_alike((0..heap.len() + mappings.len()).map(|index| {
            let is_mapping = index >= heap.len();
            let context = if is_mapping { &mappings[index - heap.len()] } else { &heap[index] };
            let mut rest = context.stack.iter();
            let leaf = rest.find_map(|&location| leaf_of_location[location as usize]);
            MergedContext { leaf, callers: rest.as_slice(), first: context, sum: None, is_mapping }
        }));
        view
    }

    /// Indices into [`Self::places`], leaf first. Empty when only `operator new` was seen.
    pub fn stack(&self, context: &MergedContext<'_>) -> impl Iterator<Item = usize> + Clone {
        let callers = context.callers.iter().map(|&at| self.place_of_location[at as usize]);
        context.leaf.into_iter().chain(callers).map(|place| place as usize)
    }

    /// The location of each place of [`Self::stack`], in the first of the merged contexts.
    pub(crate) fn locations(&self, context: &MergedContext<'_>) -> impl Iterator<Item = &Location> {
        let (stack, count) =
            (&context.first.stack, context.leaf.iter().len() + context.callers.len());
        stack[stack.len() - count..].iter().map(|&at| &self.snapshot.locations[at as usize])
    }

    pub fn module(&self, place: &Place) -> Option<&'a Module> {
        place.module.map(|module| &self.snapshot.modules[module as usize])
    }

    fn merge_alike(
        &self,
        contexts: impl ExactSizeIterator<Item = MergedContext<'a>>,
    ) -> Vec<MergedContext<'a>> {
        let mut merged: Vec<MergedContext> = Vec::with_capacity(contexts.len());
        let mut seen: HashTable<(u64, usize)> = HashTable::with_capacity(contexts.len());
        for context in contexts {
            let mut hasher = FxHasher::default();
            self.stack(&context).for_each(|place| hasher.write_usize(place));
            let hash = hasher.finish();
            let is_alike = |&(other_hash, other): &(u64, usize)| {
                other_hash == hash
                    && merged[other].is_mapping == context.is_mapping
                    && merged[other].truncation() == context.truncation()
                    && self.stack(&merged[other]).eq(self.stack(&context))
            };
            match seen.entry(hash, is_alike, |&(hash, _)| hash) {
                Entry::Occupied(entry) => merged[entry.get().1].add(context.stats()),
                Entry::Vacant(entry) => {
                    entry.insert((hash, merged.len()));
                    merged.push(context);
                }
            }
        }
        merged
    }
}

impl Place<'_> {
    /// Whether DWARF describes this place.
    pub(crate) fn has_source(&self) -> bool {
        !self.frames.is_empty() && self.frames.iter().all(|frame| frame.source.is_some())
    }

    /// A place that is not symbolized counts as one frame.
    pub(crate) fn frame_indices(&self) -> Range<usize> {
        0..self.frames.len().max(1)
    }

    pub(crate) fn is_inline(&self, frame_index: usize) -> bool {
        frame_index + 1 < self.frames.len()
    }
}

impl MergedContext<'_> {
    pub fn stats(&self) -> &ContextStats {
        self.sum.as_deref().unwrap_or(&self.first.stats)
    }

    /// The stack of the first of the merged contexts, as indices into [`Snapshot::locations`].
    pub(crate) fn measured_stack(&self) -> &[u32] {
        &self.first.stack
    }

    pub(crate) fn truncation(&self) -> Option<Truncation> {
        self.first.truncation
    }

    fn add(&mut self, stats: &ContextStats) {
        self.sum.get_or_insert_with(|| Box::new(self.first.stats.clone())).merge(stats);
    }
}

/// A leaf's frames without `operator new` and whatever was inlined into it. `None` if the real
/// function is the operator.
fn frames_above_new(frames: &[Frame]) -> Option<&[Frame]> {
    match frames.iter().rposition(|frame| is_operator_new(&frame.function)) {
        None => Some(frames),
        Some(new) => Some(&frames[new + 1..]).filter(|rest| !rest.is_empty()),
    }
}

/// Two locations of one binary are the same place if their keys are equal.
#[derive(PartialEq, Eq, Hash)]
enum PlaceKey<'a> {
    Source(&'a [Frame]),
    Offset(u64),
}

struct Places<'a> {
    all: Vec<Place<'a>>,
    indices: FxHashMap<(Option<u32>, PlaceKey<'a>), u32>,
    /// For each module, the first module with the same build id, so that copies of a file are
    /// merged.
    binary_of_module: Vec<u32>,
}

impl<'a> Places<'a> {
    fn new(modules: &[Module]) -> Self {
        let mut first_with_id = FxHashMap::default();
        let binaries = modules.iter().zip(0..).map(|(module, index)| match &module.build_id[..] {
            [] => index,
            id => *first_with_id.entry((id, &module.segments)).or_insert(index),
        });
        Self { all: vec![], indices: FxHashMap::default(), binary_of_module: binaries.collect() }
    }

    fn intern(&mut self, location: &Location, frames: &'a [Frame]) -> u32 {
        let module = location.module.map(|module| self.binary_of_module[module as usize]);
        let grows_container = location.flow.as_ref().is_some_and(|it| it.grows_container);
        let place = Place { module, offset: location.offset, grows_container, frames };
        let key = match place.has_source() {
            true => PlaceKey::Source(frames),
            false => PlaceKey::Offset(place.offset),
        };
        *self.indices.entry((module, key)).or_insert_with(|| {
            self.all.push(place);
            self.all.len() as u32 - 1
        })
    }
}
