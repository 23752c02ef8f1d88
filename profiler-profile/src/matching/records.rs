//! An indexed file's records, looked up by the rules of clang's `MemProfUse` pass.

use std::cmp::Reverse;
use std::collections::hash_map::Entry;

use profiler_memprof::class::{Class, Thresholds};
use profiler_memprof::indexed::{Profile, Reader, Record};
use profiler_memprof::{Frame, ReadError, hash};
use rustc_hash::{FxHashMap, FxHashSet};

/// A frame as clang compares it: its function, line offset and column.
pub type Position = (u64, u32, u32);

#[derive(Default)]
pub struct RecordIndex {
    /// Each context once, with all its bytes.
    pub profile: Profile,
    pub thresholds: Thresholds,
    /// The FullStackId and the frames of each stack, by its stored reference.
    stacks: FxHashMap<u64, (u64, Vec<Frame>)>,
    by_function: FxHashMap<u64, FunctionRecord>,
}

/// One function's record.
#[derive(Default)]
struct FunctionRecord {
    by_leaf: FxHashMap<Position, Vec<ListedContext>>,
    calls: FxHashSet<Position>,
    has_columns: bool,
}

/// A context, as one record gives it.
pub struct ListedContext {
    pub id: u64,
    pub bytes: u64,
    pub class: Class,
    stack: u64,
}

/// The frames of the call to the allocator: the inlined ones, and the real function that has them.
pub fn leaf_call(frames: impl Iterator<Item = Frame>) -> impl Iterator<Item = Frame> {
    let mut is_inside = true;
    frames.take_while(move |frame| std::mem::replace(&mut is_inside, frame.is_inline))
}

impl RecordIndex {
    pub fn new(file: &[u8], thresholds: &Thresholds) -> Result<Self, ReadError> {
        let mut index = Self { thresholds: *thresholds, ..Self::default() };
        let reader = Reader::new(file)?;
        reader.merge_into(&mut index.profile)?;
        reader.records().try_for_each(|record| index.add(&reader, record?))?;
        Ok(index)
    }

    fn add(
        &mut self,
        reader: &Reader,
        Record { function, alloc_sites, call_sites, .. }: Record,
    ) -> Result<(), ReadError> {
        let stacks =
            alloc_sites.iter().map(|it| it.stack).chain(call_sites.iter().map(|it| it.stack));
        for stack in stacks {
            if let Entry::Vacant(entry) = self.stacks.entry(stack.stored) {
                let frames = reader.frames(&stack)?;
                entry.insert((hash::full_stack_id(frames.iter().copied()), frames));
            }
        }

        let mut record = FunctionRecord::default();
        for site in alloc_sites {
            let (id, frames) = &self.stacks[&site.stack.stored];
            let Some(leaf) = frames.first() else { continue };
            record.has_columns |= leaf.column != 0;
            record.by_leaf.entry(leaf.position()).or_default().push(ListedContext {
                id: *id,
                bytes: site.mib.total_size,
                class: self.thresholds.classify(&site.mib),
                stack: site.stack.stored,
            });
        }
        for listed in record.by_leaf.values_mut() {
            // Of a context that is listed twice, LLVM 22 keeps the larger.
            listed.sort_by_key(|it| (it.id, Reverse(it.bytes), it.class != Class::NotCold));
            listed.dedup_by_key(|it| it.id);
        }
        let called: FxHashSet<u64> = call_sites.iter().map(|site| site.stack.stored).collect();
        for stack in called {
            let mut groups = self.stacks[&stack].1.split_inclusive(|frame| frame.guid == function);
            for frame in groups.next().unwrap_or_default() {
                record.has_columns |= frame.column != 0;
                record.calls.insert(frame.position());
            }
        }
        self.by_function.insert(function, record);
        Ok(())
    }

    /// The functions of all the contexts' frames.
    pub(crate) fn functions(&self) -> FxHashSet<u64> {
        self.profile.contexts().flat_map(|context| context.frames()).map(|it| it.guid).collect()
    }

    /// For a call with this inline chain, returns how many frames are compared and the matching
    /// contexts.
    pub(crate) fn matches(&self, chain: &[Frame]) -> (usize, impl Iterator<Item = &ListedContext>) {
        let record = chain.last().and_then(|real| self.by_function.get(&real.guid));
        let mut positions = Vec::new();
        if let Some(FunctionRecord { by_leaf, calls, has_columns }) = record {
            let all = chain
                .iter()
                .map(|it| (it.guid, it.line_offset, if *has_columns { it.column } else { 0 }));
            // The profile may lack the innermost frames.
            positions.extend(all.skip_while(|it| !by_leaf.contains_key(it) && !calls.contains(it)));
        }
        let candidates = record.zip(positions.first()).and_then(|(it, leaf)| it.by_leaf.get(leaf));
        let depth = positions.len();
        let begins_alike = move |listed: &&ListedContext| {
            let (_, frames) = &self.stacks[&listed.stack];
            frames.iter().take(depth).map(Frame::position).eq(positions.iter().copied())
        };
        (depth, candidates.into_iter().flatten().filter(begins_alike))
    }
}
