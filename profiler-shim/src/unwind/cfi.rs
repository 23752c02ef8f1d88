//! Runs DWARF's call frame instructions up to an address, for the registers that unwinding needs.

use super::eh_frame::Entry;
use super::input::Input;
use super::rule::{Kind, Rule, Saved};

const RBX: usize = 3;
const RBP: usize = 6;
const RSP: usize = 7;
const RETURN_ADDRESS: usize = 16;

const DW_OP_DEREF: u8 = 0x06;
const DW_OP_BREG_RBP: u8 = 0x76;

/// Compilers nest `DW_CFA_remember_state` once.
const MAX_REMEMBERED: usize = 4;

#[derive(Clone, Copy)]
struct Row {
    base: Kind,
    offset: isize,
    bp: Saved,
    bx: Saved,
    /// `Saved::Unchanged` stands for undefined here.
    return_address: Saved,
}

/// Gives `None` for forms that compilers do not use at a call.
pub fn rule(entry: &Entry, address: usize) -> Option<Rule> {
    if entry.common.is_signal_frame {
        return Some(Rule::of(Kind::Signal));
    }
    let [bp, bx, return_address] = [Saved::Unchanged; 3];
    let blank = Row { base: Kind::Unknown, offset: 0, bp, bx, return_address };
    let initial = run(entry, entry.common.instructions, blank, usize::MAX)?;
    let row = run(entry, entry.instructions, initial, address - entry.code.start)?;
    match row.return_address {
        Saved::Unchanged => Some(Rule::of(Kind::Root)),
        Saved::AtCallerSp(-8) if row.base != Kind::Unknown => {
            Rule::frame(row.base, row.offset, row.bp, row.bx)
        }
        _ => None,
    }
}

fn run(entry: &Entry, mut code: Input, initial: Row, mut distance: usize) -> Option<Row> {
    let (mut row, mut remembered, mut depth) = (initial, [initial; MAX_REMEMBERED], 0usize);
    let scaled = |offset: isize| offset.wrapping_mul(entry.common.data_factor);
    let base = |register| match register {
        RSP => Kind::FromSp,
        RBP => Kind::FromBp,
        RBX => Kind::FromBx,
        _ => Kind::Unknown,
    };
    while let Some(operation) = code.u8() {
        let (mut advance, low) = (0, usize::from(operation & 0x3f));
        match operation {
            0x40..0x80 => advance = low,
            0x80..0xc0 => row.set(low, Saved::AtCallerSp(scaled(code.unsigned()? as isize))),
            0xc0.. => row.restore(low, initial),
            0x00 => {}
            0x02 => advance = code.u8()?.into(),
            0x03 => advance = u16::from_le_bytes(code.array()?).into(),
            0x04 => advance = code.u32()? as usize,
            0x05 => row.set(code.unsigned()?, Saved::AtCallerSp(scaled(code.unsigned()? as isize))),
            0x06 => row.restore(code.unsigned()?, initial),
            0x07 | 0x08 => row.set(code.unsigned()?, Saved::Unchanged),
            0x09 | 0x14 | 0x15 => {
                row.set(code.unsigned()?, code.unsigned().map(|_| Saved::Elsewhere)?)
            }
            0x0a => (*remembered.get_mut(depth)?, depth) = (row, depth + 1),
            0x0b => (row, depth) = (*remembered.get(depth.wrapping_sub(1))?, depth - 1),
            0x0c => (row.base, row.offset) = (base(code.unsigned()?), code.unsigned()? as isize),
            0x0d => row.base = base(code.unsigned()?),
            0x0e => row.offset = code.unsigned()? as isize,
            0x0f => {
                (row.base, row.offset) = match from_bp(code.block()?) {
                    Some((offset, [DW_OP_DEREF])) => (Kind::StoredAtBp, offset),
                    _ => (Kind::Unknown, 0),
                }
            }
            0x10 => match (code.unsigned()?, from_bp(code.block()?)) {
                (register, Some((offset, []))) => row.set(register, Saved::AtBp(offset)),
                (register, _) => row.set(register, Saved::Elsewhere),
            },
            0x11 => row.set(code.unsigned()?, Saved::AtCallerSp(scaled(code.signed()?))),
            0x12 => (row.base, row.offset) = (base(code.unsigned()?), scaled(code.signed()?)),
            0x13 => row.offset = scaled(code.signed()?),
            0x16 => row.set(code.unsigned()?, code.block().map(|_| Saved::Elsewhere)?),
            0x2e => _ = code.unsigned()?,
            _ => return None,
        }
        match distance.checked_sub(advance.saturating_mul(entry.common.code_factor)) {
            Some(left) => distance = left,
            None => break,
        }
    }
    Some(row)
}

/// For an expression that begins with an offset from `rbp`: that offset, and the rest.
fn from_bp(mut expression: Input) -> Option<(isize, &'static [u8])> {
    expression.u8().filter(|&it| it == DW_OP_BREG_RBP)?;
    Some((expression.signed()?, expression.0))
}

impl Row {
    fn place(&mut self, register: usize) -> Option<&mut Saved> {
        match register {
            RBP => Some(&mut self.bp),
            RBX => Some(&mut self.bx),
            RETURN_ADDRESS => Some(&mut self.return_address),
            _ => None,
        }
    }

    fn set(&mut self, register: usize, saved: Saved) {
        self.place(register).into_iter().for_each(|place| *place = saved);
    }

    fn restore(&mut self, register: usize, mut initial: Self) {
        initial.place(register).into_iter().for_each(|saved| self.set(register, *saved));
    }
}
