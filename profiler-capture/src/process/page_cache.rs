//! Tells whether two open files are one to the kernel.
//!
//! Each mount of overlayfs gives a file a device of its own, but uprobes and the page cache belong
//! to the inode of the layer. No system call names that inode, so the cached pages are compared.

use std::fs::File;

use anyhow::{Result, ensure};
use memmap2::{Mmap, MmapOptions};

use super::pagemap::{FRAME_NUMBER, PRESENT, entries};
use crate::arch::PAGE_BYTES;

/// It fails without `CAP_SYS_ADMIN`, and may fail if the kernel moves a page meanwhile.
pub fn share_page_cache(files: [&File; 2]) -> Result<bool> {
    // SAFETY: the memory is never accessed, so a file that shrinks does no harm.
    let map = |file| unsafe { MmapOptions::new().len(1).populate().map_copy_read_only(file) };
    let (first, second) = (map(files[0])?, map(files[1])?);
    let pagemap = File::open("/proc/self/pagemap")?;
    let frame_of = |page: &Mmap| {
        let number = page.as_ptr() as u64 / PAGE_BYTES;
        let entry = entries(&pagemap, number..number + 1)?[0];
        ensure!(entry & PRESENT != 0 && entry & FRAME_NUMBER != 0, "a page's frame is not known");
        Ok(entry & FRAME_NUMBER)
    };
    let frames = [frame_of(&first)?, frame_of(&second)?, frame_of(&first)?];
    ensure!(frames[0] == frames[2], "a page has moved");
    Ok(frames[0] == frames[1])
}
