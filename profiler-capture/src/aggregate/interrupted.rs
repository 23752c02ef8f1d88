//! Keeps the stack that a signal interrupted until the handler's own stack comes.

use std::collections::VecDeque;

use profiler_common::event::Allocation;

use crate::arch::StackCopy;

/// The two records of a call follow each other, unless other threads' come between them.
const MAX_STACKS: usize = 16;

#[derive(Default)]
pub(super) struct InterruptedStacks(VecDeque<(Allocation, Vec<u8>)>);

impl InterruptedStacks {
    #[cold]
    pub fn keep(&mut self, event: &Allocation, bytes: &[u8]) {
        self.0.retain(|(old, _)| old.header.thread != event.header.thread);
        self.0.truncate(MAX_STACKS - 1);
        self.0.push_front((*event, bytes.to_vec()));
    }

    /// The stack that was sent for this very call.
    pub fn under(&self, call: &Allocation) -> Option<StackCopy<'_>> {
        let identity = |it: &Allocation| (it.header.thread, it.header.time_ns);
        let (event, bytes) = self.0.iter().find(|(it, _)| identity(it) == identity(call))?;
        Some(StackCopy { base: event.stack_base, bytes })
    }
}
