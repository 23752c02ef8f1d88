//! How to find the caller of the code at one address, in one word.

use super::modules::Module;
use super::{cfi, eh_frame};

/// The first four tell from what the caller's stack pointer (the CFA) is computed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum Kind {
    FromSp,
    FromBp,
    /// The loader's trampoline for lazy binding uses this.
    FromBx,
    /// The CFA is stored at an offset from `rbp`, as in GCC's frames that realign the stack.
    StoredAtBp,
    /// The kernel's signal frame, which holds the interrupted registers.
    Signal,
    Root,
    /// There is no information, so the frame pointer is tried.
    Unknown,
    /// No call ends here either. A return address that points here is at the bottom of a fiber.
    NoCall,
}

/// Where the caller's value of a register is.
#[derive(Clone, Copy)]
pub enum Saved {
    Unchanged,
    AtCallerSp(isize),
    AtBp(isize),
    Elsewhere,
}

#[derive(Clone, Copy)]
#[repr(C, align(8))]
pub struct Rule {
    pub offset: i32,
    pub kind: Kind,
    flags: u8,
    /// For `rbp` and `rbx`, in words.
    saved: [i8; 2],
}

/// For `rbp`. Those of `rbx` are the next higher bits.
const IS_SAVED: u8 = 1;
const IS_SAVED_AT_BP: u8 = 4;
const IS_PERMANENT: u8 = 16;

pub const BP: usize = 0;
pub const BX: usize = 1;

impl Rule {
    /// The rest is that of a frame pointer, for the kinds that fall back on one.
    pub const fn of(kind: Kind) -> Self {
        Self { offset: 16, kind, flags: IS_SAVED, saved: [-2, 0] }
    }

    pub fn frame(kind: Kind, offset: isize, bp: Saved, bx: Saved) -> Option<Self> {
        let pack = |saved| match saved {
            Saved::Unchanged | Saved::Elsewhere => Some((0, 0)),
            Saved::AtCallerSp(at) => Some((IS_SAVED, (at / 8).try_into().ok()?)),
            Saved::AtBp(at) => Some((IS_SAVED | IS_SAVED_AT_BP, (at / 8).try_into().ok()?)),
        };
        let (bp, bx, offset) = (pack(bp)?, pack(bx)?, offset.try_into().ok()?);
        Some(Self { offset, kind, flags: bp.0 | bx.0 << BX, saved: [bp.1, bx.1] })
    }

    /// Reads the rule for the instruction that holds `address`.
    pub fn read(module: &Module, address: usize) -> Self {
        let after = module.bytes_from(address + 1).unwrap_or_default();
        let rule = match eh_frame::find(module, address) {
            // Without padding between them, the entry is that of the function before.
            Some(entry) if entry.code.end == address + 1 && ends_fiber(after) => {
                Self::of(Kind::NoCall)
            }
            Some(entry) => cfi::rule(&entry, address).unwrap_or(Self::of(Kind::Unknown)),
            None => Self::of(kind_from_code(module.bytes_from(address.wrapping_sub(6)), after)),
        };
        Self { flags: rule.flags | if module.is_permanent { IS_PERMANENT } else { 0 }, ..rule }
    }

    /// Whether its code is in a file of the program's start.
    pub fn is_permanent(self) -> bool {
        self.flags & IS_PERMANENT != 0
    }

    /// Whether it comes from unwind information. A frame pointer may lead to any number.
    #[inline(always)]
    pub fn is_described(self) -> bool {
        (self.kind as u8) < Kind::Signal as u8
    }

    /// Whether the step from its frame depends on the value of [`BP`] or [`BX`].
    #[inline(always)]
    pub fn uses(self, register: usize) -> bool {
        match register {
            BX => self.kind == Kind::FromBx,
            _ => {
                !matches!(self.kind, Kind::FromSp | Kind::FromBx)
                    || self.flags & (3 * IS_SAVED_AT_BP) != 0
            }
        }
    }

    /// Where the frame has saved its caller's [`BP`] or [`BX`], if it has.
    #[inline(always)]
    pub fn place_of(self, register: usize, caller_sp: usize, bp: usize) -> Option<usize> {
        let base = if self.flags & IS_SAVED_AT_BP << register == 0 { caller_sp } else { bp };
        let place = base.wrapping_add_signed(8 * isize::from(self.saved[register & 1]));
        (self.flags & IS_SAVED << register != 0).then_some(place)
    }
}

/// Whether this is the code of glibc's `__start_context`, which begins with `mov %rbx, %rsp`.
fn ends_fiber(code: &[u8]) -> bool {
    const ENDBR64: &[u8] = b"\xf3\x0f\x1e\xfa";
    code.strip_prefix(ENDBR64).unwrap_or(code).starts_with(b"\x48\x89\xdc")
}

/// `before` begins seven bytes before the return address.
fn kind_from_code(before: Option<&[u8]>, after: &[u8]) -> Kind {
    /// `mov $15, %rax; syscall`
    const SIGRETURN: &[u8] = b"\x48\xc7\xc0\x0f\0\0\0\x0f\x05";
    let is_call = |code: &[u8]| match *code {
        [0xe8, _, _, _, _] => true,
        // An indirect call, whose length follows from its ModRM byte.
        [0xff, operand, ..] if operand >> 3 & 7 == 2 => {
            let (mode, base) = (operand >> 6, operand & 7);
            let has_index = mode != 3 && base == 4;
            let base = if has_index { code.get(2).map_or(0, |it| it & 7) } else { base };
            let displacement = [if base == 5 { 4 } else { 0 }, 1, 4, 0][usize::from(mode)];
            code.len() == 2 + usize::from(has_index) + displacement
        }
        _ => false,
    };
    match before.and_then(|it| it.get(..7)) {
        _ if after.starts_with(SIGRETURN) => Kind::Signal,
        Some(code) if !(0..6).filter_map(|start| code.get(start..)).any(is_call) => Kind::NoCall,
        _ => Kind::Unknown,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_form_of_call_is_recognized_and_padding_is_not() {
        let kind =
            |code: &[u8]| kind_from_code(Some(&[&[0x90; 7][code.len()..], code].concat()), &[]);
        let calls: [&[u8]; 6] = [
            b"\xe8\x01\0\0\0",
            b"\xff\xd0",
            b"\xff\x50\x08",
            b"\xff\x54\x24\x08",
            b"\xff\x15\x01\0\0\0",
            b"\xff\x14\xc5\x01\0\0\0",
        ];
        assert_eq!(calls.map(kind), [Kind::Unknown; 6]);
        assert_eq!([&b"\xc3"[..], b"\xff\xe0", b"\xff\xd0\x90"].map(kind), [Kind::NoCall; 3]);
    }
}
