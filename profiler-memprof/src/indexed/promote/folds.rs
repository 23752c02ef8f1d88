//! Which contexts are folded together, and how far.
//!
//! The stacks form a tree whose root is at their leaf frames. Contexts are pooled as they are
//! shortened, and a pool stops where it meets a context that remains. If it were any shorter, the
//! compiler would take its allocations for those of that context, which may be cold.

use crate::MemInfoBlock;
use crate::class::{Class, Thresholds};
use crate::indexed::Profile;
use crate::indexed::stack::{FrameRef, inline_groups};

/// A context that is deeper or smaller than these limits is folded.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Limits {
    /// The most frames to keep. The allocator call's inline chain is kept even if it is longer.
    pub max_depth: usize,
    pub min_bytes: u64,
}

/// Contexts that are merged into one, whose stack is their common prefix.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Fold {
    depth: usize,
    members: Vec<usize>,
}

/// A node of the tree, with the contexts that have been pooled at it.
#[derive(Default)]
struct Node {
    depth: usize,
    members: Vec<usize>,
    bytes: u64,
    /// The compiler matches nothing shorter than the inline chain of the call to the allocator.
    least_depth: usize,
    /// Whether a context or a fold remains at this node or deeper.
    is_taken: bool,
}

impl Limits {
    /// Computes the folds. No context is in two folds, and no two folds have the same frames.
    pub fn folds(&self, profile: &Profile) -> Vec<Fold> {
        let mut stacks: Vec<_> =
            profile.contexts().map(|context| context.measured_stack()).zip(0..).collect();
        stacks.sort_unstable_by(|a, b| locations(a.0).cmp(locations(b.0)));

        let (mut folds, mut path) = (Vec::new(), vec![Node::default()]);
        for (at, &(stack, index)) in stacks.iter().enumerate() {
            let next = stacks.get(at + 1).map_or(&[][..], |next| next.0);
            let shared = locations(stack).zip(locations(next)).take_while(|(a, b)| a == b).count();
            join(&mut path, stack.len(), self.node_of(profile, index));
            while let Some(mut node) = path.pop_if(|node| node.depth > shared) {
                let parent_depth = shared.max(path.last().map_or(0, |parent| parent.depth));
                if let Some(depth) = self.stop(&node).filter(|&depth| depth > parent_depth) {
                    folds.push(Fold { depth, members: node.members });
                    node = Node { is_taken: true, ..Node::default() };
                }
                join(&mut path, parent_depth, node);
            }
        }
        folds.retain(|fold| fold.changes(profile));
        folds
    }

    fn node_of(&self, profile: &Profile, index: usize) -> Node {
        let context = profile.context(index);
        let (stack, bytes) = (context.measured_stack(), context.mib.total_size);
        if stack.len() <= self.max_depth && bytes >= self.min_bytes && !context.is_derived() {
            return Node { is_taken: true, ..Node::default() };
        }
        let least_depth = inline_groups(stack).next().map_or(0, <[_]>::len);
        Node { members: vec![index], bytes, least_depth, ..Node::default() }
    }

    /// The depth at which the node's pool would stop if it met no other pool.
    fn stop(&self, node: &Node) -> Option<usize> {
        let is_large = node.bytes >= self.min_bytes;
        let wanted = if is_large { self.max_depth.min(node.depth) } else { 0 };
        let depth = if node.is_taken { node.depth } else { wanted.max(node.least_depth) };
        (!node.members.is_empty()).then_some(depth)
    }
}

fn locations(stack: &[FrameRef]) -> impl Iterator<Item = u32> {
    stack.iter().map(|frame| frame.location())
}

/// Merges `node` into the path's last node if that is at `depth`, and otherwise appends it.
fn join(path: &mut Vec<Node>, depth: usize, mut node: Node) {
    let Some(known) = path.last_mut().filter(|last| last.depth == depth) else {
        return path.push(Node { depth, ..node });
    };
    if known.members.len() < node.members.len() {
        std::mem::swap(&mut known.members, &mut node.members);
    }
    known.members.append(&mut node.members);
    known.bytes = known.bytes.saturating_add(node.bytes);
    known.least_depth = known.least_depth.max(node.least_depth);
    known.is_taken |= node.is_taken;
}

impl Fold {
    /// How many frames are kept.
    pub fn depth(&self) -> usize {
        self.depth
    }

    /// Indices of the profile's contexts.
    pub fn members(&self) -> &[usize] {
        &self.members
    }

    /// Sums the members' statistics. The sum is cold only if every member is.
    ///
    /// Where the mean alone would be cold, the density is raised to twice the threshold.
    pub fn sum(&self, profile: &Profile, thresholds: &Thresholds) -> MemInfoBlock {
        let is_cold = |mib: &MemInfoBlock| thresholds.classify(mib) == Class::Cold;
        let mibs = || self.members.iter().map(|&member| profile.context(member).mib);
        let mut sum = MemInfoBlock::default();
        mibs().for_each(|mib| sum.merge(mib));
        if is_cold(&sum) && !mibs().all(is_cold) {
            let hundredths = (200.0 * thresholds.cold_density).ceil() as u64;
            sum.total_lifetime_access_density = hundredths.saturating_mul(sum.alloc_count);
            sum.max_lifetime_access_density = sum.max_lifetime_access_density.max(hundredths);
        }
        sum
    }

    fn changes(&self, profile: &Profile) -> bool {
        self.members.len() > 1
            || profile.context(self.members[0]).measured_stack().len() > self.depth
    }
}
