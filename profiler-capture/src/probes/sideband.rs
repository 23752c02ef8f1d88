//! Perf side-band records: the timestamped mappings, forks and execs of the watched processes.
//!
//! A stack is unwound some time after it was copied, when `/proc/PID/maps` may have changed or be
//! gone. These records let us unwind each stack against the mappings that it was copied under.

use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, RwLock};

use anyhow::{Context, Result};
use byteorder::NativeEndian;
use linux_perf_event_reader::{self as reader, EventRecord, Mmap2FileId, RecordParseInfo};
use memmap2::{MmapOptions, MmapRaw};
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags, EpollTimeout};
use perf_event_open_sys::bindings::{self as perf, perf_event_attr, perf_event_mmap_page};
use perf_event_open_sys::ioctls::SET_OUTPUT;
use profiler_profile::os::monotonic_ns;

use super::perf::{event_of_type, open_event};
use super::{Held, Holder};
use crate::arch::PAGE_BYTES;
use crate::process::{self, Mapping, PinnedFile};
use crate::thread::Pending;
use crate::wake::Waker;

const BUFFER_BYTES: u64 = 128 << 10;

/// A mapping's record with the longest path.
const MAX_RECORD_BYTES: u64 = libc::PATH_MAX as u64 + 256;

/// Beyond this many, a file is opened only when its record is handled.
const MAX_PINNED_FILES: usize = 1024;

/// Tells the stop from a buffer among the descriptors that are waited for.
const STOP: u64 = 1;

/// The kernel needs a descriptor for each thread on each CPU. Threads beyond this many descriptors
/// are not watched. A thread that a watched one starts later inherits its events, and needs none.
const MAX_DESCRIPTORS: usize = 256;

#[derive(Debug, PartialEq, Eq)]
pub enum Record {
    Mapped {
        pid: u32,
        mapping: Mapping,
    },
    Execed {
        pid: u32,
    },
    Forked {
        parent: u32,
        child: u32,
    },
    ThreadStarted {
        pid: u32,
    },
    ThreadExited {
        pid: u32,
        thread: u32,
    },
    /// A buffer may have overflowed.
    Lost,
}

/// One buffer for each CPU, shared by all watched processes.
pub struct Sideband {
    buffers: RwLock<Vec<Buffer>>,
    layout: RecordParseInfo,
    epoll: Epoll,
    stop: Waker,
    collected: Mutex<Collected>,
    pinned_files: Pending,
    overflows: AtomicU64,
}

/// What has been taken out of the buffers.
#[derive(Default)]
struct Collected {
    records: Vec<(u64, Record, PinnedFile)>,
    unopened: Vec<PinnedFile>,
}

struct Buffer {
    cpu: i32,
    owner: OwnedFd,
    memory: MmapRaw,
}

/// A process's records are delivered until this is dropped.
pub struct Subscription {
    events: Held,
    /// Whether every thread is watched.
    pub is_complete: bool,
    overflows_before: u64,
}

impl Subscription {
    /// Whether it has ended with the lease of its holder.
    pub fn has_expired(&self) -> bool {
        self.events.has_expired()
    }
}

impl Sideband {
    pub fn new() -> Result<Self> {
        let (epoll, stop) = (Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?, Waker::new()?);
        epoll.add(&stop, EpollEvent::new(EpollFlags::EPOLLIN, STOP))?;
        let (buffers, collected, pinned_files, overflows) = Default::default();
        let layout = record_layout()?;
        let sideband = Self { buffers, layout, epoll, stop, collected, pinned_files, overflows };
        sideband.add_new_cpus()?;
        Ok(sideband)
    }

