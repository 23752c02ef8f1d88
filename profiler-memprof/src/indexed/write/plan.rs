//! From contexts to what every version stores: frames, stacks, and a record for each function.

use std::cmp::Ordering;

use foldhash::HashSet;

use crate::indexed::Profile;
use crate::indexed::stack::{FrameRef, inline_groups};
use crate::{Frame, MemInfoBlock};

/// A profile in an order that depends on its content alone.
pub struct Plan<'a> {
    pub profile: &'a Profile,
    /// The frames in use, sorted.
    pub frames: Vec<Frame>,
    /// Each frame's position in `frames`, indexed by [`FrameRef::index`].
    places: Vec<u32>,
    /// Sorted from the root, so that neighbours share the longest tails.
    pub stacks: Vec<PlannedStack<'a>>,
    /// Sorted, so that each function's sites are together.
    sites: Vec<Site>,
}

pub struct PlannedStack<'a> {
    pub frames: &'a [FrameRef],
    pub role: Role<'a>,
}

#[derive(Clone, Copy)]
pub enum Role<'a> {
    /// A whole context.
    Allocation(&'a MemInfoBlock),
    /// The frames of one machine call. Those before `first_caller` get no call site.
    Call { first_caller: usize },
}

/// A stack listed in a function's record.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Site {
    function: u64,
    is_call: bool,
    /// Index into [`Plan::stacks`].
    pub stack: u32,
}

pub struct PlannedRecord<'a> {
    pub function: u64,
    pub alloc_sites: &'a [Site],
    pub call_sites: &'a [Site],
}

impl<'a> Plan<'a> {
    pub fn new(profile: &'a Profile, early_inline_depth: usize) -> Self {
        let mut stacks = call_stacks(profile);
        let (frames, places) = sort_frames(profile, &stacks);
        stacks.retain(|call| !matches!(call.role, Role::Call { first_caller } if first_caller == call.frames.len()));
        stacks.extend(profile.contexts().map(|context| PlannedStack {
            frames: context.stack,
            role: Role::Allocation(context.mib),
        }));
        stacks.sort_by(|a, b| compare_from_root(a.frames, b.frames, &places));
        let sites = list_sites(profile, &stacks, early_inline_depth);
        Self { profile, frames, places, stacks, sites }
    }

    /// The index of `frame` in [`Self::frames`].
    #[inline]
    pub fn place(&self, frame: FrameRef) -> u32 {
        self.places[frame.index()]
    }

    pub fn records(&self) -> impl Iterator<Item = PlannedRecord<'_>> {
        self.sites.chunk_by(|a, b| a.function == b.function).map(|sites| {
            let (alloc_sites, call_sites) =
                sites.split_at(sites.partition_point(|site| !site.is_call));
            PlannedRecord { function: sites[0].function, alloc_sites, call_sites }
        })
    }
}

/// How many frames two stacks have in common at their roots.
pub fn shared_tail(a: &[FrameRef], b: &[FrameRef]) -> usize {
    a.iter().rev().zip(b.iter().rev()).take_while(|(a, b)| a == b).count()
}

/// Collects the distinct inline groups. A context's leaf frame is an allocation, not a call site.
fn call_stacks(profile: &Profile) -> Vec<PlannedStack<'_>> {
    let (mut leaves, mut callers) = (HashSet::default(), HashSet::default());
    // Most groups are one frame, and those need no hashing to be recognised.
    let mut seen_alone = vec![false; profile.frames.index_bound()];
    for context in profile.contexts() {
        let mut groups = inline_groups(context.stack);
        leaves.extend(groups.next());
        for group in groups {
            if group.len() > 1 || !std::mem::replace(&mut seen_alone[group[0].index()], true) {
                callers.insert(group);
            }
        }
    }
    let call =
        |first_caller| move |&frames| PlannedStack { frames, role: Role::Call { first_caller } };
    callers.iter().map(call(0)).chain(leaves.difference(&callers).map(call(1))).collect()
}

/// Returns the sorted frames of `groups`, and the position of each.
fn sort_frames(profile: &Profile, groups: &[PlannedStack]) -> (Vec<Frame>, Vec<u32>) {
    let used: HashSet<FrameRef> = groups.iter().flat_map(|group| group.frames).copied().collect();
    let mut sorted: Vec<_> =
        used.into_iter().map(|frame| (profile.frames.get(frame), frame.index())).collect();
    sorted.sort_unstable();
    let mut places = vec![0; profile.frames.index_bound()];
    for (place, &(_, index)) in (0..).zip(&sorted) {
        places[index] = place;
    }
    (sorted.into_iter().map(|(frame, _)| frame).collect(), places)
}

fn compare_from_root(a: &[FrameRef], b: &[FrameRef], places: &[u32]) -> Ordering {
    let shared = shared_tail(a, b);
    let next =
        |stack: &[FrameRef]| stack.iter().nth_back(shared).map(|frame| places[frame.index()]);
    next(a).cmp(&next(b))
}

fn list_sites(profile: &Profile, stacks: &[PlannedStack], early_inline_depth: usize) -> Vec<Site> {
    let mut sites = Vec::new();
    for (stack, PlannedStack { frames, role }) in (0..).zip(stacks) {
        let (listed_under, is_call) = match *role {
            Role::Allocation(_) => {
                let inlined = inline_groups(frames).next().map_or(0, <[_]>::len);
                (&frames[..early_inline_depth.clamp(inlined, frames.len())], false)
            }
            Role::Call { first_caller } => (&frames[first_caller..], true),
        };
        sites.extend(listed_under.iter().map(|&frame| Site {
            function: profile.frames.get(frame).guid,
            is_call,
            stack,
        }));
    }
    sites.retain(|site| site.function != Frame::FOLDED.guid);
    sites.sort_unstable();
    // A recursive function would list a stack twice.
    sites.dedup();
    sites
}
