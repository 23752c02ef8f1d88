//! How to get from a frame to its caller on x86-64.

use gimli::{CfaRule, Operation, Reader, RegisterRule, UnwindExpression, UnwindTableRow, X86_64};
use profiler_common::event::Registers;

use super::{decoder, is_call};
use crate::arch::StackCopy;

/// How to find the caller at one address, in a compact form of DWARF's call frame information.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rule {
    Frame {
        base: Base,
        offset: i32,
        bp: Saved,
        bx: Saved,
    },
    /// The kernel's signal frame, which holds the interrupted registers.
    Signal,
    Root,
    /// There is no information, so the frame pointer is tried.
    Unknown,
    /// There is no information, and no call ends here either. A return address that points here
    /// was put at the bottom of a fiber's stack, for when its function returns.
    NoCall,
}

/// The register from which the caller's stack pointer (the CFA) is computed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Base {
    Sp,
    Bp,
    /// The dynamic loader's trampoline for lazy binding uses this.
    Bx,
    /// The CFA is stored at an offset from `rbp`, as in GCC's frames that realign the stack.
    StoredAtBp,
}

/// Where the caller's value of a register is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Saved {
    Unchanged,
    AtCallerSp(i16),
    AtBp(i16),
}

/// The registers of the frame that unwinding has reached.
#[derive(Clone, Copy)]
pub struct Cursor {
    pub ip: u64,
    pub sp: u64,
    bp: Register,
    bx: Register,
}

/// Most frames save these registers and few need them, so a saved one is read only when needed.
#[derive(Clone, Copy)]
enum Register {
    Holds(u64),
    SavedAt(u64),
}

impl Register {
    #[inline]
    fn value(self, stack: StackCopy<'_>) -> Option<u64> {
        match self {
            Self::Holds(value) => Some(value),
            Self::SavedAt(address) => stack.word(address),
        }
    }
}

/// The values of `rbp` and `rbx`, where they matter.
pub type Bases = [Option<u64>; 2];

impl Cursor {
    #[inline]
    pub fn has(&self, [bp, bx]: Bases, stack: StackCopy<'_>) -> bool {
        (bp.is_none() || self.bp.value(stack) == bp) && (bx.is_none() || self.bx.value(stack) == bx)
    }
}

impl From<Registers> for Cursor {
    fn from(Registers { ip, sp, bp, bx }: Registers) -> Self {
        Self { ip, sp, bp: Register::Holds(bp), bx: Register::Holds(bx) }
    }
}

pub enum Step {
    Caller,
    /// The new `ip` is where a signal arrived, not a return address.
    Interrupted,
    Root,
    Stuck,
}

const FRAME_POINTER: Rule =
    Rule::Frame { base: Base::Bp, offset: 16, bp: Saved::AtCallerSp(-16), bx: Saved::Unchanged };

impl Rule {
    /// Moves `registers` to the caller's frame, or leaves them unchanged if that fails.
    #[inline]
    pub fn step(self, registers: &mut Cursor, stack: StackCopy<'_>) -> Step {
        let caller = match self {
            Self::Root => return Step::Root,
            // The handler may have another stack, at any address.
            Self::Signal => {
                let Some(before) = interrupted(registers.sp, stack) else { return Step::Stuck };
                *registers = before.into();
                return Step::Interrupted;
            }
            Self::Unknown | Self::NoCall => FRAME_POINTER.caller(registers, stack),
            Self::Frame { .. } => self.caller(registers, stack),
        };
        match caller {
            Some(caller) if caller.sp > registers.sp => {
                *registers = caller;
                Step::Caller
            }
            _ => Step::Stuck,
        }
    }

    /// Notes each word that the step from `callee` to `caller` has read, or that gives the caller
    /// a register that it `needs`. Returns the registers that the callee then needs itself.
    #[inline]
    pub fn dependencies(
        self,
        callee: &Cursor,
        caller: &Cursor,
        needs: Bases,
        stack: StackCopy<'_>,
        mut note: impl FnMut(u64, u64),
    ) -> Option<Bases> {
        let rule = if self == Self::Unknown { FRAME_POINTER } else { self };
        let Self::Frame { base, offset, bp, bx } = rule else { return None };
        let is_at_bp = |saved| matches!(saved, Saved::AtBp(_));
        let uses_bp = matches!(base, Base::Bp | Base::StoredAtBp) || is_at_bp(bp) || is_at_bp(bx);
        let mut own = [None; 2];
        for (index, is_used, register) in
            [(0, uses_bp, callee.bp), (1, base == Base::Bx, callee.bx)]
        {
            if is_used {
                own[index] = Some(register.value(stack)?);
            }
        }
        note(caller.sp.wrapping_sub(8), caller.ip);
        if base == Base::StoredAtBp {
            note(own[0]?.wrapping_add_signed(offset.into()), caller.sp);
        }
        for (index, saved, register) in [(0, bp, caller.bp), (1, bx, caller.bx)] {
            match (needs[index], saved, register) {
                (None, ..) => {}
                (Some(value), Saved::Unchanged, _) => own[index] = Some(value),
                (Some(value), _, Register::SavedAt(address)) if address >= callee.sp => {
                    note(address, value)
                }
                _ => return None,
            }
        }
        Some(own)
    }

