//! Reads the start of a process's heap blocks, to tell whether they have been freed or written.
//!
//! It reads `/proc/PID/mem`, because `process_vm_readv` pins each page, which copies one that is
//! shared with a forked child. Nothing that is read leaves this module, except as a digest whose
//! key is never stored.

use std::fs::File;
use std::hash::{BuildHasher, RandomState};
use std::io;
use std::os::unix::fs::FileExt;
use std::sync::LazyLock;

use super::pagemap::{FILE_OR_SHARED, PRESENT, SWAPPED};
use super::proc_path;
use crate::arch::PAGE_BYTES;

const WORD_BYTES: u64 = 8;
const CONTENT_BYTES: u64 = 64;

/// The flags in the size of a glibc chunk.
const PREV_INUSE: u64 = 1;
const IS_MMAPPED: u64 = 2;
const SIZE_FLAGS: u64 = 7;

/// glibc splits off no smaller chunk, so one may be larger than it need be by this much.
const MIN_CHUNK_BYTES: u64 = 32;

/// A link to a free chunk of the same arena is taken to point no further than this.
const MAX_LINK_DISTANCE: u64 = 1 << 30;
const ADDRESS_SPACE: u64 = 1 << 47;

static DIGEST_KEY: LazyLock<RandomState> = LazyLock::new(RandomState::new);

#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub enum BlockState {
    /// The digest of its first bytes.
    Holds(u64),
    /// Its allocator calls it free, or its page is gone.
    Freed,
    /// Its page is in swap, where it stays, or the process could not be read.
    Unread,
}

/// What the allocator keeps just before a block.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BlockHeader {
    None,
    Glibc,
    Musl,
}

pub struct BlockReader {
    memory: File,
    pagemap: File,
    header: BlockHeader,
    /// The page that was last found resident.
    resident_page: Option<u64>,
}

impl BlockReader {
    /// It goes on reading this image, whatever the process runs later.
    pub fn open(pid: u32, header: BlockHeader) -> io::Result<Self> {
        let [memory, pagemap] = ["mem", "pagemap"].map(|name| File::open(proc_path(pid, name)));
        Ok(Self { memory: memory?, pagemap: pagemap?, header, resident_page: None })
    }

    pub fn state(&mut self, address: u64, size: u64) -> BlockState {
        self.digest(address, size).map_or_else(|state| state, BlockState::Holds)
    }

    fn digest(&mut self, address: u64, size: u64) -> Result<u64, BlockState> {
        // The next page may never have been written. The allocators with a header write two words.
        let room = PAGE_BYTES - address % PAGE_BYTES;
        let mut bytes = [0; (WORD_BYTES + CONTENT_BYTES) as usize];
        let end = (WORD_BYTES + CONTENT_BYTES.min(room)) as usize;
        let skipped = if self.header == BlockHeader::None { WORD_BYTES } else { 0 };
        self.read(address.wrapping_sub(WORD_BYTES - skipped), &mut bytes[skipped as usize..end])?;

        let [header, first, second]: [u64; 3] = bytemuck::pod_read_unaligned(&bytes[..24]);
        let chunk_bytes = match self.header {
            BlockHeader::Glibc => glibc_chunk_bytes(header, size),
            // `free` marks the slot's index as invalid.
            BlockHeader::Musl if bytes[WORD_BYTES as usize - 3] == 0xff => {
                return Err(BlockState::Freed);
            }
            _ => None,
        };
        if let Some(chunk_bytes) = chunk_bytes {
            if is_tcache_entry(address, first, second) {
                return Err(BlockState::Freed);
            }
            let mut next = [0; WORD_BYTES as usize];
            self.read(address.wrapping_add(chunk_bytes - WORD_BYTES), &mut next)?;
            if u64::from_ne_bytes(next) & PREV_INUSE == 0 {
                return Err(BlockState::Freed);
            }
        }
        let content = &bytes[WORD_BYTES as usize..][..size.min(CONTENT_BYTES) as usize];
        Ok(DIGEST_KEY.hash_one((chunk_bytes, content)))
    }

    /// Reads only private pages that are resident, so it causes no page fault and touches no device.
    fn read(&mut self, address: u64, into: &mut [u8]) -> Result<(), BlockState> {
        let last = address.checked_add(into.len() as u64 - 1).ok_or(BlockState::Freed)?;
        for page in address / PAGE_BYTES..=last / PAGE_BYTES {
            if self.resident_page == Some(page) {
                continue;
            }
            let mut entry = [0; 8];
            self.pagemap.read_exact_at(&mut entry, page * 8).or(Err(BlockState::Unread))?;
            match u64::from_ne_bytes(entry) & (PRESENT | SWAPPED | FILE_OR_SHARED) {
                PRESENT => self.resident_page = Some(page),
                SWAPPED => return Err(BlockState::Unread),
                _ => return Err(BlockState::Freed),
            }
        }
        self.memory.read_exact_at(into, address).or(Err(BlockState::Unread))
    }
}

