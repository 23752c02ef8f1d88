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
    /// Its `owner`, or in 3.11 its `is_entry`.
    pub kind: u8,
    /// For the outermost frame of one call of the interpreter, an address in that call's native
    /// frame. Otherwise 0.
    pub native_address: u64,
}

impl Frame {
    /// In 3.11 it leaves out `native_address`, which [`Calls`] has.
    #[inline(always)]
    pub fn read(memory: &mut impl Memory, layout: &Layout, address: u64) -> Option<Self> {
        let view = memory.view_frame(address, (layout.frame_kind | 7).wrapping_add(1))?;
        let copy = if layout.bytecode_copies == 0 { 0 } else { view.word(Layout::BYTECODE_COPY) };
        let kind = view.field(layout.frame_kind) as u8;
        // From 3.14 on, the low bits are a tag.
        let code = view.word(layout.frame_code) & !3;
        let (code, native_address) = if kind < ENTRY_OWNER { (code, 0) } else { (0, address) };
        let (previous, instruction) = (view.word(layout.previous), view.word(Layout::INSTRUCTION));
        Some(Self {
            address,
            previous,
            code,
            instruction,
            bytecode_copy: copy as u32,
            kind,
            native_address,
        })
    }
}

/// Where a thread's frames begin.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Top {
    /// The address of the innermost frame, or 0.
    pub frame: u64,
    /// That of the innermost of the [`Calls`], or 0 after 3.11.
    pub call: u64,
}

impl Top {
    /// Gives `None` unless `state` is the current `PyThreadState` of the thread with that thread
    /// pointer. `is_on_stack` must accept the addresses of the thread's native frames.
    #[inline(always)]
    pub fn read(
        memory: &mut impl Memory,
        layout: &Layout,
        [state, thread_pointer]: [u64; 2],
        is_on_stack: impl Fn(u64) -> bool,
    ) -> Option<Self> {
        let view = memory.view(state, layout.thread_id.wrapping_add(8))?;
        let is_bound =
            layout.status == 0 || view.word(layout.status) as u8 & Layout::BOUND_TO_KEY != 0;
        let top = (is_bound && view.word(layout.thread_id) == thread_pointer)
            .then(|| view.word(layout.top))?;
        Some(match layout.minor_version {
            13.. => Self { frame: top, call: 0 },
            _ if !is_on_stack(top) => Self::default(),
            12 => Self { frame: memory.view(top, 8)?.word(0), call: 0 },
            _ => Self { frame: memory.view(top, 16)?.word(8), call: top },
        })
    }
}

/// 3.11 has no entry frames. Each call of the interpreter has a `_PyCFrame` on the native stack instead.
#[derive(Clone, Copy, Default)]
pub struct Calls {
    /// The addresses of the current one and of the two outside it.
    addresses: [u64; 3],
    /// The innermost frame of the one outside it.
    outer_frame: u64,
}

impl Calls {
    #[inline(always)]
    pub fn new(memory: &mut impl Memory, innermost: u64) -> Self {
        let mut calls = Self { addresses: [0, 0, innermost], outer_frame: 0 };
        calls.leave(memory);
        calls.leave(memory);
        calls
    }

    /// Takes the address of a frame's caller, and gives that frame's [`Frame::native_address`].
    #[inline(always)]
    pub fn native_address(&mut self, memory: &mut impl Memory, previous: u64) -> u64 {
        let current = if previous == self.outer_frame { self.addresses[0] } else { 0 };
        (current != 0).then(|| self.leave(memory));
        current
    }

    #[inline(always)]
    fn leave(&mut self, memory: &mut impl Memory) {
        let [_, current, outer] = self.addresses;
        let (outer_frame, next) =
            memory.view(outer, 24).map_or((0, 0), |it| (it.word(8), it.word(16)));
        *self = Self { addresses: [current, outer, next], outer_frame };
    }
}

#[derive(Clone, Copy, Default)]
pub struct Walk {
    /// The address of the next frame, or 0 at the end.
    pub next: u64,
    calls: Calls,
}

impl Walk {
    #[inline(always)]
    pub fn new(memory: &mut impl Memory, top: Top) -> Self {
        Self { next: top.frame, calls: Calls::new(memory, top.call) }
    }

    /// Gives `None` at the end, or if the next frame cannot be read.
    #[inline(always)]
    pub fn step(&mut self, memory: &mut impl Memory, layout: &Layout) -> Option<Frame> {
        let mut frame = Frame::read(memory, layout, self.next)?;
        self.next = frame.previous;
        frame.native_address |= self.calls.native_address(memory, frame.previous);
        Some(frame)
    }
}