    /// The rule for a return address that has no unwind information, from the code around it.
    pub fn from_code(before: &[u8], after: &[u8]) -> Self {
        /// `mov $15, %rax; syscall`
        const SIGRETURN: &[u8] = b"\x48\xc7\xc0\x0f\0\0\0\x0f\x05";
        let is_call_from = |start: usize| {
            let instruction = decoder(&before[start..]).decode();
            is_call(&instruction) && start + instruction.len() == before.len()
        };
        if after.starts_with(SIGRETURN) {
            Self::Signal
        } else if (0..before.len()).any(is_call_from) {
            Self::Unknown
        } else {
            Self::NoCall
        }
    }

    #[inline]
    fn caller(self, callee: &Cursor, stack: StackCopy<'_>) -> Option<Cursor> {
        let Self::Frame { base, offset, bp, bx } = self else { return None };
        let from = |register: Register, offset: i64| {
            Some(register.value(stack)?.wrapping_add_signed(offset))
        };
        let sp = match base {
            Base::Sp => callee.sp.wrapping_add_signed(offset.into()),
            Base::Bp => from(callee.bp, offset.into())?,
            Base::Bx => from(callee.bx, offset.into())?,
            Base::StoredAtBp => stack.word(from(callee.bp, offset.into())?)?,
        };
        let restore = |saved, current| {
            let address = match saved {
                Saved::Unchanged => None,
                Saved::AtCallerSp(at) => Some(sp.wrapping_add_signed(at.into())),
                Saved::AtBp(at) => from(callee.bp, at.into()),
            };
            // In an epilogue the register has been popped already, and its slot is below the copy.
            address.filter(|&at| stack.bytes_at(at).is_some()).map_or(current, Register::SavedAt)
        };
        let ip = stack.word(sp.wrapping_sub(8))?;
        Some(Cursor { ip, sp, bp: restore(bp, callee.bp), bx: restore(bx, callee.bx) })
    }

    /// Converts a row of the DWARF table. Returns `None` for forms that compilers do not use at a
    /// call.
    pub fn from_row<R: Reader<Offset = usize>>(
        row: &UnwindTableRow<usize>,
        operations: impl Fn(&UnwindExpression<usize>) -> Option<Vec<Operation<R>>>,
    ) -> Option<Self> {
        match row.register(X86_64::RA) {
            Some(RegisterRule::Offset(-8)) => {}
            // gimli gives `None` too for a register that `DW_CFA_undefined` has cleared.
            None | Some(RegisterRule::Undefined) => return Some(Self::Root),
            _ => return None,
        }
        let from_bp = |operation: &Operation<R>| match *operation {
            Operation::RegisterOffset { register: X86_64::RBP, offset, .. } => Some(offset),
            _ => None,
        };
        let (base, offset) = match *row.cfa() {
            CfaRule::RegisterAndOffset { register: X86_64::RSP, offset } => (Base::Sp, offset),
            CfaRule::RegisterAndOffset { register: X86_64::RBP, offset } => (Base::Bp, offset),
            CfaRule::RegisterAndOffset { register: X86_64::RBX, offset } => (Base::Bx, offset),
            CfaRule::RegisterAndOffset { .. } => return None,
            CfaRule::Expression(expression) => match &operations(&expression)?[..] {
                [address, Operation::Deref { .. }] => (Base::StoredAtBp, from_bp(address)?),
                _ => return None,
            },
        };
        let saved = |register| match row.register(register) {
            Some(RegisterRule::Offset(at)) => Some(Saved::AtCallerSp(at.try_into().ok()?)),
            Some(RegisterRule::Expression(expression)) => match &operations(&expression)?[..] {
                [address] => Some(Saved::AtBp(from_bp(address)?.try_into().ok()?)),
                _ => None,
            },
            _ => Some(Saved::Unchanged),
        };
        let (bp, bx) = (saved(X86_64::RBP)?, saved(X86_64::RBX)?);
        Some(Self::Frame { base, offset: offset.try_into().ok()?, bp, bx })
    }
}

/// Whether this is the code of glibc's `__start_context`, which begins with `mov %rbx, %rsp`.
pub fn ends_fiber(code: &[u8]) -> bool {
    const ENDBR64: &[u8] = b"\xf3\x0f\x1e\xfa";
    code.strip_prefix(ENDBR64).unwrap_or(code).starts_with(b"\x48\x89\xdc")
}

/// Reads the registers that a signal interrupted. In the signal frame, `sp` points at a
/// `ucontext_t`.
fn interrupted(sp: u64, stack: StackCopy<'_>) -> Option<Registers> {
    let registers = sp.wrapping_add(std::mem::offset_of!(libc::ucontext_t, uc_mcontext) as u64);
    let read = |index: libc::c_int| stack.word(registers.wrapping_add(8 * index as u64));
    Some(Registers {
        ip: read(libc::REG_RIP)?,
        sp: read(libc::REG_RSP)?,
        bp: read(libc::REG_RBP)?,
        bx: read(libc::REG_RBX)?,
    })
}
