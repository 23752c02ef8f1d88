//! A buffered sink that knows its offset.

use std::io::{self, BufWriter, Write};

pub struct Output<W: Write> {
    sink: BufWriter<W>,
    offset: u64,
}

impl<W: Write> Output<W> {
    pub fn new(sink: W) -> Self {
        Self { sink: BufWriter::with_capacity(64 << 10, sink), offset: 0 }
    }

    #[inline]
    pub fn bytes(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.offset += bytes.len() as u64;
        self.sink.write_all(bytes)
    }

    #[inline]
    pub fn u16(&mut self, value: u16) -> io::Result<()> {
        self.bytes(&value.to_le_bytes())
    }

    #[inline]
    pub fn u32(&mut self, value: u32) -> io::Result<()> {
        self.bytes(&value.to_le_bytes())
    }

    #[inline]
    pub fn u64(&mut self, value: u64) -> io::Result<()> {
        self.bytes(&value.to_le_bytes())
    }

    pub fn u64s(&mut self, values: impl IntoIterator<Item = u64>) -> io::Result<()> {
        values.into_iter().try_for_each(|value| self.u64(value))
    }

    pub fn pad_to_word(&mut self) -> io::Result<()> {
        let padding = self.offset.next_multiple_of(8) - self.offset;
        self.bytes(&[0; 8][..padding as usize])
    }

    /// Flushes the output. Headers precede the data that they point to, so its size was planned.
    pub fn finish(mut self, planned_size: u64) -> io::Result<()> {
        debug_assert_eq!(self.offset, planned_size);
        self.sink.flush()
    }
}

/// The error for a profile that is too large for the format.
pub fn unrepresentable(why: &str) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidInput, why)
}
