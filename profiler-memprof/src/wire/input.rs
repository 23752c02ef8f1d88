//! A cursor over untrusted bytes. Every bounds check of the readers is here.

use crate::error::{Cause, Result};

/// A named part of a file, and a position in it.
#[derive(Clone, Copy)]
pub struct Input<'a> {
    part: &'static str,
    rest: &'a [u8],
    /// The file offset of `rest`.
    offset: usize,
}

impl<'a> Input<'a> {
    pub fn new(part: &'static str, file: &'a [u8]) -> Self {
        Self { part, rest: file, offset: 0 }
    }

    pub fn part(&self) -> &'static str {
        self.part
    }

    pub fn offset(&self) -> usize {
        self.offset
    }

    pub fn rest(&self) -> &'a [u8] {
        self.rest
    }

    #[inline]
    pub fn bytes(&mut self, needed: u64) -> Result<&'a [u8]> {
        let split =
            usize::try_from(needed).ok().and_then(|length| self.rest.split_at_checked(length));
        let Some((bytes, rest)) = split else {
            let available = self.rest.len();
            return Err(Cause::Truncated { part: self.part, needed, available }.at(self.offset));
        };
        self.rest = rest;
        self.offset += bytes.len();
        Ok(bytes)
    }

    /// `count` elements of `N` bytes each.
    #[inline]
    pub fn elements<const N: usize>(&mut self, count: u64) -> Result<&'a [[u8; N]]> {
        Ok(self.bytes(count.saturating_mul(N as u64))?.as_chunks().0)
    }

    #[inline]
    pub fn u8(&mut self) -> Result<u8> {
        Ok(self.bytes(1)?[0])
    }

    #[inline]
    pub fn u16(&mut self) -> Result<u16> {
        Ok(u16::from_le_bytes(self.elements(1)?[0]))
    }

    #[inline]
    pub fn u32(&mut self) -> Result<u32> {
        Ok(u32::from_le_bytes(self.elements(1)?[0]))
    }

    #[inline]
    pub fn u64(&mut self) -> Result<u64> {
        Ok(u64::from_le_bytes(self.elements(1)?[0]))
    }

    /// A count, and then that many entries of at least `entry_bytes` each.
    pub fn list<T>(
        &mut self,
        entry_bytes: u64,
        mut read_entry: impl FnMut(&mut Self) -> Result<T>,
    ) -> Result<Vec<T>> {
        let (at, count) = (self.offset, self.u64()?);
        if count > self.rest.len() as u64 / entry_bytes {
            return Err(Cause::CountTooLarge { part: self.part, count }.at(at));
        }
        let mut entries = Vec::with_capacity(count as usize);
        for _ in 0..count {
            entries.push(read_entry(self)?);
        }
        Ok(entries)
    }

    /// Takes the next `length` bytes as a part of their own.
    pub fn split_off(&mut self, part: &'static str, length: u64) -> Result<Self> {
        let mut whole = Self { part, ..*self };
        let taken = Self { rest: whole.bytes(length)?, part, offset: self.offset };
        *self = Self { part: self.part, ..whole };
        Ok(taken)
    }

    /// Reads an offset relative to the start of `base`, and returns `base` from that offset on.
    pub fn pointer(&mut self, part: &'static str, base: Self) -> Result<Self> {
        let (at, start) = (self.offset, self.u64()?);
        let mut target = Self { part, ..base };
        target.bytes(start).map_err(|_| Cause::BadOffset { part, start }.at(at))?;
        Ok(target)
    }

    /// What lies before `next`, the part that follows this one.
    pub fn up_to(mut self, next: Self) -> Result<Self> {
        match next.offset.checked_sub(self.offset) {
            Some(length) => self.split_off(self.part, length as u64),
            None => {
                Err(Cause::BadOffset { part: next.part, start: next.offset as u64 }.at(self.offset))
            }
        }
    }

    pub fn renamed(self, part: &'static str) -> Self {
        Self { part, ..self }
    }

    /// Checks that nothing is left.
    pub fn finish(self) -> Result<()> {
        match self.rest.len() {
            0 => Ok(()),
            extra => Err(Cause::TrailingBytes { part: self.part, extra }.at(self.offset)),
        }
    }

    /// Checks that nothing is left but padding to 8 bytes.
    pub fn finish_padded(self) -> Result<()> {
        if self.rest.len() < 8 { Ok(()) } else { self.finish() }
    }

    pub fn expect_magic(&mut self, expected: &'static str, magic: u64) -> Result<()> {
        let (at, found) = (self.offset, self.u64()?);
        if found == magic { Ok(()) } else { Err(Cause::BadMagic { expected, found }.at(at)) }
    }
}
