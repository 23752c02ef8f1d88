//! A position in the source, in the coordinates that the compiler matches on.

use crate::hash;

/// One call in a stack.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Frame {
    /// [`hash::guid`] of the function that contains the call.
    pub guid: u64,
    /// The line of the call minus the line that declares the function.
    pub line_offset: u32,
    /// Starts at 1; 0 when unknown.
    pub column: u32,
    /// Whether the function was inlined into the next frame toward the root.
    pub is_inline: bool,
}

impl Frame {
    pub(crate) const ENCODED_BYTES: usize = 17;

    /// The compiler keeps only these bits of its own offsets, so wider ones would never match.
    pub(crate) const LINE_OFFSET_MASK: u32 = 0xffff;

    /// Ends a derived context, in place of the callers that were dropped. It matches no call.
    ///
    /// Without it, the compiler would ignore a context that is a prefix of another one.
    pub const FOLDED: Self = Self {
        guid: u64::from_be_bytes(*b"(folded)"),
        line_offset: 0,
        column: 0,
        is_inline: false,
    };

    /// The frame of a call at `line` and `column`, in a function declared at `decl_line`.
    pub fn new(
        linkage_name: &str,
        decl_line: u32,
        line: u32,
        column: u32,
        is_inline: bool,
    ) -> Self {
        let line_offset = line.wrapping_sub(decl_line) & Self::LINE_OFFSET_MASK;
        Self { guid: hash::guid(linkage_name), line_offset, column, is_inline }
    }

    /// What the compiler compares: the GUID, the line offset and the column.
    #[inline]
    pub fn position(&self) -> (u64, u32, u32) {
        (self.guid, self.line_offset, self.column)
    }

    /// The bytes that are both stored and hashed.
    pub(crate) fn encode(&self) -> [u8; Self::ENCODED_BYTES] {
        let mut bytes = [0; Self::ENCODED_BYTES];
        bytes[..8].copy_from_slice(&self.guid.to_le_bytes());
        bytes[8..12].copy_from_slice(&self.line_offset.to_le_bytes());
        bytes[12..16].copy_from_slice(&self.column.to_le_bytes());
        bytes[16] = self.is_inline.into();
        bytes
    }
}
