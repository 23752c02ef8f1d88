//! Turns records back into contexts, counting each once. This needs no BLAKE3 hashing of stacks.

use std::collections::hash_map::Entry;
use std::hash::BuildHasher;

use foldhash::HashMap;

use super::Reader;
use super::records::{FrameBudget, StoredRecord, StoredRef};
use crate::error::Result;
use crate::indexed::Profile;
use crate::indexed::stack::{FrameRef, Stack, inline_groups};
use crate::{IndexSet, MemInfoBlock};

/// The first record that lists a stack. Other records only repeat its statistics. Several sites
/// within this record, however, are separate measurements that symbolized to the same frames.
#[derive(Clone, Copy, PartialEq)]
struct Owner {
    function: u64,
    context: Option<usize>,
    /// Tells apart the stacks of one context, which differ in their inlining.
    stack_hash: u64,
    /// `llvm-profdata` lists a site once for every level at which a function is inlined in itself.
    repeats: usize,
}

struct Owners<'a> {
    reader: &'a Reader<'a>,
    /// The file's frames, interned in the profile.
    frames: Vec<FrameRef>,
    by_reference: HashMap<u64, Owner>,
    /// A writer may store one stack several times.
    by_stack: HashMap<(Option<usize>, u64), Owner>,
    budget: FrameBudget,
}

pub fn merge(
    reader: &Reader,
    profile: &mut Profile,
    mut observe: impl FnMut(usize, &MemInfoBlock),
) -> Result<()> {
    let binary_ids: IndexSet<_> =
        profile.binary_ids.drain(..).chain(reader.header.binary_ids.clone()).collect();
    profile.binary_ids.extend(binary_ids);

    let mut owners = Owners {
        reader,
        frames: reader.stacks.frames.iter().map(|&frame| profile.frames.intern(frame)).collect(),
        by_reference: HashMap::default(),
        by_stack: HashMap::default(),
        budget: FrameBudget::new(reader.file_bytes),
    };
    let mut owned = Vec::new();
    for item in &reader.records {
        owned.clear();
        for (stack, mib) in StoredRecord::parse(&reader.header, item)?.alloc_sites {
            let owner = owners.of(stack, item.key, profile)?;
            // An empty stack belongs to no function, so it counts separately in each record.
            if owner.function == item.key || owner.context.is_none() {
                owned.push((owner, mib));
            }
        }
        for sites in owned.chunk_by(|a, b| a.0 == b.0 && a.1.rest() == b.1.rest()) {
            let (owner, mut mib) = sites[0];
            let mib = reader.header.schema.read_mib(&mut mib)?;
            for _ in 0..sites.len().div_ceil(owner.repeats) {
                profile.accumulate(owner.context, &mib);
                owner.context.inspect(|&index| observe(index, &mib));
            }
        }
    }
    Ok(())
}

impl Owners<'_> {
    fn of(&mut self, stack: StoredRef, function: u64, profile: &mut Profile) -> Result<Owner> {
        let entry = match self.by_reference.entry(stack.stored) {
            Entry::Occupied(entry) => return Ok(*entry.get()),
            Entry::Vacant(entry) => entry,
        };
        let indices = self.budget.decode(&self.reader.stacks, stack)?;
        let stack: Box<[FrameRef]> = indices.iter().map(|&index| self.frames[index]).collect();
        let leaf_group = inline_groups(&stack).next().unwrap_or_default();
        let is_own = |&&frame: &&FrameRef| profile.frames.get(frame).guid == function;
        let repeats = leaf_group.iter().filter(is_own).count().max(1);
        let stack_hash = self.by_stack.hasher().hash_one(&stack);
        let context = profile.find_or_insert(Stack(stack));
        let owner = Owner { function, context, stack_hash, repeats };
        Ok(*entry.insert(*self.by_stack.entry((context, stack_hash)).or_insert(owner)))
    }
}
