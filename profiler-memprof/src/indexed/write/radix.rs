//! The call-stack array of versions 3 and 4, in which stacks share their root-side tails.

use std::io::{self, Write};

use super::plan::{Plan, shared_tail};
use crate::wire::{Output, unrepresentable};

/// Where each stack of a [`Plan`] lies in the array. The array itself is never held in memory.
///
/// Jumps go forward only, so the array runs from the plan's last stack to its first, and positions
/// here count back from the array's end.
pub struct RadixTree {
    runs: Vec<Run>,
    elements: usize,
}

/// A stack's length, its own frames, and a jump to the frames that it shares.
struct Run {
    position: usize,
    own_frames: usize,
    jump: Option<usize>,
}

impl RadixTree {
    pub fn new(plan: &Plan) -> io::Result<Self> {
        let mut runs = Vec::with_capacity(plan.stacks.len());
        let mut elements = 0;
        let mut previous: &[_] = &[];
        // The positions of the previous stack's frames, root first.
        let mut path: Vec<usize> = Vec::new();
        for stack in &plan.stacks {
            path.truncate(shared_tail(previous, stack.frames));
            let own_frames = stack.frames.len() - path.len();
            let jump = path.last().map(|target| elements - target);
            elements += usize::from(jump.is_some());
            path.extend(elements..elements + own_frames);
            elements += own_frames + 1;
            runs.push(Run { position: elements, own_frames, jump });
            previous = stack.frames;
        }
        if i32::try_from(elements).is_err() {
            return Err(unrepresentable("the call stacks need 2^31 or more array elements"));
        }
        Ok(Self { runs, elements })
    }

    pub fn encoded_bytes(&self) -> u64 {
        4 * self.elements as u64
    }

    /// The array index of each of the plan's stacks.
    pub fn references(&self) -> Vec<u64> {
        self.runs.iter().map(|run| (self.elements - run.position) as u64).collect()
    }

    pub fn write(&self, plan: &Plan, out: &mut Output<impl Write>) -> io::Result<()> {
        for (run, stack) in self.runs.iter().zip(&plan.stacks).rev() {
            out.u32(stack.frames.len() as u32)?;
            for &frame in &stack.frames[..run.own_frames] {
                out.u32(plan.place(frame))?;
            }
            if let Some(distance) = run.jump {
                out.u32((distance as u32).wrapping_neg())?;
            }
        }
        Ok(())
    }
}
