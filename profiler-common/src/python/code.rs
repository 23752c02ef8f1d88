//! Identifies code objects, and finds their names and line tables.

use core::sync::atomic::AtomicU64;

use super::{Frame, ID_BITS, Layout, Memory};

/// A description is sent in pieces of at most this size.
pub const PIECE_BYTES: usize = 2048;

/// Longer names and tables are cut.
const MAX_TEXT_BYTES: u64 = 4096;
const MAX_TABLE_BYTES: u64 = 512 << 10;

/// In 3.11, the code that is compiled into the interpreter has more references than this.
const STATIC_REFERENCES: u64 = 1 << 29;

#[inline(always)]
pub fn mix(hash: u64, word: u64) -> u64 {
    (hash.rotate_left(29) ^ word).wrapping_mul(0x9e37_79b9_7f4a_7c15)
}

/// Gives an id that differs from that of earlier code at the same address.
#[inline(always)]
pub fn identify(memory: &mut impl Memory, layout: &Layout, address: u64) -> Option<u64> {
    let (view, header) = (memory.view(address, layout.bytecode)?, layout.object_header);
    let at = |offset: u8| view.field(header.wrapping_add(offset));
    let [name, file, table] = [at(Layout::NAME), at(Layout::FILE), at(Layout::LINE_TABLE)];
    let place = mix(mix(address, at(0)), view.field(layout.first_line) & 0xffff_ffff);
    let mut hash = mix(mix(mix(place, name), file), table);
    if layout.minor_version > 11 {
        hash = mix(hash, at(Layout::CODE_VERSION));
    } else if view.word(0) == 0 {
        // 3.11.0 frees a frame's code before it unlinks the frame.
        return None;
    } else if view.word(0) < STATIC_REFERENCES {
        // 3.11 has no serial numbers, and new code often gets all the addresses of the last.
        let span = Span::of_string(memory, layout, name)?;
        hash = span.mix_end(memory, hash)?;
        let span = Span::of_string(memory, layout, file)?;
        hash = span.mix_end(memory, hash)?;
        let span = Span::of_bytes(memory, layout, table)?;
        hash = span.mix_end(memory, hash)?;
    }
    Some(mix(hash, 0) >> (u64::BITS - ID_BITS))
}

/// Gives a number that changes when code is replaced, and is quicker to get than its id.
#[inline(always)]
pub fn generation(memory: &mut impl Memory, layout: &Layout, address: u64) -> Option<u64> {
    if layout.minor_version == 11 {
        return identify(memory, layout, address);
    }
    let offset = layout.object_header.wrapping_add(Layout::CODE_VERSION);
    Some(memory.view(address, layout.bytecode)?.field(offset))
}

/// The address of the first instruction of the bytecode that a frame runs.
#[inline(always)]
pub fn bytecode(memory: &mut impl Memory, layout: &Layout, frame: &Frame) -> Option<u64> {
    if frame.bytecode_copy == 0 {
        return Some(frame.code.wrapping_add(layout.bytecode.into()));
    }
    let copies = memory.view(frame.code, layout.bytecode)?.word(layout.bytecode_copies);
    // The array begins with its length.
    Some(memory.view(copies.wrapping_add(8 + 8 * u64::from(frame.bytecode_copy)), 8)?.word(0))
}

/// The contents of a string or a bytes object.
#[derive(Clone, Copy)]
struct Span {
    address: u64,
    bytes: u64,
    /// The bytes of one character.
    unit: u8,
}

impl Span {
    #[inline(always)]
    fn of_string(memory: &mut impl Memory, layout: &Layout, address: u64) -> Option<Self> {
        let (view, header) = (memory.view(address, layout.ascii_text)?, layout.object_header);
        let state = view.word(header.wrapping_add(Layout::STRING_STATE));
        let state = state.wrapping_shr(layout.string_kind_bit.into());
        let (unit, is_compact, is_ascii) = (state & 7, state >> 3 & 1, state & 16 != 0);
        let text = if is_ascii { layout.ascii_text } else { layout.other_text };
        // An instance of a subclass of `str` has its text elsewhere, and counts as empty.
        let bytes = view.word(header).wrapping_mul(unit * is_compact);
        Some(Self { address: address.wrapping_add(text.into()), bytes, unit: unit as u8 })
    }

    #[inline(always)]
    fn of_bytes(memory: &mut impl Memory, layout: &Layout, address: u64) -> Option<Self> {
        let start = layout.object_header.wrapping_add(Layout::BYTES);
        let bytes = memory.view(address, start)?.word(layout.object_header);
        Some(Self { address: address.wrapping_add(start.into()), bytes, unit: 1 })
    }

