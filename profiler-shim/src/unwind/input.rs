//! Reads DWARF's encodings from a loaded segment, and never past its end.

#[derive(Clone, Copy)]
pub struct Input(pub &'static [u8]);

impl Input {
    pub fn take(&mut self, count: usize) -> Option<Self> {
        self.0.split_off(..count).map(Self)
    }

    pub fn array<const N: usize>(&mut self) -> Option<[u8; N]> {
        self.take(N)?.0.try_into().ok()
    }

    pub fn u8(&mut self) -> Option<u8> {
        self.array().map(u8::from_le_bytes)
    }

    pub fn u32(&mut self) -> Option<u32> {
        self.array().map(u32::from_le_bytes)
    }

    pub fn address(&self) -> usize {
        self.0.as_ptr() as usize
    }

    /// The value, and how many bits it had.
    fn leb128(&mut self) -> Option<(usize, u32)> {
        let mut value = 0;
        for shift in (0..63).step_by(7) {
            let byte = self.u8()?;
            value |= usize::from(byte & 0x7f) << shift;
            if byte < 0x80 {
                return Some((value, shift + 7));
            }
        }
        None
    }

    pub fn unsigned(&mut self) -> Option<usize> {
        Some(self.leb128()?.0)
    }

    pub fn signed(&mut self) -> Option<isize> {
        let (value, bits) = self.leb128()?;
        Some((value << (64 - bits)) as isize >> (64 - bits))
    }

    /// Bytes that follow their count.
    pub fn block(&mut self) -> Option<Self> {
        let count = self.unsigned()?;
        self.take(count)
    }

    /// A value in one of the `DW_EH_PE` encodings.
    pub fn pointer(&mut self, encoding: u8) -> Option<usize> {
        const PC_RELATIVE: u8 = 0x10;
        let base = if encoding & 0x70 == PC_RELATIVE { self.address() } else { 0 };
        let value = match encoding & 0xf {
            0x0 | 0x4 | 0xc => usize::from_le_bytes(self.array()?),
            0x1 => self.unsigned()?,
            0x2 => u16::from_le_bytes(self.array()?).into(),
            0x3 => self.u32()? as usize,
            0x9 => self.signed()? as usize,
            0xa => i16::from_le_bytes(self.array()?) as usize,
            0xb => self.u32()? as i32 as usize,
            _ => return None,
        };
        Some(base.wrapping_add(value))
    }
}