    /// Tells whether a CPU has come online. Earlier subscriptions do not cover it.
    pub fn add_new_cpus(&self) -> Result<bool> {
        let mut cpus =
            aya::util::online_cpus().map_err(|(path, error)| anyhow::anyhow!("{path}: {error}"))?;
        let known = Vec::from_iter(self.buffers.read().unwrap().iter().map(|it| it.cpu as u32));
        cpus.retain(|cpu| !known.contains(cpu));
        for &cpu in &cpus {
            let buffer = Buffer::new(cpu as i32)?;
            let flags = EpollFlags::EPOLLIN | EpollFlags::EPOLLET;
            self.epoll.add(&buffer.owner, EpollEvent::new(flags, 0))?;
            self.buffers.write().unwrap().push(buffer);
        }
        Ok(!cpus.is_empty())
    }

    pub fn subscribe(&self, holder: Option<&Arc<Holder>>, pid: u32) -> Subscription {
        let mut attributes = dummy_event();
        attributes.set_mmap(1);
        attributes.set_mmap2(1);
        attributes.set_comm(1);
        attributes.set_task(1);
        attributes.set_inherit(1);
        attributes.set_inherit_thread(1);

        let (threads, buffers) = (process::threads(pid), self.buffers.read().unwrap());
        let overflows_before = self.overflows.load(Ordering::Relaxed);
        let watched = threads.len().min((MAX_DESCRIPTORS / buffers.len()).max(1));
        let mut events = Vec::new();
        for &thread in &threads[..watched] {
            // This can fail, since a thread may have exited after it was listed.
            events.extend(buffers.iter().filter_map(|Buffer { cpu, owner, .. }| {
                let event = open_event(&mut attributes, thread, *cpu).ok()?;
                // SAFETY: both descriptors are perf events.
                (unsafe { SET_OUTPUT(event.as_raw_fd(), owner.as_raw_fd()) } == 0).then_some(event)
            }));
        }
        // A thread that started meanwhile may be the child of one that was not watched yet.
        let is_complete =
            events.len() == threads.len() * buffers.len() && process::threads(pid) == threads;
        Subscription { events: Held::events(holder, events), is_complete, overflows_before }
    }

    /// Whether every record of the subscription's process has come.
    pub fn has_delivered_all(&self, subscription: &Subscription) -> bool {
        subscription.is_complete
            && subscription.overflows_before == self.overflows.load(Ordering::Relaxed)
    }

    /// Opens each file as soon as it is mapped, and then wakes the reader. Returns at [`Self::stop`].
    pub fn pin_files(&self, reader: &Waker) {
        let mut events = [EpollEvent::empty(); 16];
        while events.iter().all(|it| it.data() != STOP) {
            let unopened = std::mem::take(&mut self.collect().unopened);
            unopened.into_iter().for_each(|file| _ = file.open());
            reader.wake();
            let _interrupted = self.epoll.wait(&mut events, EpollTimeout::NONE);
        }
    }

    pub fn stop(&self) {
        self.stop.wake();
    }

    /// The records that have come since the last call, each with its time and any file that it maps.
    pub fn read(&self) -> Vec<(u64, Record, PinnedFile)> {
        std::mem::take(&mut self.collect().records)
    }

    fn collect(&self) -> MutexGuard<'_, Collected> {
        let mut collected = self.collected.lock().unwrap();
        for buffer in self.buffers.read().unwrap().iter() {
            let (bytes, was_full) = buffer.take();
            let mut records = parse_all(&bytes, self.layout);
            if was_full {
                self.overflows.fetch_add(1, Ordering::Relaxed);
                // Records are missing from the last one until now.
                let times = records.last().map(|it| it.0).into_iter().chain([monotonic_ns()]);
                records.extend(times.map(|time| (time, Record::Lost)));
            }
            for (time, record) in records {
                let mut file = PinnedFile::default();
                if let Record::Mapped { pid, mapping } = &record
                    && mapping.inode != 0
                    && self.pinned_files.amount() < MAX_PINNED_FILES
                {
                    file = PinnedFile::new(*pid, mapping.clone(), self.pinned_files.add(1));
                    collected.unopened.push(file.clone());
                }
                collected.records.push((time, record, file));
            }
        }
        collected
    }
}

