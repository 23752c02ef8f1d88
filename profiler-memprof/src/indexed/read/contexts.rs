//! From records back to contexts, each counted once.

use std::collections::hash_map::Entry;

use foldhash::HashMap;

use super::{AllocSite, Reader};
use crate::IndexSet;
use crate::error::Result;
use crate::indexed::Profile;
use crate::indexed::stack::{FrameRef, Stack, inline_groups};

/// The first record that lists a stack. Other records only repeat its statistics, whereas several
/// sites in this one are separate measurements that symbolized alike.
struct Owner {
    function: u64,
    context: Option<usize>,
    /// `llvm-profdata` lists a site once for every level at which a function is inlined in itself.
    repeats: usize,
}

pub fn merge(reader: &Reader, profile: &mut Profile) -> Result<()> {
    let binary_ids: IndexSet<_> =
        profile.binary_ids.drain(..).chain(reader.header.binary_ids.clone()).collect();
    profile.binary_ids.extend(binary_ids);

    let frames: Vec<_> =
        reader.stacks.frames.iter().map(|&frame| profile.frames.intern(frame)).collect();
    let mut owners = HashMap::default();
    for record in reader.records() {
        let record = record?;
        for sites in record.alloc_sites.chunk_by(are_identical) {
            let AllocSite { stack, mib } = &sites[0];
            let owner = match owners.entry(stack.call_stack_id) {
                Entry::Occupied(entry) => entry.into_mut(),
                Entry::Vacant(entry) => {
                    let indices = reader.stacks.decode(stack.stored, stack.offset)?;
                    let stack = indices.into_iter().map(|index| frames[index]).collect();
                    entry.insert(claim(profile, record.function, stack))
                }
            };
            // An empty stack has no function, so each record's is another.
            if owner.function == record.function || owner.context.is_none() {
                for _ in 0..sites.len().div_ceil(owner.repeats) {
                    profile.accumulate(owner.context, mib);
                }
            }
        }
    }
    Ok(())
}

fn are_identical(a: &AllocSite, b: &AllocSite) -> bool {
    a.stack.call_stack_id == b.stack.call_stack_id && a.mib == b.mib
}

fn claim(profile: &mut Profile, function: u64, stack: Box<[FrameRef]>) -> Owner {
    let leaf_group = inline_groups(&stack).next().unwrap_or_default();
    let levels =
        leaf_group.iter().filter(|&&frame| profile.frames.get(frame).guid == function).count();
    Owner { function, context: profile.find_or_insert(Stack(stack)), repeats: levels.max(1) }
}
