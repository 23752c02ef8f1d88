//! Follows a thread's frames from the innermost.

use super::{Layout, Memory};

/// The least `owner` of the frame that the interpreter puts on the native stack when it is entered.
const ENTRY_OWNER: u8 = 3;

#[derive(Clone, Copy)]
pub struct Frame {
    pub address: u64,
    pub previous: u64,
    /// 0 for a frame that only marks an entry of the interpreter.
    pub code: u64,
    pub instruction: u64,
    /// Which copy of the bytecode that instruction is in.
    pub bytecode_copy: u32,
    pub kind: u8,
    /// For the outermost frame of one call of the interpreter, an address in that call's native
    /// frame. Otherwise 0.
    pub native_address: u64,
}

impl Frame {
    /// It leaves out `native_address`.
    #[inline(always)]
    pub fn read(memory: &mut impl Memory, layout: &Layout, address: u64) -> Option<Self> {
        let view = memory.view_frame(address, (layout.frame_kind | 7).wrapping_add(1))?;
        let copy = if layout.bytecode_copies == 0 { 0 } else { view.word(Layout::BYTECODE_COPY) };
        Some(Self {
            address,
            previous: view.word(layout.previous),
            // From 3.14 on, the low bits are a tag.
            code: view.word(layout.frame_code) & !3,
            instruction: view.word(Layout::INSTRUCTION),
            bytecode_copy: copy as u32,
            kind: view.field(layout.frame_kind) as u8,
            native_address: 0,
        })
    }
}

#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Walk {
    /// The address of the next frame, or 0 at the end.
    pub next: u64,
    /// The innermost frame of the next call of the interpreter, in 3.11.
    outer_frame: u64,
    /// 3.11 has no entry frames. Each call of the interpreter has a `_PyCFrame` on the native stack
    /// instead. These are the current one and the two outside it.
    calls: [u64; 3],
}

impl Walk {
    /// Gives `None` unless `state` is the `PyThreadState` of the thread with that thread pointer.
    /// `is_on_stack` must accept the addresses of the thread's native frames.
    #[inline(always)]
    pub fn start(
        memory: &mut impl Memory,
        layout: &Layout,
        [state, thread_pointer]: [u64; 2],
        is_on_stack: impl Fn(u64) -> bool,
    ) -> Option<Self> {
        let view = memory.view(state, layout.thread_id.wrapping_add(8))?;
        let top = (view.word(layout.thread_id) == thread_pointer).then(|| view.word(layout.top))?;
        let mut walk = Self { next: top, ..Self::default() };
        match layout.minor_version {
            13.. => {}
            _ if !is_on_stack(top) => walk.next = 0,
            12 => walk.next = memory.view(top, 8)?.word(0),
            _ => {
                walk.calls[2] = top;
                walk.leave_call(memory)?;
                walk.next = walk.outer_frame;
                walk.leave_call(memory)?;
            }
        }
        Some(walk)
    }

    #[inline(always)]
    fn leave_call(&mut self, memory: &mut impl Memory) -> Option<()> {
        let [_, current, outer] = self.calls;
        (self.calls, self.outer_frame) = ([current, outer, 0], 0);
        if outer != 0 {
            let view = memory.view(outer, 24)?;
            (self.outer_frame, self.calls[2]) = (view.word(8), view.word(16));
        }
        Some(())
    }

    /// Call this only while there is a next frame. Gives `None` if that cannot be read.
    #[inline(always)]
    pub fn step(&mut self, memory: &mut impl Memory, layout: &Layout) -> Option<Frame> {
        let mut frame = Frame::read(memory, layout, self.next)?;
        self.next = frame.previous;
        if layout.minor_version > 11 {
            if frame.kind >= ENTRY_OWNER {
                (frame.code, frame.native_address) = (0, frame.address);
            }
        } else if frame.previous == self.outer_frame {
            frame.native_address = self.calls[0];
            self.leave_call(memory)?;
        }
        Some(frame)
    }
}