/// Gives `None` unless `header` is that of an arena's chunk for a block of `size`. The chunk may
/// have been merged or mapped by itself, or the block may be from a pool of the program's.
fn glibc_chunk_bytes(header: u64, size: u64) -> Option<u64> {
    let needed = (size.checked_add(WORD_BYTES + 15)? & !15).max(MIN_CHUNK_BYTES);
    let chunk_bytes = header & !SIZE_FLAGS;
    let fits = chunk_bytes.checked_sub(needed).is_some_and(|it| it <= MIN_CHUNK_BYTES);
    (fits && chunk_bytes.is_multiple_of(16) && header & IS_MMAPPED == 0).then_some(chunk_bytes)
}

/// A chunk in a thread's cache counts as in use. It begins with a link that is mangled with its own
/// address, and then a key. `malloc` leaves the link, and clears the key.
fn is_tcache_entry(address: u64, link: u64, key: u64) -> bool {
    let next = link ^ (address >> 12);
    let is_near = next.abs_diff(address) < MAX_LINK_DISTANCE.min(address / 2);
    // A link into another arena looks like any pointer, but the key is random from glibc 2.34 on.
    let is_far = next < ADDRESS_SPACE && key >= ADDRESS_SPACE;
    key != 0 && next.is_multiple_of(16) && (next == 0 || is_near || is_far)
}

#[cfg(test)]
mod tests {
    use std::hint::black_box;

    use memmap2::MmapMut;

    use super::*;

    fn state(header: BlockHeader, address: *const u8, size: usize) -> BlockState {
        BlockReader::open(std::process::id(), header).unwrap().state(address as u64, size as u64)
    }

    #[test]
    fn only_a_write_to_the_start_of_a_block_changes_its_digest() {
        let mut page = MmapMut::map_anon(4096).unwrap();
        let mut after_write = |at: usize, size| {
            page[at] += 1;
            state(BlockHeader::None, black_box(&page[16..]).as_ptr(), size)
        };
        let [small, large] = [20, 1000].map(|size| after_write(0, size));
        assert!(matches!(small, BlockState::Holds(_)));
        assert_eq!([after_write(16 + 64, 1000), after_write(16 + 20, 20)], [large, small]);
        assert_ne!(after_write(16 + 19, 20), small);
    }

    #[test]
    fn a_page_that_is_not_resident_is_not_brought_in() {
        let mut pages = MmapMut::map_anon(3 * 4096).unwrap();
        pages[4096] = 1;
        let at = |offset: usize| state(BlockHeader::None, black_box(&pages[offset..]).as_ptr(), 64);
        assert!(matches!(at(2 * 4096 - 16), BlockState::Holds(_)));
        // After a read, the zero page would be there.
        assert_eq!([at(0), at(0), at(2 * 4096)], [BlockState::Freed; 3]);
        for address in [0, 7, u64::MAX - 3, 1 << 60] {
            let state = state(BlockHeader::Glibc, address as *const u8, usize::MAX);
            assert!(!matches!(state, BlockState::Holds(_)));
        }
    }

    #[test]
    fn a_chunk_of_glibc_is_free_in_the_thread_cache_and_in_a_bin() {
        let mut reader = BlockReader::open(std::process::id(), BlockHeader::Glibc).unwrap();
        for size in [24, 100, 1000, 5000] {
            // SAFETY: each block is written within its size, and freed once.
            unsafe {
                let blocks = [(); 3].map(|()| black_box(libc::malloc(size)));
                blocks.iter().for_each(|&it| _ = libc::memset(it, 7, size));
                let before = blocks.map(|it| reader.state(black_box(it) as u64, size as u64));
                libc::free(blocks[1]);
                let after = blocks.map(|it| reader.state(it as u64, size as u64));
                assert!(before.iter().all(|it| matches!(it, BlockState::Holds(_))), "{size}");
                assert_eq!([after[0], after[2]], [before[0], before[2]], "{size}");
                // A large chunk may be merged with a free neighbour, and then only looks different.
                assert!(after[1] == BlockState::Freed || (size > 1000 && after[1] != before[1]));
                [0, 2].into_iter().for_each(|index| libc::free(blocks[index]));
            }
        }
    }

    #[test]
    fn a_slot_of_musl_is_free_once_its_index_is_invalid() {
        let mut page = MmapMut::map_anon(4096).unwrap();
        page[13] = 0xbf;
        let at = |page: &MmapMut| state(BlockHeader::Musl, black_box(&page[16..]).as_ptr(), 40);
        assert!(matches!(at(&page), BlockState::Holds(_)));
        page[13] = 0xff;
        assert_eq!(at(&page), BlockState::Freed);
    }
}
