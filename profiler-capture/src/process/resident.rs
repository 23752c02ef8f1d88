//! Which of a process's pages are resident, and what the kernel knows of them.

use std::fs::File;
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;

use rustc_hash::FxHashSet;
use serde::{Deserialize, Serialize};

use super::maps::{self, mappings_with_permissions};
use super::pagemap::{self, Method, Pages};
use super::{Mapping, Status, proc_path, stat, threads};

/// A C library leaves a page or two without access below a thread's stack.
const MAX_GUARD_BYTES: u64 = 64 << 10;

/// The kernel's count of pages may lag by this much, and by a twentieth.
const COUNT_ERROR_BYTES: u64 = 4 << 20;

/// The names of memprofd's rings begin with this.
const RING_PREFIX: &[u8] = b"/memfd:memprofd-";

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct ResidentReading {
    /// The kernel's counts, in bytes.
    pub anonymous: u64,
    pub files: u64,
    pub shared: u64,
    pub swap: u64,
    /// The part of `shared` that is memprofd's.
    pub rings: u64,
    /// The mappings that can have anonymous pages, in order.
    pub areas: Vec<Area>,
    /// Their resident anonymous pages, in order. `None` if there were too many to list.
    pub pages: Option<Vec<Range<u64>>>,
    /// An address at the top of each further thread's stack, where the C library tells it.
    pub stack_tops: Vec<u64>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Area {
    pub range: Range<u64>,
    pub kind: AreaKind,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum AreaKind {
    Anonymous,
    /// An anonymous one with a guard page below it.
    Guarded,
    /// The heap that `brk` extends.
    Break,
    MainStack,
    /// The data of the program or of a library.
    File,
    /// A private, writable mapping of a file without code, or of `/dev/zero`.
    CopyOnWrite,
    Ring,
}

impl ResidentReading {
    /// `None` unless the process still runs the image whose stack begins at `main_stack_top`.
    pub fn take(pid: u32, main_stack_top: u64) -> Option<Self> {
        let before = Status::read(pid).bytes("RssAnon:")?;
        let pagemap = File::open(proc_path(pid, "pagemap")).ok()?;
        let mut areas = areas(&maps::read(pid).ok()?);
        let rings = areas.extract_if(.., |it| it.kind == AreaKind::Ring);
        let rings = Vec::from_iter(rings.map(|it| (it.range, Pages::All)));
        let rings = pagemap::resident(&pagemap, &rings, Method::Read).map_or(0, |it| bytes(&it));
        let pages = anonymous_pages(pid, &pagemap, &areas, before);
        let stack_tops = threads(pid).into_iter().filter(|&it| it != pid).filter_map(stack_top);
        let (stack_tops, status) = (stack_tops.collect(), Status::read(pid));
        let reading = Self {
            // What came or went meanwhile may be missing from the list.
            anonymous: before.min(status.bytes("RssAnon:")?),
            files: status.bytes("RssFile:")?,
            shared: status.bytes("RssShmem:")?,
            swap: status.bytes("VmSwap:").unwrap_or(0),
            rings,
            areas,
            pages,
            stack_tops,
        };
        (stat(pid).ok()?.startstack == main_stack_top).then_some(reading)
    }
}

fn bytes(ranges: &[Range<u64>]) -> u64 {
    ranges.iter().map(|it| it.end - it.start).sum()
}

/// Takes the first method that works, and that lists no more than the kernel counts.
fn anonymous_pages(
    pid: u32,
    pagemap: &File,
    areas: &[Area],
    before: u64,
) -> Option<Vec<Range<u64>>> {
    let mut joined = Vec::<(Range<u64>, Pages)>::new();
    for Area { range, kind } in areas {
        // To tell a file's page from another takes the kernel several times as long.
        let has_file = matches!(kind, AreaKind::File | AreaKind::CopyOnWrite);
        let pages = if has_file { Pages::Anonymous } else { Pages::All };
        match joined.last_mut() {
            Some(last) if (last.0.end, last.1) == (range.start, pages) => last.0.end = range.end,
            _ => joined.push((range.clone(), pages)),
        }
    }
    let is_within = |listed, counted: u64| listed <= counted + counted / 20 + COUNT_ERROR_BYTES;
    let counted_now = || Status::read(pid).bytes("RssAnon:").unwrap_or(0);
    for method in [Method::Scan, Method::Read, Method::ReadExclusive] {
        match pagemap::resident(pagemap, &joined, method) {
            // Those pages are surely resident. On a host with many CPUs, the count can lag further.
            Ok(it) if method == Method::ReadExclusive => return Some(it),
            Ok(it) if is_within(bytes(&it), before) || is_within(bytes(&it), counted_now()) => {
                return Some(it);
            }
            Err(error) if error.kind() == std::io::ErrorKind::TimedOut => break,
            _ => {}
        }
    }
    None
}

fn areas(maps: &[u8]) -> Vec<Area> {
    let (mut areas, mut previous) = (Vec::new(), None::<(Mapping, &[u8])>);
    // A linker puts a file's code below its data.
    let mut with_code = FxHashSet::default();
    for (mapping, permissions) in mappings_with_permissions(maps) {
        let below = previous.take().filter(|it| it.0.end == mapping.start);
        let is_guard = |(it, permissions): &(Mapping, &[u8])| {
            (it.inode, *permissions) == (0, b"---p") && it.end - it.start <= MAX_GUARD_BYTES
        };
        let name = mapping.path.as_os_str().as_bytes();
        if let [_, b'-', b'x', _] = permissions {
            with_code.insert(mapping.inode);
        }
        let kind = match (permissions, name) {
            ([.., b's'], _) => name.starts_with(RING_PREFIX).then_some(AreaKind::Ring),
            // The kernel does not count these huge pages as resident.
            (b"---p", _) | (_, b"/anon_hugepage") => None,
            ([_, b'w', ..], _) if mapping.inode != 0 && !with_code.contains(&mapping.inode) => {
                Some(AreaKind::CopyOnWrite)
            }
            ([_, b'w', ..], _) if mapping.inode != 0 => {
                // The loader has written to the data that it then made read-only.
                let relocated = below.filter(|it| it.0.inode == mapping.inode && it.1 == b"r--p");
                areas.extend(
                    relocated.map(|(it, _)| Area { range: it.start..it.end, kind: AreaKind::File }),
                );
                Some(AreaKind::File)
            }
            _ if mapping.inode != 0 => None,
            (_, b"[heap]") => Some(AreaKind::Break),
            (_, b"[stack]") => Some(AreaKind::MainStack),
            (_, [b'[', b'v', ..] | b"[uprobes]") => None,
            _ if below.as_ref().is_some_and(is_guard) => Some(AreaKind::Guarded),
            _ => Some(AreaKind::Anonymous),
        };
        areas.extend(kind.map(|kind| Area { range: mapping.start..mapping.end, kind }));
        previous = Some((mapping, permissions));
    }
    areas
}

/// glibc keeps a thread's list of robust mutexes at the top of its stack. Unlike the stack pointer,
/// that address can be had while the thread runs.
fn stack_top(thread: u32) -> Option<u64> {
    let (mut head, mut length) = (0u64, 0usize);
    // SAFETY: the call writes one word to each.
    let result =
        unsafe { libc::syscall(libc::SYS_get_robust_list, thread, &raw mut head, &raw mut length) };
    (result == 0 && head != 0).then_some(head)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_mappings_that_can_have_anonymous_pages_are_areas() {
        let maps = "1000-2000 r-xp 00000000 fe:00 7 /app\n\
                    2000-3000 r--p 00001000 fe:00 7 /app\n\
                    3000-5000 rw-p 00002000 fe:00 7 /app\n\
                    10000-20000 rw-p 00000000 00:00 0 [heap]\n\
                    20000-21000 ---p 00000000 00:00 0 \n\
                    21000-30000 rw-p 00000000 00:00 0 \n\
                    30000-80000 ---p 00000000 00:00 0 \n\
                    80000-90000 rwxp 00000000 00:00 0 [anon:code]\n\
                    90000-a0000 rw-s 00000000 00:01 9 /dev/zero (deleted)\n\
                    a0000-b0000 rw-s 00000000 00:01 8 /memfd:memprofd-ring (deleted)\n\
                    b0000-b4000 rw-p 00000000 00:05 4 /dev/zero\n\
                    b4000-b8000 rw-p 00000000 fe:00 6 /weights\n\
                    c0000-c2000 r--p 00000000 00:00 0 [vvar]\n\
                    f0000-f8000 rw-p 00000000 00:00 0 [stack]\n";
        let found = Vec::from_iter(
            areas(maps.as_bytes()).into_iter().map(|it| (it.range.start >> 12, it.kind)),
        );
        use AreaKind::*;
        let expected = [
            (2, File),
            (3, File),
            (0x10, Break),
            (0x21, Guarded),
            (0x80, Anonymous),
            (0xa0, Ring),
            (0xb0, CopyOnWrite),
            (0xb4, CopyOnWrite),
            (0xf0, MainStack),
        ];
        assert_eq!(found, expected);
    }
}
