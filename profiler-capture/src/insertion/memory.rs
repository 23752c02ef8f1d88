//! The memory of the process that is to get the sampler.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use anyhow::{Context, Result};

use crate::arch::PAGE_BYTES;
use crate::process;
use crate::process::pagemap::{PRESENT, SWAPPED, entries};

/// The descriptors belong to one program, so no write can reach the next one after an exec.
pub(super) struct Memory {
    bytes: File,
    pages: File,
}

impl Memory {
    pub fn open(pid: u32) -> io::Result<Self> {
        Self::of_thread(process::live_thread(pid))
    }

    pub fn of_thread(thread: u32) -> io::Result<Self> {
        let bytes = File::options().read(true).write(true).open(format!("/proc/{thread}/mem"))?;
        Ok(Self { bytes, pages: File::open(format!("/proc/{thread}/pagemap"))? })
    }

    /// Keeps every other memprofd from writing, until this is dropped. Tells whether it could.
    pub fn try_lock(&self) -> bool {
        self.bytes.try_lock().is_ok()
    }

    pub fn read(&self, address: u64, bytes: usize) -> Result<Vec<u8>> {
        let mut buffer = vec![0; bytes];
        self.bytes
            .read_exact_at(&mut buffer, address)
            .map_err(|it| failure(it, "read", address))?;
        Ok(buffer)
    }

    pub fn words<const N: usize>(&self, address: u64) -> Result<[u64; N]> {
        Ok(bytemuck::pod_read_unaligned(&self.read(address, 8 * N)?))
    }

    pub fn word(&self, address: u64) -> Result<u64> {
        Ok(self.words::<1>(address)?[0])
    }

    /// A thread may see any mixture of the old and the new bytes meanwhile. So this is only for a
    /// single byte, or for what nothing reads yet.
    pub fn write(&self, address: u64, bytes: &[u8]) -> Result<()> {
        self.bytes.write_all_at(bytes, address).map_err(|it| failure(it, "write", address))
    }

    /// The parts of `range` that are in memory or in swap. Reading the others would map pages.
    pub fn used_parts(&self, range: Range<u64>) -> Result<Vec<Range<u64>>> {
        let pages = range.start / PAGE_BYTES..range.end.div_ceil(PAGE_BYTES);
        let entries =
            entries(&self.pages, pages.clone()).context("cannot read its table of pages")?;
        let mut parts: Vec<Range<u64>> = Vec::new();
        for (page, _) in pages.zip(entries).filter(|it| it.1 & (PRESENT | SWAPPED) != 0) {
            let part = range.start.max(page * PAGE_BYTES)..range.end.min((page + 1) * PAGE_BYTES);
            match parts.last_mut().filter(|it| it.end == part.start) {
                Some(last) => last.end = part.end,
                None => parts.push(part),
            }
        }
        Ok(parts)
    }
}

fn failure(error: io::Error, verb: &str, address: u64) -> anyhow::Error {
    match error.kind() {
        io::ErrorKind::UnexpectedEof | io::ErrorKind::WriteZero => {
            anyhow::anyhow!("it has exited, or runs another program")
        }
        _ => anyhow::Error::new(error).context(format!("cannot {verb} its memory at {address:#x}")),
    }
}
