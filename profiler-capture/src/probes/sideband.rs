//! The kernel's timestamped records of a watched process's mappings, forks and execs.
//!
//! Unwinding runs behind the process, when `/proc/PID/maps` may be stale or gone. With these
//! records each stack is read against the mappings of its own moment.

use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::atomic::{AtomicU64, Ordering};

use anyhow::{Context, Result};
use memmap2::{MmapOptions, MmapRaw};
use perf_event_open_sys::bindings::{self as perf, perf_event_attr, perf_event_mmap_page};

use super::perf::{event_of_type, open_event};
use crate::process::{self, Mapping};

const PAGE_BYTES: usize = 4096;
const BUFFER_BYTES: usize = 128 << 10;

/// The kernel needs a descriptor for each thread on each CPU. Threads past this many descriptors
/// go unwatched, unless a watched one starts them.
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
    /// A buffer overflowed.
    Lost,
}

/// One buffer for each CPU, shared by all watched processes.
pub struct Sideband {
    buffers: Vec<Buffer>,
}

struct Buffer {
    cpu: i32,
    owner: OwnedFd,
    memory: MmapRaw,
}

/// A process's records come for as long as this lives.
#[derive(Default)]
pub struct Subscription {
    events: Vec<OwnedFd>,
    /// Whether every thread is watched.
    pub is_complete: bool,
}

impl Sideband {
    pub fn new() -> Result<Self> {
        let cpus =
            aya::util::online_cpus().map_err(|(path, error)| anyhow::anyhow!("{path}: {error}"))?;
        let buffers = cpus.into_iter().map(|cpu| {
            let owner = open_event(&mut dummy_event(), std::process::id(), cpu as i32)?;
            let memory = MmapOptions::new().len(PAGE_BYTES + BUFFER_BYTES).map_raw(&owner)?;
            Ok(Buffer { cpu: cpu as i32, owner, memory })
        });
        let buffers = buffers.collect::<io::Result<_>>().context(
            "cannot open perf events; memprofd needs CONFIG_PERF_EVENTS and root, and no seccomp filter that forbids them",
        )?;
        Ok(Self { buffers })
    }

    pub fn descriptors(&self) -> impl Iterator<Item = &OwnedFd> {
        self.buffers.iter().map(|buffer| &buffer.owner)
    }

    pub fn subscribe(&self, pid: u32) -> Subscription {
        let mut attributes = dummy_event();
        attributes.set_mmap(1);
        attributes.set_mmap2(1);
        attributes.set_comm(1);
        attributes.set_task(1);
        attributes.set_inherit(1);
        attributes.set_inherit_thread(1);

        let threads = process::threads(pid);
        let watched = threads.len().min((MAX_DESCRIPTORS / self.buffers.len()).max(1));
        let mut events = Vec::new();
        for (&thread, buffer) in threads[..watched]
            .iter()
            .flat_map(|thread| self.buffers.iter().map(move |buffer| (thread, buffer)))
        {
            // A thread may have exited since it was listed.
            let Ok(event) = open_event(&mut attributes, thread, buffer.cpu) else { continue };
            // SAFETY: both descriptors are perf events.
            if unsafe {
                perf_event_open_sys::ioctls::SET_OUTPUT(event.as_raw_fd(), buffer.owner.as_raw_fd())
            } == 0
            {
                events.push(event);
            }
        }
        let mut subscription = Subscription { events, is_complete: false };
        // A thread that started meanwhile may have come from one that was not yet watched.
        subscription.is_complete = subscription.events.len() == threads.len() * self.buffers.len()
            && process::threads(pid) == threads;
        subscription
    }

    /// The records that have come since the last call, each with its time, oldest first. Only one
    /// thread may call this.
    pub fn read(&self) -> Vec<(u64, Record)> {
        let mut records = Vec::new();
        for buffer in &self.buffers {
            let bytes = buffer.take();
            let mut rest = bytes.as_slice();
            while let Some(&[.., low, high]) = rest.first_chunk::<8>() {
                let size = usize::from(u16::from_le_bytes([low, high])).max(8);
                let Some((record, after)) = rest.split_at_checked(size) else { break };
                records.extend(parse(record));
                rest = after;
            }
        }
        records.sort_by_key(|&(time, _)| time);
        records
    }
}

impl Buffer {
    /// Copies the unread bytes out, and gives their room back.
    fn take(&self) -> Vec<u8> {
        let page = self.memory.as_mut_ptr().cast::<perf_event_mmap_page>();
        // SAFETY: the mapping starts with this page, whose two positions are aligned words.
        let (head, tail) = unsafe {
            (
                AtomicU64::from_ptr(&raw mut (*page).data_head),
                AtomicU64::from_ptr(&raw mut (*page).data_tail),
            )
        };
        let end = head.load(Ordering::Acquire);
        let byte_at = |position: u64| {
            // SAFETY: it is in the data area, and the kernel leaves unread bytes alone.
            unsafe {
                self.memory.as_ptr().add(PAGE_BYTES + position as usize % BUFFER_BYTES).read()
            }
        };
        let bytes = (tail.load(Ordering::Relaxed)..end).map(byte_at).collect();
        tail.store(end, Ordering::Release);
        bytes
    }
}

/// The layouts are in `include/uapi/linux/perf_event.h`. Each record ends with its time.
fn parse(record: &[u8]) -> Option<(u64, Record)> {
    let u32_at = |at: usize| Some(u32::from_le_bytes(*record.get(at..)?.first_chunk()?));
    let u64_at = |at: usize| Some(u64::from_le_bytes(*record.get(at..)?.first_chunk()?));
    let (kind, misc, pid) = (u32_at(0)?, u32_at(4)? & 0xffff, u32_at(8)?);
    let parsed = match kind {
        perf::PERF_RECORD_MMAP2 => {
            let path = record.get(72..)?.split(|&byte| byte == 0).next()?;
            let start = u64_at(16)?;
            let mapping = Mapping {
                start,
                end: start + u64_at(24)?,
                file_offset: u64_at(32)?,
                inode: u64_at(48)?,
                path: process::without_deleted_mark(path),
            };
            Record::Mapped { pid, mapping }
        }
        perf::PERF_RECORD_COMM if misc & perf::PERF_RECORD_MISC_COMM_EXEC != 0 => {
            Record::Execed { pid }
        }
        perf::PERF_RECORD_FORK if pid != u32_at(12)? => {
            Record::Forked { parent: u32_at(12)?, child: pid }
        }
        perf::PERF_RECORD_FORK => Record::ThreadStarted { pid },
        perf::PERF_RECORD_LOST => Record::Lost,
        _ => return None,
    };
    Some((u64::from_le_bytes(*record.last_chunk()?), parsed))
}

/// An event that counts nothing, and stamps its records with the ring's clock.
fn dummy_event() -> perf_event_attr {
    let mut attributes = event_of_type(perf::PERF_TYPE_SOFTWARE);
    attributes.config = perf::PERF_COUNT_SW_DUMMY.into();
    attributes.sample_type = perf::PERF_SAMPLE_TIME.into();
    attributes.set_sample_id_all(1);
    attributes.set_use_clockid(1);
    attributes.clockid = libc::CLOCK_MONOTONIC;
    // Wake the reader for each record, so that a file is opened while it is still there.
    attributes.set_watermark(1);
    attributes.wakeup_watermark = 1;
    attributes
}
