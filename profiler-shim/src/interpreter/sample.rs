//! Puts the Python frames among the native ones of a sample, while those are walked.

use super::{Interpreter, Own, current};
use crate::python::{CODE_ADDRESS, MAX_FRAMES, UNKNOWN_FRAMES, Walk};
use crate::thread::thread;

#[derive(Default)]
pub struct PythonFrames {
    /// `None` until a native frame is the interpreter's.
    walk: Option<(&'static Interpreter, Walk)>,
    /// That of the next call of the interpreter, or 0.
    native_address: u64,
    count: usize,
}

impl PythonFrames {
    /// Pushes the frames that one native frame runs. That is at `pc`, and has these addresses.
    #[inline(always)]
    pub fn push_inside(
        &mut self,
        pc: usize,
        stack: core::ops::Range<usize>,
        mut push: impl FnMut(u64) -> Option<()>,
    ) -> Option<()> {
        if self.walk.is_none() {
            let Some(interpreter) = current().filter(|it| it.contains(pc)) else { return Some(()) };
            // SAFETY: this frame is in its code.
            self.walk =
                Some((interpreter, unsafe { interpreter.walk(thread()) }.unwrap_or_default()));
            self.look_ahead();
        }
        while self.native_address != 0 && stack.contains(&(self.native_address as usize)) {
            self.push_until(self.native_address, &mut push)?;
            self.look_ahead();
        }
        Some(())
    }

    /// Pushes the frames whose native frames were not reached.
    pub fn push_rest(&mut self, mut push: impl FnMut(u64) -> Option<()>) -> Option<()> {
        self.push_until(u64::MAX, &mut push)?;
        self.walk.filter(|it| it.1.next != 0).map_or(Some(()), |_| push(UNKNOWN_FRAMES))
    }

    fn look_ahead(&mut self) {
        let Some((interpreter, mut walk)) = self.walk else { return };
        let frames =
            (self.count..MAX_FRAMES).map_while(|_| walk.step(&mut Own, &interpreter.layout));
        self.native_address = frames.map(|it| it.native_address).find(|&it| it != 0).unwrap_or(0);
    }

    fn push_until(&mut self, last: u64, push: &mut impl FnMut(u64) -> Option<()>) -> Option<()> {
        while self.count < MAX_FRAMES
            && let Some((interpreter, walk)) = &mut self.walk
            && let Some(frame) = walk.step(&mut Own, &interpreter.layout)
        {
            self.count += 1;
            if let Some(word) = interpreter.word_of(&frame) {
                push(CODE_ADDRESS | frame.code)?;
                push(word)?;
            }
            if frame.native_address == last {
                break;
            }
        }
        Some(())
    }
}
