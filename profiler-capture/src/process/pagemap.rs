//! Lists the resident pages of a process. Each call holds its lock on mappings only briefly, which
//! `smaps` would hold for a whole mapping.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::time::Duration;

use nix::errno::Errno;
use profiler_profile::os::thread_cpu_time;

use crate::arch::PAGE_BYTES;

/// Past either of these, the listing fails.
const MAX_RANGES: usize = 1 << 20;
const MAX_TIME: Duration = Duration::from_secs(1);

/// One call covers at most this much address space, and this many resident pages.
const SCAN_BYTES: u64 = 1 << 30;
const CALL_PAGES: usize = 8192;

/// `PAGEMAP_SCAN` and its categories, from `linux/fs.h`.
const PAGEMAP_SCAN: libc::Ioctl = 0xc060_6610u32 as libc::Ioctl;
const IS_FILE: u64 = 1 << 2;
const IS_PRESENT: u64 = 1 << 3;
const IS_ZERO_PAGE: u64 = 1 << 5;

/// The bits of an entry of `pagemap`.
pub const FRAME_NUMBER: u64 = (1 << 55) - 1;
const EXCLUSIVE: u64 = 1 << 56;
pub const FILE_OR_SHARED: u64 = 1 << 61;
pub const SWAPPED: u64 = 1 << 62;
pub const PRESENT: u64 = 1 << 63;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Method {
    /// From Linux 6.7 on. It skips empty address space quickly, and knows the zero page.
    Scan,
    /// It takes a page that was only read, and so is the kernel's zero page, for resident.
    Read,
    /// It leaves out the zero page, but also the pages that are shared since a fork.
    ReadExclusive,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Pages {
    All,
    /// Those that the process has written to, and that no file backs any longer.
    Anonymous,
}

/// `struct pm_scan_arg`
#[derive(Default)]
#[repr(C)]
struct ScanArguments {
    size: u64,
    flags: u64,
    start: u64,
    end: u64,
    walk_end: u64,
    vec: u64,
    vec_len: u64,
    max_pages: u64,
    category_inverted: u64,
    category_mask: u64,
    category_anyof_mask: u64,
    return_mask: u64,
}

/// The entries of the pages with these numbers.
pub fn entries(pagemap: &File, pages: Range<u64>) -> io::Result<Vec<u64>> {
    let mut entries = vec![0u64; (pages.end - pages.start) as usize];
    pagemap.read_exact_at(bytemuck::cast_slice_mut(&mut entries), pages.start * 8).map(|()| entries)
}

/// The resident parts of `areas`, which are in order.
pub fn resident(
    pagemap: &File,
    areas: &[(Range<u64>, Pages)],
    method: Method,
) -> io::Result<Vec<Range<u64>>> {
    let (mut found, deadline) = (Vec::<Range<u64>>::new(), thread_cpu_time() + MAX_TIME);
    for (area, pages) in areas {
        let mut start = area.start;
        while start < area.end {
            let add = |range: Range<u64>| match found.last_mut() {
                Some(last) if range.start <= last.end => last.end = last.end.max(range.end),
                _ => found.push(range),
            };
            start = match method {
                Method::Scan => scan(pagemap, start..area.end, *pages, add)?,
                _ => read(pagemap, start..area.end, *pages, method, add)?,
            };
            if found.len() > MAX_RANGES || (start < area.end && thread_cpu_time() > deadline) {
                return Err(io::ErrorKind::TimedOut.into());
            }
        }
    }
    Ok(found)
}

/// Lists the first part of `area`, and gives its end.
fn scan(
    pagemap: &File,
    area: Range<u64>,
    pages: Pages,
    mut add: impl FnMut(Range<u64>),
) -> io::Result<u64> {
    let mut regions = [[0u64; 3]; 256];
    let unwanted = if pages == Pages::Anonymous { IS_ZERO_PAGE | IS_FILE } else { IS_ZERO_PAGE };
    let mut arguments = ScanArguments {
        size: size_of::<ScanArguments>() as u64,
        start: area.start,
        end: area.end.min(area.start + SCAN_BYTES),
        vec: regions.as_mut_ptr() as u64,
        vec_len: regions.len() as u64,
        max_pages: CALL_PAGES as u64,
        category_inverted: unwanted,
        category_mask: unwanted | IS_PRESENT,
        return_mask: IS_PRESENT,
        ..ScanArguments::default()
    };
    // SAFETY: the kernel writes only to the arguments, and to that many regions.
    let count = unsafe { libc::ioctl(pagemap.as_raw_fd(), PAGEMAP_SCAN, &raw mut arguments) };
    let count = Errno::result(count)? as usize;
    regions[..count].iter().for_each(|&[start, end, _]| add(start..end));
    // The kernel does not move on in a process that has exited.
    Ok(if arguments.walk_end > area.start { arguments.walk_end } else { area.end })
}

fn read(
    pagemap: &File,
    area: Range<u64>,
    pages: Pages,
    method: Method,
    mut add: impl FnMut(Range<u64>),
) -> io::Result<u64> {
    let first = area.start / PAGE_BYTES;
    let entries = entries(pagemap, first..(area.end / PAGE_BYTES).min(first + CALL_PAGES as u64))?;
    let wanted = if method == Method::ReadExclusive { PRESENT | EXCLUSIVE } else { PRESENT };
    let mask = if pages == Pages::Anonymous { wanted | FILE_OR_SHARED } else { wanted };
    let addresses = (area.start..).step_by(PAGE_BYTES as usize);
    for (_, start) in entries.iter().zip(addresses).filter(|it| it.0 & mask == wanted) {
        add(start..start + PAGE_BYTES);
    }
    Ok(area.start + entries.len() as u64 * PAGE_BYTES)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn written_pages_are_resident_and_untouched_ones_are_not() {
        const PAGES: u64 = 3 * CALL_PAGES as u64;
        let (bytes, access) = ((PAGES * PAGE_BYTES) as usize, libc::PROT_READ | libc::PROT_WRITE);
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
        let written =
            Vec::from_iter((0..3000).step_by(2).map(|it| it..it + 1).chain(Some(9000..PAGES)));
        // SAFETY: only the new mapping is touched.
        let base = unsafe {
            let base = libc::mmap(std::ptr::null_mut(), bytes, access, flags, -1, 0);
            libc::madvise(base, bytes, libc::MADV_NOHUGEPAGE);
            let page = |number: u64| base.cast::<u8>().add((number * PAGE_BYTES) as usize);
            written.iter().cloned().flatten().for_each(|it| page(it).write_volatile(1));
            page(5000).read_volatile();
            base as u64
        };
        let pagemap = File::open("/proc/self/pagemap").unwrap();
        let list = |method| {
            let found =
                resident(&pagemap, &[(base..base + bytes as u64, Pages::Anonymous)], method);
            let number = |address| (address - base) / PAGE_BYTES;
            Vec::from_iter(found.unwrap().into_iter().map(|it| number(it.start)..number(it.end)))
        };
        assert_eq!(list(Method::Scan), written, "this needs Linux 6.7");
        let mut with_zero_page = written.clone();
        with_zero_page.insert(1500, 5000..5001);
        assert_eq!(list(Method::Read), with_zero_page);
        // Another test may have forked, which shares the written pages.
        assert!(!list(Method::ReadExclusive).iter().any(|it| it.contains(&5000)));
    }
}