impl Buffer {
    fn new(cpu: i32) -> Result<Self> {
        let owner = open_event(&mut dummy_event(), std::process::id(), cpu).context(
            "cannot open perf events; memprofd needs CONFIG_PERF_EVENTS and root, CAP_SYS_ADMIN if \
             kernel.perf_event_paranoid is above 2, and no seccomp filter that forbids them",
        )?;
        let bytes = (PAGE_BYTES + BUFFER_BYTES) as usize;
        let memory = MmapOptions::new().len(bytes).map_raw(&owner).context(
            "cannot map a perf buffer; raise the limit on locked memory (ulimit -l, LimitMEMLOCK=), \
             or add CAP_IPC_LOCK",
        )?;
        Ok(Self { cpu, owner, memory })
    }

    /// Copies the unread bytes out, and lets the kernel reuse their space. Also tells whether a
    /// record may not have fitted, which the kernel itself reports only before the next record.
    fn take(&self) -> (Vec<u8>, bool) {
        let page = self.memory.as_mut_ptr().cast::<perf_event_mmap_page>();
        // SAFETY: the mapping starts with this page, whose two positions are aligned words.
        let (head, tail) = unsafe {
            (
                AtomicU64::from_ptr(&raw mut (*page).data_head),
                AtomicU64::from_ptr(&raw mut (*page).data_tail),
            )
        };
        let (start, end) = (tail.load(Ordering::Relaxed), head.load(Ordering::Acquire));
        let data = self.memory.as_ptr().wrapping_add(PAGE_BYTES as usize);
        // SAFETY: the byte is in the data area, and the kernel leaves unread bytes alone.
        let byte_at = |position| unsafe { data.add((position % BUFFER_BYTES) as usize).read() };
        let bytes = (start..end).map(byte_at).collect();
        tail.store(end, Ordering::SeqCst);
        (bytes, head.load(Ordering::SeqCst) - start + MAX_RECORD_BYTES > BUFFER_BYTES)
    }
}

/// Tells the parser which fields the records of a [`dummy_event`] end with.
fn record_layout() -> io::Result<RecordParseInfo> {
    // SAFETY: the attributes are zeroed integers without padding.
    let bytes: [u8; size_of::<perf_event_attr>()] = unsafe { std::mem::transmute(dummy_event()) };
    let (attributes, _) = reader::PerfEventAttr::parse::<_, NativeEndian>(&bytes[..])?;
    Ok(RecordParseInfo::new(&attributes, reader::Endianness::NATIVE))
}

fn parse_all(mut bytes: &[u8], layout: RecordParseInfo) -> Vec<(u64, Record)> {
    let mut records = Vec::new();
    while let Ok(header) = reader::PerfEventHeader::parse::<_, NativeEndian>(&mut bytes)
        && let Some(body) = bytes.split_off(..usize::from(header.size).saturating_sub(8))
    {
        // We need no other flag. We never ask for build ids, and if a record claimed to have one,
        // the parser would take its device number for a length and panic.
        let misc = header.misc & perf::PERF_RECORD_MISC_COMM_EXEC as u16;
        let raw = reader::RawEventRecord::new(
            reader::RecordType(header.type_),
            misc,
            body.into(),
            layout,
        );
        records.extend(raw.timestamp().zip(raw.parse().ok().and_then(convert)));
    }
    records
}

fn convert(record: EventRecord<'_>) -> Option<Record> {
    Some(match record {
        EventRecord::Mmap2(it) => {
            let Mmap2FileId::InodeAndVersion(file) = it.file_id else { return None };
            let (start, end) = (it.address, it.address.checked_add(it.length)?);
            let path = process::without_deleted_mark(&it.path.as_slice());
            let mapping =
                Mapping { start, end, file_offset: it.page_offset, inode: file.inode, path };
            Record::Mapped { pid: it.pid as u32, mapping }
        }
        EventRecord::Comm(it) if it.is_execve => Record::Execed { pid: it.pid as u32 },
        EventRecord::Fork(it) if it.pid == it.ppid => Record::ThreadStarted { pid: it.pid as u32 },
        EventRecord::Fork(it) => Record::Forked { parent: it.ppid as u32, child: it.pid as u32 },
        EventRecord::Exit(it) => Record::ThreadExited { pid: it.pid as u32, thread: it.tid as u32 },
        _ => return None,
    })
}

