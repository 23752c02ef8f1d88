//! The memory of one process's ring.
//!
//! The process can write any of it at any time, so it is only ever read as atomic words.

use std::fs::File;
use std::os::fd::OwnedFd;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::sync::atomic::Ordering::{Acquire, Relaxed, SeqCst};
use std::sync::atomic::{AtomicU32, AtomicU64};
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use memmap2::{MmapOptions, MmapRaw};
use nix::fcntl::{FcntlArg, SealFlag, fcntl};
use nix::sys::memfd::{MFdFlags, memfd_create};
use profiler_common::shim::ring::{
    CONTROL_BYTES, Control, SAMPLE_RING_BYTES, SAMPLE_RING_NAME, VERSION,
};
use profiler_profile::file::descriptor_path;
use rustix::thread::futex;

use crate::{arch, process};

pub struct SharedRing {
    memory: MmapRaw,
}

impl SharedRing {
    /// The memory is ours, and its size is sealed. So a process can neither direct our writes to a
    /// file, nor make our reads fault.
    pub fn new(bytes: u32, sample_bytes: u64, uses_counter: bool) -> Result<(Self, OwnedFd)> {
        let flags = MFdFlags::MFD_CLOEXEC | MFdFlags::MFD_ALLOW_SEALING;
        let file = File::from(memfd_create(c"memprofd-ring", flags)?);
        file.set_len(CONTROL_BYTES as u64 + u64::from(bytes))?;
        let seals = SealFlag::F_SEAL_SHRINK | SealFlag::F_SEAL_GROW | SealFlag::F_SEAL_SEAL;
        fcntl(&file, FcntlArg::F_ADD_SEALS(seals))?;
        let ring = Self { memory: MmapRaw::map_raw(&file)? };
        // Not even our own children, the symbolizers, get it.
        ring.memory.advise(memmap2::Advice::DontFork)?;
        let settings = &ring.control().settings.0;
        settings.version.store(VERSION, Relaxed);
        settings.sample_bytes.store(sample_bytes, Relaxed);
        settings.uses_counter.store(uses_counter.into(), Relaxed);
        settings.has_rdpid.store(arch::has_rdpid().into(), Relaxed);
        Ok((ring, file.into()))
    }

    /// The ring that the shim has made for its samples, if there is one and it is ready.
    pub fn of_process(pid: u32) -> Result<Option<Self>> {
        let name = format!("/memfd:{}", SAMPLE_RING_NAME.to_string_lossy());
        // A child that was forked while its parent made a ring has that one too, but without access.
        let writable = process::mappings(pid, 'w')?;
        let Some(mapping) = writable.iter().find(|it| it.path == Path::new(&name)) else {
            return Ok(None);
        };
        Self::open(&process::open_path(&process::map_files_path(pid, mapping))?, &name)
    }

    /// The process can map any file under that name, or another one meanwhile. So the file is opened for
    /// writing only once it is known to be a memfd that cannot shrink.
    fn open(named: &File, name: &str) -> Result<Option<Self>> {
        const NOT_A_RING: &str = "it is not a sealed memfd of the right size";
        let (seals, path) = (process::memfd_seals(named, name.as_ref())?, descriptor_path(named));
        let bytes = CONTROL_BYTES + SAMPLE_RING_BYTES;
        ensure!(
            seals.contains(SealFlag::F_SEAL_SHRINK) && named.metadata()?.len() == bytes as u64,
            NOT_A_RING
        );
        let file =
            File::options().read(true).write(true).custom_flags(libc::O_NONBLOCK).open(path)?;
        let ring = Self { memory: MmapOptions::new().len(bytes).map_raw(&file)? };
        ring.memory.advise(memmap2::Advice::DontFork)?;
        match ring.control().settings.0.version.load(Acquire) {
            0 => Ok(None),
            VERSION => Ok(Some(ring)),
            _ => bail!("it has another version"),
        }
    }

    /// The head, which is at most a lap from a reader's position.
    pub fn head_for(&self, position: u64) -> u64 {
        self.control().head.0.load(Acquire).min(position + self.words().len() as u64)
    }

    pub fn bytes(&self) -> usize {
        self.memory.len()
    }

    pub fn control(&self) -> &Control {
        // SAFETY: the first page is mapped for as long as `self`, and any bytes make its atomics.
        unsafe { &*self.memory.as_ptr().cast() }
    }

    pub fn words(&self) -> &[AtomicU64] {
        // SAFETY: as for the first page.
        unsafe {
            let first = self.memory.as_ptr().add(CONTROL_BYTES).cast();
            std::slice::from_raw_parts(first, (self.bytes() - CONTROL_BYTES) / 8)
        }
    }

    /// Lets the writers use all before `tail` again.
    pub fn release(&self, tail: u64) {
        let control = self.control();
        control.tail.0.store(tail, SeqCst);
        if control.has_waiters.swap(0, SeqCst) != 0 {
            wake(&control.wake_writers);
        }
    }

    pub fn close(&self) {
        self.control().settings.0.is_closed.store(1, SeqCst);
        wake(&self.control().wake_writers);
    }

    pub fn wakes(&self) -> u32 {
        self.control().wake_reader.load(SeqCst)
    }

    pub fn wake_reader(&self) {
        wake(&self.control().wake_reader);
    }

    /// Returns at once if the reader was woken since it read `wakes`.
    pub fn sleep(&self, wakes: u32, time: Duration) {
        let (word, timeout) = (&self.control().wake_reader, time.try_into().ok());
        let _woken_or_not = futex::wait(word, futex::Flags::empty(), wakes, timeout.as_ref());
    }
}

fn wake(word: &AtomicU32) {
    word.fetch_add(1, SeqCst);
    let _count = futex::wake(word, futex::Flags::empty(), i32::MAX as u32);
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::FileExt;

    use super::*;

    #[test]
    fn only_a_sealed_memfd_with_the_name_and_the_size_is_opened() {
        let size = (CONTROL_BYTES + SAMPLE_RING_BYTES) as u64;
        let is_opened = |file: File, size, seals| {
            file.set_len(size).unwrap();
            file.write_at(&VERSION.to_ne_bytes(), 0).unwrap();
            let _only_a_memfd_takes_them = fcntl(&file, FcntlArg::F_ADD_SEALS(seals));
            SharedRing::open(&process::open_path(&descriptor_path(&file)).unwrap(), "/memfd:ring")
                .is_ok_and(|it| it.is_some())
        };
        let memfd = |name| File::from(memfd_create(name, MFdFlags::MFD_ALLOW_SEALING).unwrap());
        let sealed = SealFlag::F_SEAL_SHRINK;
        assert!(is_opened(memfd(c"ring"), size, sealed));
        assert!(!is_opened(memfd(c"ring"), size, SealFlag::F_SEAL_GROW));
        assert!(!is_opened(memfd(c"ring"), size - 1, sealed));
        assert!(!is_opened(memfd(c"other"), size, sealed));
        assert!(!is_opened(tempfile::tempfile().unwrap(), size, sealed));
        assert!(!is_opened(tempfile::tempfile_in("/dev/shm").unwrap(), size, sealed));
    }
}