    /// Hashes the last four words. Every object has that many, if its header is counted.
    #[inline(always)]
    fn mix_end(self, memory: &mut impl Memory, hash: u64) -> Option<u64> {
        let words = self.bytes.wrapping_add(7) / 8;
        let view = memory.view(self.address.wrapping_add(8 * words).wrapping_sub(32), 32)?;
        // The header is masked out, since it has a hash that may be filled in later.
        let word = |from_end: u8| {
            let is_text = u64::from(from_end).wrapping_sub(words).cast_signed() >> 63;
            view.word(24 - 8 * from_end) & is_text.cast_unsigned()
        };
        Some(mix(mix(mix(mix(mix(hash, self.bytes), word(0)), word(1)), word(2)), word(3)))
    }
}

/// Comes before each piece of a code object's qualified name, file name and line table, which are
/// sent one after another. None of its words has the highest bit set.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub struct Code {
    pub id: u64,
    pub address: u64,
    pub first_line: u32,
    /// A frame before this instruction has not begun, and Python itself does not show it.
    pub first_instruction: u32,
    pub name_bytes: u16,
    pub file_bytes: u16,
    /// The bytes of one character of each.
    pub name_unit: u8,
    pub file_unit: u8,
    pub piece_bytes: u16,
    pub table_bytes: u32,
    /// How many bytes the earlier pieces have had.
    pub offset: u32,
}

impl Code {
    #[inline(always)]
    pub fn total_bytes(&self) -> u64 {
        u64::from(self.name_bytes) + u64::from(self.file_bytes) + u64::from(self.table_bytes)
    }
}

/// A code object that is being sent.
#[derive(Default)]
#[repr(C)]
pub struct Description {
    pub code: Code,
    /// The addresses of the name, the file name and the table.
    sources: [u64; 3],
}

impl Description {
    /// It is filled in place, because the kernel programs have little stack.
    #[inline(always)]
    pub fn read(
        &mut self,
        memory: &mut impl Memory,
        layout: &Layout,
        address: u64,
        id: u64,
    ) -> Option<()> {
        let (Self { code, sources }, view) = (self, memory.view(address, layout.bytecode)?);
        let at = |offset: u8| view.word(layout.object_header.wrapping_add(offset));
        let [name, file, table] = [at(Layout::NAME), at(Layout::FILE), at(Layout::LINE_TABLE)];
        (code.id, code.address, code.offset, code.piece_bytes) = (id, address, 0, 0);
        code.first_line = view.field(layout.first_line) as u32;
        code.first_instruction = view.field(layout.first_instruction) as u32 & u32::MAX >> 1;
        let Span { address, bytes, unit } = Span::of_string(memory, layout, name)?;
        (sources[0], code.name_bytes, code.name_unit) =
            (address, bytes.min(MAX_TEXT_BYTES) as u16, unit);
        let Span { address, bytes, unit } = Span::of_string(memory, layout, file)?;
        (sources[1], code.file_bytes, code.file_unit) =
            (address, bytes.min(MAX_TEXT_BYTES) as u16, unit);
        let Span { address, bytes, .. } = Span::of_bytes(memory, layout, table)?;
        (sources[2], code.table_bytes) = (address, bytes.min(MAX_TABLE_BYTES) as u32);
        Some(())
    }

    /// Moves on to the next piece, and gives the address of its bytes.
    #[inline(always)]
    pub fn next_piece(&mut self) -> Option<u64> {
        let code = &mut self.code;
        code.offset = code.offset.wrapping_add(code.piece_bytes.into());
        let (offset, name_end) = (u64::from(code.offset), u64::from(code.name_bytes));
        let file_end = name_end + u64::from(code.file_bytes);
        let (source, start, end) = match offset {
            _ if offset < name_end => (self.sources[0], 0, name_end),
            _ if offset < file_end => (self.sources[1], name_end, file_end),
            _ => (self.sources[2], file_end, code.total_bytes()),
        };
        code.piece_bytes = end.saturating_sub(offset).min(PIECE_BYTES as u64) as u16;
        (code.piece_bytes != 0).then_some(source.wrapping_add(offset - start))
    }
}

/// One set of a cache of the code that has been described. Threads that race can only make it forget.
#[repr(C)]
pub struct KnownCode([AtomicU64; 2]);

impl KnownCode {
    /// `reader` must change whenever earlier descriptions may not have arrived. The high bits of the
    /// key choose the set.
    #[inline(always)]
    pub fn key(reader: u64, id: u64) -> u64 {
        mix(mix(0, reader), id)
    }

    // The accesses are volatile, because LLVM has no atomic loads for BPF.
    #[inline(always)]
    pub fn contains(&self, key: u64) -> bool {
        // SAFETY: valid, aligned words, which the processor reads whole.
        unsafe {
            self.0[0].as_ptr().read_volatile() == key || self.0[1].as_ptr().read_volatile() == key
        }
    }

    #[inline(always)]
    pub fn insert(&self, key: u64) {
        // SAFETY: as above.
        unsafe {
            self.0[1].as_ptr().write_volatile(self.0[0].as_ptr().read_volatile());
            self.0[0].as_ptr().write_volatile(key);
        }
    }
}