/// An event that counts nothing. It stamps its records with the same clock as the BPF programs use.
fn dummy_event() -> perf_event_attr {
    let mut attributes = event_of_type(perf::PERF_TYPE_SOFTWARE);
    attributes.config = perf::PERF_COUNT_SW_DUMMY.into();
    attributes.sample_type = perf::PERF_SAMPLE_TIME.into();
    attributes.set_sample_id_all(1);
    attributes.set_use_clockid(1);
    attributes.clockid = libc::CLOCK_MONOTONIC;
    // Wake up for each record, so that a file is opened while it is still there.
    attributes.set_watermark(1);
    attributes.wakeup_watermark = 1;
    attributes
}

#[cfg(test)]
mod tests {
    use std::ffi::OsStr;
    use std::os::unix::ffi::OsStrExt;

    use super::*;

    /// Lays a record out as `include/uapi/linux/perf_event.h` describes.
    fn record(kind: u32, misc: u32, words: &[u64], text: &[u8], time: u64) -> Vec<u8> {
        let mut body = [bytemuck::cast_slice(words), text].concat();
        body.resize(body.len().next_multiple_of(8), 0);
        let header = u64::from(kind) | u64::from(misc) << 32 | (body.len() as u64 + 16) << 48;
        [&header.to_le_bytes()[..], &body, &time.to_le_bytes()].concat()
    }

    fn pair(first: u64, second: u64) -> u64 {
        first | second << 32
    }

    fn parse(bytes: &[u8]) -> Vec<(u64, Record)> {
        parse_all(bytes, record_layout().unwrap())
    }

    #[test]
    fn a_mapping_keeps_its_inode_and_the_bytes_of_its_path() {
        let words = [pair(7, 8), 0x1000, 0x2000, 0x5000, pair(254, 1), 77, 3, pair(5, 2)];
        for misc in [0, perf::PERF_RECORD_MISC_MMAP_BUILD_ID] {
            let bytes = record(perf::PERF_RECORD_MMAP2, misc, &words, b"/\xff.so (deleted)\0", 9);
            let path = OsStr::from_bytes(b"/\xff.so").into();
            let mapping =
                Mapping { start: 0x1000, end: 0x3000, file_offset: 0x5000, inode: 77, path };
            assert_eq!(parse(&bytes), [(9, Record::Mapped { pid: 7, mapping })]);
            (0..bytes.len()).for_each(|len| assert_eq!(parse(&bytes[..len]), []));
        }
    }

    #[test]
    fn execs_forks_and_threads_have_their_times_and_other_records_are_skipped() {
        let exec = perf::PERF_RECORD_MISC_COMM_EXEC;
        let bytes = [
            record(perf::PERF_RECORD_COMM, 0, &[pair(7, 8)], b"renamed\0", 1),
            record(perf::PERF_RECORD_COMM, exec, &[pair(7, 7)], b"sh\0", 2),
            record(perf::PERF_RECORD_FORK, 0, &[pair(9, 7), pair(9, 8), 0], b"", 3),
            record(perf::PERF_RECORD_FORK, 0, &[pair(7, 7), pair(10, 8), 0], b"", 4),
            record(perf::PERF_RECORD_EXIT, 0, &[pair(9, 7), pair(9, 8), 0], b"", 5),
            record(perf::PERF_RECORD_LOST, 0, &[1, 40], b"", 6),
        ];
        let expected = [
            (2, Record::Execed { pid: 7 }),
            (3, Record::Forked { parent: 7, child: 9 }),
            (4, Record::ThreadStarted { pid: 7 }),
            (5, Record::ThreadExited { pid: 9, thread: 9 }),
        ];
        assert_eq!(parse(&bytes.concat()), expected);
    }
}
