//! Reads and clears the accessed bits of another process's pages.

use std::fs::File;
use std::io::{self, BufRead, BufReader};
use std::ops::Range;
use std::os::fd::{AsRawFd, OwnedFd};

use nix::errno::Errno;

use super::PAGE_BYTES;
use crate::process::{self, pagemap};

/// What `smaps` says of one mapping.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct MappingState {
    pub range: Range<u64>,
    pub resident_bytes: u64,
    pub referenced_bytes: u64,
    pub is_shared: bool,
    pub is_swapped: bool,
    pub is_locked: bool,
}

/// The mappings that hold any of these addresses, which are in order.
pub fn mappings_at(pid: u32, addresses: &[u64]) -> io::Result<Vec<MappingState>> {
    let smaps = File::open(process::proc_path(pid, "smaps"))?;
    parse_smaps(BufReader::with_capacity(64 << 10, smaps), addresses)
}

/// The `procfs` crate would keep every field of every mapping, and could not stop early.
fn parse_smaps(mut text: impl BufRead, mut addresses: &[u64]) -> io::Result<Vec<MappingState>> {
    let (mut found, mut line, mut is_wanted) = (Vec::<MappingState>::new(), Vec::new(), false);
    while (is_wanted || !addresses.is_empty()) && text.read_until(b'\n', &mut line)? > 0 {
        let mut words = line.split(u8::is_ascii_whitespace).filter(|it| !it.is_empty());
        let number = |word, radix| u64::from_str_radix(str::from_utf8(word).ok()?, radix).ok();
        if !line[0].is_ascii_uppercase() {
            let mut ends = words.next().unwrap_or_default().split(|&it| it == b'-');
            let [start, end] =
                [(); 2].map(|()| ends.next().and_then(|it| number(it, 16)).unwrap_or(0));
            let inside = addresses.partition_point(|&it| it < end);
            is_wanted = addresses[..inside].last().is_some_and(|&it| it >= start);
            addresses = &addresses[inside..];
            found.extend(
                is_wanted.then(|| MappingState { range: start..end, ..Default::default() }),
            );
        } else if let Some(state) = found.last_mut().filter(|_| is_wanted) {
            let name = words.next().unwrap_or_default();
            let mut bytes = || words.next().and_then(|it| number(it, 10)).unwrap_or(0) << 10;
            match name {
                b"Rss:" => state.resident_bytes = bytes(),
                b"Referenced:" => state.referenced_bytes = bytes(),
                b"Shared_Clean:" | b"Shared_Dirty:" => state.is_shared |= bytes() > 0,
                b"Swap:" => state.is_swapped = bytes() > 0,
                b"VmFlags:" => (state.is_locked, is_wanted) = (words.any(|it| it == b"lo"), false),
                _ => {}
            }
        }
        line.clear();
    }
    Ok(found)
}

/// Unlike `Rss`, it counts the zero page.
pub fn present_bytes(pagemap: &File, pages: &Range<u64>) -> io::Result<u64> {
    let entries = pagemap::entries(pagemap, pages.start / PAGE_BYTES..pages.end / PAGE_BYTES)?;
    Ok(entries.iter().filter(|&it| it & pagemap::PRESENT != 0).count() as u64 * PAGE_BYTES)
}

/// Unlike `clear_refs`, it flushes the TLB, without which a busy page would never get its bit again.
pub fn clear(pidfd: &OwnedFd, pages: &Range<u64>) -> Result<(), Errno> {
    let iov_len = (pages.end - pages.start) as usize;
    let vector = libc::iovec { iov_base: pages.start as *mut _, iov_len };
    // SAFETY: the vector is valid, and the addresses in it are not ours.
    let result = unsafe {
        libc::syscall(
            libc::SYS_process_madvise,
            pidfd.as_raw_fd(),
            &raw const vector,
            1,
            libc::MADV_COLD,
            0,
        )
    };
    Errno::result(result).map(drop)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_mappings_with_an_address_are_kept() {
        let mapping =
            |range, rest| format!("{range} rw-p 0 00:00 0 /a Rss: 9\nRss: 8 kB\n{rest}\n");
        let text = mapping("1000-3000", "Referenced: 4 kB\nShared_Dirty: 4 kB\nVmFlags: rd wr lo")
            + &mapping("3000-a000", "Swap: 4 kB\nVmFlags: rd")
            + &mapping("a000-b000", "Swap: 4 kB\nSwapPss: 0 kB\nVmFlags: rd");
        let resident = MappingState { resident_bytes: 8192, ..MappingState::default() };
        let first = MappingState {
            range: 0x1000..0x3000,
            referenced_bytes: 4096,
            is_shared: true,
            is_locked: true,
            ..resident.clone()
        };
        let last = MappingState { range: 0xa000..0xb000, is_swapped: true, ..resident };
        assert_eq!(
            parse_smaps(text.as_bytes(), &[0, 0x1000, 0x2000, 0xa000]).unwrap(),
            [first, last]
        );
    }
}
