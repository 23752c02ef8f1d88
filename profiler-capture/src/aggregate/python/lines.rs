//! Decodes `co_linetable`, whose format is in CPython's `InternalDocs/code_objects.md`.

/// The index after the last instruction of each run that is on one line, with that line.
pub struct Lines(Vec<(u32, u32)>);

impl Lines {
    /// Accepts any bytes. An instruction without a line gets that of the one before.
    pub fn decode(table: &[u8], first_line: u32) -> Self {
        let (mut runs, mut end, mut line) = (Vec::<(u32, u32)>::new(), 0u32, first_line);
        // Only the first byte of an entry has the highest bit set.
        for entry in table.chunk_by(|_, next| next & 0x80 == 0) {
            line = line.wrapping_add_signed(match entry[0] >> 3 & 15 {
                form @ 10..=12 => i32::from(form) - 10,
                13 | 14 => signed_varint(&entry[1..]),
                _ => 0,
            });
            end = end.saturating_add(u32::from(entry[0] & 7) + 1);
            runs.pop_if(|last| last.1 == line);
            runs.push((end, line));
        }
        runs.shrink_to_fit();
        Self(runs)
    }

    /// Gives 0 past the end of the table.
    pub fn line_of(&self, instruction: u32) -> u32 {
        self.0.get(self.0.partition_point(|it| it.0 <= instruction)).map_or(0, |it| it.1)
    }

    pub fn bytes(&self) -> usize {
        size_of_val(&*self.0)
    }
}

/// Each byte has six bits, from the lowest, and a seventh if more follow. The lowest bit is the sign.
fn signed_varint(bytes: &[u8]) -> i32 {
    let count = bytes.iter().position(|it| it & 64 == 0).map_or(bytes.len(), |last| last + 1);
    let value = bytes[..count].iter().rev().fold(0u32, |sum, byte| sum << 6 | u32::from(byte & 63));
    (value >> 1).cast_signed() * if value & 1 == 0 { 1 } else { -1 }
}
