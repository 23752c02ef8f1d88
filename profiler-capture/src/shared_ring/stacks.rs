//! Rebuilds the stacks that the shim sends as changes, and numbers the distinct ones.

use profiler_common::shim::MAX_STACK_WORDS;
use profiler_common::shim::ring::{STACK_SLOTS, StackChange};
use rustc_hash::FxHashMap;

use crate::event::NumberedStack;

/// After this many stacks the numbers start over.
const MAX_NUMBERS: usize = 1 << 20;

#[derive(Default)]
struct Slot {
    /// From the outermost: an address, and a hash of the stack up to it.
    frames: Vec<(u64, u64)>,
    /// How many of those the aggregator has too.
    described: usize,
    /// The hash and the number of the last stack.
    last: Option<(u64, u32)>,
}

pub struct StackNumbers {
    slots: Vec<Slot>,
    /// By hash. Among a million stacks, the chance that any two have the same one is 3e-8.
    numbers: FxHashMap<u64, u32>,
}

impl Default for StackNumbers {
    fn default() -> Self {
        Self {
            slots: (0..=STACK_SLOTS).map(|_| Slot::default()).collect(),
            numbers: FxHashMap::default(),
        }
    }
}

#[inline(always)]
fn mix(hash: u64, word: u64) -> u64 {
    let product = u128::from(hash ^ word ^ 0x243f_6a88_85a3_08d3) * 0x9e37_79b9_7f4a_7c15;
    (product >> 64) as u64 ^ product as u64
}

impl StackNumbers {
    /// The same addresses may mean other code from now on.
    pub fn forget(&mut self) {
        self.numbers.clear();
        self.slots.iter_mut().for_each(|slot| (slot.described, slot.last) = (0, None));
    }

    /// Gives the stack's number and its innermost address, or `None` if the change makes no sense.
    /// A new stack goes to `describe` first.
    #[inline(always)]
    pub fn apply(
        &mut self,
        change: StackChange,
        frames: impl ExactSizeIterator<Item = u64>,
        describe: impl FnOnce(NumberedStack),
    ) -> Option<(u32, u64)> {
        let (slot, kept) =
            (self.slots.get_mut(usize::from(change.slot))?, usize::from(change.kept));
        (kept <= slot.frames.len() && kept + frames.len() <= MAX_STACK_WORDS).then_some(())?;
        slot.frames.truncate(kept);
        slot.described = slot.described.min(kept);
        let mut innermost = slot.frames.last().copied().unwrap_or_default();
        for address in frames {
            innermost = (address, mix(innermost.1, address));
            slot.frames.push(innermost);
        }
        let hash = innermost.1 ^ u64::from(change.end);
        let known = slot.last.filter(|it| it.0 == hash).map(|it| it.1);
        let number = match known.or_else(|| self.numbers.get(&hash).copied()) {
            Some(number) => number,
            None => self.add(change, hash, describe)?,
        };
        self.slots[usize::from(change.slot)].last = Some((hash, number));
        Some((number, innermost.0))
    }

    #[cold]
    fn add(
        &mut self,
        change: StackChange,
        hash: u64,
        describe: impl FnOnce(NumberedStack),
    ) -> Option<u32> {
        if self.numbers.len() >= MAX_NUMBERS {
            self.forget();
        }
        let (slot, number) = (&mut self.slots[usize::from(change.slot)], self.numbers.len() as u32);
        slot.frames.last()?;
        let kept = std::mem::replace(&mut slot.described, slot.frames.len());
        let frames = slot.frames[kept..].iter().map(|it| it.0).collect();
        describe(NumberedStack { number, slot: change.slot, kept, frames, end: change.end });
        self.numbers.insert(hash, number);
        Some(number)
    }
}
