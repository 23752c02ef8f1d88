//! Finds the native frames of Python 3.11 in the copy of the stack, for the kernel programs.

use profiler_common::python::{CALL, Calls, FRAME, Memory, View};

use crate::arch::StackCopy;

struct Copied<'a>(StackCopy<'a>, [u64; 3]);

impl Memory for Copied<'_> {
    fn view(&mut self, address: u64, bytes: u8) -> Option<View<'_>> {
        (usize::from(bytes) <= size_of_val(&self.1)).then_some(())?;
        for (word, offset) in self.1.iter_mut().zip([0, 8, 16]) {
            *word = self.0.word(address.checked_add(offset)?)?;
        }
        // SAFETY: the array is aligned, and has those bytes.
        Some(unsafe { View::new(self.1.as_ptr()) })
    }
}

/// Replaces each [`CALL`] by the native address that it stands for, if any.
pub fn with_native_addresses(words: &[u64], stack: StackCopy) -> impl Iterator<Item = u64> {
    let (mut memory, mut calls) = (Copied(stack, [0; 3]), None::<Calls>);
    words.iter().filter_map(move |&word| match &mut calls {
        _ if word & (FRAME | CALL) != CALL => Some(word),
        Some(calls) => Some(calls.native_address(&mut memory, word & !CALL)).filter(|&it| it != 0),
        None => {
            calls = Some(Calls::new(&mut memory, word & !CALL));
            None
        }
    })
}
