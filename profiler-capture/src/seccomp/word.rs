//! A 32-bit value of which only some bits may be known. Filters mask an argument before they
//! compare it, so a value can be unknown and the comparison certain.

use std::ops::{BitAnd, BitOr, BitXor};

#[derive(Clone, Copy, Debug)]
pub struct Word {
    /// The value with every unknown bit cleared.
    pub least: u32,
    /// The value with every unknown bit set.
    pub most: u32,
}

impl Word {
    pub const UNKNOWN: Self = Self { least: 0, most: u32::MAX };

    pub const fn known(value: u32) -> Self {
        Self { least: value, most: value }
    }

    pub fn value(self) -> Option<u32> {
        (self.least == self.most).then_some(self.least)
    }

    pub fn unknown_bits(self) -> u32 {
        self.least ^ self.most
    }

    /// What is known of a value that is one of the two.
    pub fn either(self, other: Self) -> Self {
        Self { least: self.least & other.least, most: self.most | other.most }
    }

    /// For an operation of which nothing is known unless both operands are.
    pub fn compute(self, other: Self, operation: fn(u32, u32) -> u32) -> Self {
        let operands = self.value().zip(other.value());
        operands.map_or(Self::UNKNOWN, |(left, right)| Self::known(operation(left, right)))
    }

    pub fn shift(self, count: Self, shift: fn(u32, u32) -> u32) -> Self {
        let by = |count| Self { least: shift(self.least, count), most: shift(self.most, count) };
        count.value().map_or(Self::UNKNOWN, by)
    }

    /// This and the other comparisons give `None` where the answer depends on unknown bits.
    pub fn equals(self, other: Self) -> Option<bool> {
        (self ^ other).is_nonzero().map(|differs| !differs)
    }

    pub fn exceeds(self, other: Self) -> Option<bool> {
        let (always, ever) = (self.least > other.most, self.most > other.least);
        (always == ever).then_some(always)
    }

    pub fn is_nonzero(self) -> Option<bool> {
        self.exceeds(Self::known(0))
    }
}

impl BitAnd for Word {
    type Output = Self;

    fn bitand(self, other: Self) -> Self {
        Self { least: self.least & other.least, most: self.most & other.most }
    }
}

impl BitOr for Word {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        Self { least: self.least | other.least, most: self.most | other.most }
    }
}

impl BitXor for Word {
    type Output = Self;

    fn bitxor(self, other: Self) -> Self {
        let (bits, unknown) =
            (self.least ^ other.least, self.unknown_bits() | other.unknown_bits());
        Self { least: bits & !unknown, most: bits | unknown }
    }
}
