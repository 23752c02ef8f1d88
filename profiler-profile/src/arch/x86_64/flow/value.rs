//! Where the value of a register or a stack slot may come from.

use crate::snapshot::RESULT;

/// In [`Value::block`], an address inside the block that is not its start for the caller.
pub const POSITION: u8 = 0x80;

/// Each mask has a bit for each of the function's arguments.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Value {
    /// It may be one of these arguments, unchanged.
    pub copy: u8,
    /// It may be computed from these arguments.
    pub computed: u8,
    /// It may be computed from the lengths of the strings that these arguments point to.
    pub length: u8,
    /// It may point into the block, if the call gives that in one of these ways.
    pub block: u8,
    /// It may be the block's address plus these arguments, as the end of a pool's used part is.
    pub advanced: u8,
    /// It may be computed from what the arguments point to, at any depth.
    pub is_field: bool,
    /// The address in the stack that it is, counted from the stack pointer at the entry.
    pub stack: Option<i32>,
}

impl Value {
    pub fn argument(index: usize) -> Self {
        Self { copy: 1 << index, ..Self::default() }
    }

    pub fn arguments(self) -> u8 {
        self.copy | self.computed | self.length
    }

    /// One of the two values.
    pub fn or(self, other: Self) -> Self {
        Self {
            copy: self.copy | other.copy,
            computed: self.computed | other.computed,
            length: self.length | other.length,
            block: self.block | other.block,
            advanced: self.advanced | other.advanced,
            is_field: self.is_field | other.is_field,
            stack: self.stack.filter(|_| self.stack == other.stack),
        }
    }

    /// Any arithmetic that leaves no pointer.
    pub fn number(self) -> Self {
        Self {
            computed: self.copy | self.computed,
            length: self.length,
            is_field: self.is_field,
            ..Self::default()
        }
    }

    /// The low half, which can hold a size but no pointer.
    pub fn narrowed(self) -> Self {
        Self { block: 0, advanced: 0, stack: None, ..self }
    }

    pub fn offset_by(self, constant: i64) -> Self {
        let stack = self.stack.map(|at| at.wrapping_add(constant as i32));
        Self { block: self.block, advanced: self.advanced, stack, ..self.number() }
    }

    pub fn plus(self, other: Self) -> Self {
        let both = self.or(other);
        let added =
            |to: Self, amount: Self| if to.block & RESULT != 0 { amount.arguments() } else { 0 };
        let advanced = both.advanced | added(self, other) | added(other, self);
        // A header's size is not read from the caller's data. Such a sum is a position in the block.
        let kept = |to: Self, amount: Self| {
            if amount.is_field && amount.block == 0 && to.block != 0 { POSITION } else { to.block }
        };
        Self { block: kept(self, other) | kept(other, self), advanced, ..both.number() }
    }

    pub fn minus(self, other: Self) -> Self {
        let block = self.block & !other.block;
        Self { block, ..self.or(other).number() }
    }

    pub fn string_length(self) -> Self {
        Self { length: self.arguments(), ..Self::default() }
    }

    /// What a callee's value is in its caller's terms.
    pub fn given(self, arguments: &[Self]) -> Self {
        let mut result = Self::default();
        for (index, &argument) in arguments.iter().enumerate() {
            let forms = [
                (self.copy, argument),
                (self.computed, argument.offset_by(0)),
                (self.length, argument.string_length()),
            ];
            let taken = forms.into_iter().filter(|(mask, _)| mask >> index & 1 != 0);
            result = taken.fold(result, |all, (_, form)| all.or(form));
        }
        result
    }
}
