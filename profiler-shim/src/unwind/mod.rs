//! Walks the running thread's stack by `.eh_frame`. It only reads, and takes no lock.

pub mod cache;
mod cfi;
mod eh_frame;
mod input;
pub mod modules;
pub mod reuse;
mod rule;
pub mod stack;

use core::arch::asm;

pub use rule::Rule;
use rule::{BP, BX, Kind};
use stack::Stack;

use crate::shared::end;
use crate::thread::Thread;

/// Where `ucontext_t` has `rbp`, `rbx`, `rsp` and `rip`.
const SIGNAL_FRAME: [usize; 4] = [120, 128, 160, 168];

/// The registers of one frame.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Cursor {
    /// An address inside the frame's current instruction, which is a call unless a signal came.
    pub pc: usize,
    pub sp: usize,
    /// `rbp` and `rbx`.
    pub bases: [usize; 2],
}

impl Cursor {
    #[inline(always)]
    pub fn here() -> Self {
        let (pc, sp, bp, bx);
        // SAFETY: it only reads registers.
        unsafe {
            asm!(
                "lea rax, [rip]; mov rcx, rsp; mov rdx, rbp; mov rsi, rbx",
                out("rax") pc, out("rcx") sp, out("rdx") bp, out("rsi") bx,
                options(nomem, nostack, preserves_flags),
            );
        }
        Self { pc, sp, bases: [bp, bx] }
    }
}

pub struct Walk {
    pub at: Cursor,
    pub stack: Stack,
    /// Whether unwind information has led to this frame.
    is_certain: bool,
}

impl Walk {
    #[inline(always)]
    pub fn new(thread: &Thread, at: Cursor) -> Self {
        Self { at, stack: Stack::above(thread, at.sp), is_certain: false }
    }

    /// The rule of the current frame.
    #[inline(always)]
    pub fn rule(&mut self) -> Rule {
        let rule = cache::rule(self.at.pc);
        if rule.kind == Kind::NoCall && self.is_certain {
            // A fiber ends with a return address that no call has pushed.
            self.at.pc += 1;
            return Rule::of(Kind::Root);
        }
        rule
    }

    /// Moves to the caller, or gives one of [`end`].
    #[inline(always)]
    pub fn step(&mut self, rule: Rule) -> Result<(), u8> {
        let moved = match rule.kind {
            Kind::Root => return Err(end::ROOT),
            Kind::Signal => self.leave_signal_frame(),
            _ => self.leave_frame(rule),
        };
        self.is_certain = rule.is_described();
        match moved {
            // Other fibers end with a return address of 0.
            Some(()) if self.at.pc != usize::MAX => Ok(()),
            Some(()) if self.is_certain => Err(end::ROOT),
            // The loader's entry code has no unwind information, but nothing can be above it.
            None if stack::is_top_of_main(self.at.sp) => Err(end::ROOT),
            None if self.is_certain || rule.kind == Kind::Signal => Err(end::UNREADABLE),
            _ => Err(end::NO_UNWIND_INFO),
        }
    }

    #[inline(always)]
    fn leave_frame(&mut self, rule: Rule) -> Option<()> {
        let Cursor { sp: own_sp, bases, .. } = self.at;
        let from = |base: usize| base.wrapping_add_signed(rule.offset as isize);
        let sp = match rule.kind {
            Kind::FromSp => from(own_sp),
            Kind::FromBx => from(bases[BX]),
            Kind::StoredAtBp => self.stack.word(from(bases[BP]))?,
            _ => from(bases[BP]),
        };
        let pc = (sp > own_sp).then(|| self.stack.word(sp - 8))??.wrapping_sub(1);
        // In an epilogue the register has been popped already.
        let mut restore = |register| match rule.place_of(register, sp, bases[BP]) {
            Some(place) if place >= own_sp => self.stack.word(place),
            _ => Some(bases[register]),
        };
        self.at = Cursor { pc, sp, bases: [restore(BP)?, restore(BX)?] };
        Some(())
    }

    #[inline(always)]
    fn leave_signal_frame(&mut self) -> Option<()> {
        core::hint::cold_path();
        let mut word = |index: usize| self.stack.word(self.at.sp.wrapping_add(SIGNAL_FRAME[index]));
        let (bp, bx, sp, pc) = (word(0), word(1), word(2), word(3));
        self.at = Cursor { pc: pc?, sp: sp?, bases: [bp?, bx?] };
        self.stack.resume_at(self.at.sp);
        Some(())
    }
}
