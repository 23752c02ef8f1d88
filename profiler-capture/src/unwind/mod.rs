//! Turns a copied stack into the list of its call sites.
//!
//! Each return address is looked up in `.eh_frame` once. After that a frame costs one table lookup
//! and one read of the copy, and the frames that the last stack had too cost only that read.

mod address_space;
mod reuse;

use profiler_common::event::Registers;

pub use address_space::{AddressSpace, Code, LoadedModule, Unloading};
pub use reuse::LastStack;

use crate::arch::PAGE_BYTES;
pub use crate::arch::StackCopy;
use crate::arch::unwind::{Cursor, Rule, Step};
use profiler_profile::snapshot::Truncation;

/// A deeper stack is truncated.
const MAX_FRAMES: usize = 4096;

/// Fills `locations` with the stack's call sites, leaf first. Returns the reason if the stack is
/// truncated. `interrupted` gives the stack under an alternate signal stack.
pub fn unwind<'a>(
    space: &mut AddressSpace,
    last: &mut LastStack,
    registers: Registers,
    mut stack: StackCopy<'a>,
    interrupted: impl Fn() -> Option<StackCopy<'a>>,
    locations: &mut Vec<u32>,
) -> Option<Truncation> {
    let mut registers = Cursor::from(registers);
    locations.clear();
    last.begin(space.generation, stack);
    // A return address points after its call, and may already be in the next function.
    let mut pc = registers.ip.wrapping_sub(1);
    // Whether unwind information led to it. A frame pointer may lead to any number.
    let mut is_return_address = false;
    loop {
        if pc != registers.ip
            && let Some(callers) = last.callers(&registers, stack)
            && locations.len() + callers.len() <= MAX_FRAMES
        {
            locations.extend(callers.iter().rev());
            last.keep(Some(registers), stack);
            return None;
        }
        // The kernel's return-probe trampoline is at the start of a page, so the byte before it
        // belongs to another mapping.
        if pc % PAGE_BYTES == PAGE_BYTES - 1
            && matches!(space.code_at(pc.wrapping_add(1)), Code::Probe)
        {
            return Some(Truncation::UnknownCode);
        }
        let site = match space.site(pc) {
            // Fibers end with a return address that no call has pushed, or with 0.
            Ok(site) if matches!(site.rule, Rule::NoCall) && is_return_address => {
                let root = space.site(registers.ip);
                return root.map(|root| locations.push(root.location)).err();
            }
            Ok(site) => site,
            Err(_) if registers.ip == 0 && is_return_address => {
                let is_unread = stack.is_blank_around(registers.sp.wrapping_sub(8));
                return is_unread.then_some(Truncation::UnknownCode);
            }
            Err(truncation) => return Some(truncation),
        };
        locations.push(site.location);
        last.walked.push((registers, site));
        if stack.bytes.is_empty() {
            return Some(Truncation::RingFull);
        }
        is_return_address = matches!(site.rule, Rule::Frame { .. });
        match site.rule.step(&mut registers, stack) {
            Step::Root => {
                last.keep(None, stack);
                return None;
            }
            Step::Caller => pc = registers.ip.wrapping_sub(1),
            Step::Interrupted => {
                pc = registers.ip;
                stack = interrupted().filter(|it| it.contains(registers.sp)).unwrap_or(stack);
            }
            // The loader's entry code has no unwind information, but nothing can be above it.
            Step::Stuck if space.is_top_of_main_stack(registers.sp) => return None,
            Step::Stuck if matches!(site.rule, Rule::Unknown | Rule::NoCall) => {
                return Some(Truncation::NoUnwindInfo);
            }
            Step::Stuck => return Some(Truncation::StackTooLarge),
        }
        if locations.len() == MAX_FRAMES {
            return Some(Truncation::TooManyFrames);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::fs::File;
    use std::sync::Arc;

    use bytemuck::Zeroable;
    use profiler_common::event::Tick;

    use super::*;
    use crate::access::Sampler;
    use crate::process::{self, MappedFile};

    #[test]
    fn any_registers_and_stack_are_unwound_and_sampled() {
        let (mut space, mut code) = (AddressSpace::new(0), Vec::new());
        for mapping in process::executable_mappings(std::process::id()).unwrap() {
            let Ok(file) = File::open(&mapping.path) else { continue };
            code.push(mapping.start..mapping.end);
            space.map(mapping, Some(Arc::new(MappedFile::read(file).unwrap())));
        }
        let (mut random, mut sampler) = (fastrand::Rng::with_seed(3), Sampler::default());
        let (mut locations, mut last, mut deepest) = (Vec::new(), LastStack::default(), 0);
        for _ in 0..3000 {
            let base = [0, 1 << 40, u64::MAX - random.u64(..16), u64::MAX - 999][random.usize(..4)];
            let mut word = || match random.u8(..5) {
                0 => random.u64(..),
                1 => base.wrapping_add(random.u64(..256) * 8),
                _ => {
                    let range = random.choice(&code).unwrap().clone();
                    random.u64(range)
                }
            };
            let words: [u64; 256] = std::array::from_fn(|_| word());
            let registers = Registers { sp: base, ..bytemuck::cast([(); 4].map(|()| word())) };
            let stack = StackCopy { base, bytes: bytemuck::bytes_of(&words) };
            unwind(&mut space, &mut last, registers, stack, || None, &mut locations);
            deepest = deepest.max(locations.len());

            let user = bytemuck::cast([(); 21].map(|()| word()));
            sampler.addresses(&Tick { period_ns: 1_000_000_000, user, ..Tick::zeroed() }, &space);
        }
        assert!(deepest > 3, "{deepest}");
    }
}
