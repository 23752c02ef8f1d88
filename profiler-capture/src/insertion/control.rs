//! memprofd's side of the sampler's [control block](profiler_common::shim::insertion).

use std::fs::File;
use std::mem::offset_of;
use std::os::unix::fs::FileExt;
use std::path::Path;

use anyhow::{Result, ensure};
use profiler_common::shim::MAX_WRAPPERS;
use profiler_common::shim::insertion::{
    self as shared, DATA_BYTES, Function, MAX_PATCHES, Patch, Setup, Status, VERSION,
};
use rustc_hash::FxHashMap;

use super::MAPPED_NAME;
use super::memory::Memory;
use crate::process::{self, Mapping};

type Layout = shared::Control<u64, u8>;

const STATUS_WORDS: usize = size_of::<Status<u64>>() / 8;

/// The address of the block.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Control(u64);

macro_rules! field {
    ($control:expr, $($path:tt)*) => {
        $control.0 + offset_of!(Layout, $($path)*) as u64
    };
}

fn status_of(words: [u64; STATUS_WORDS]) -> Status<u64> {
    let [is_ready, misses_calls, patched, failed, patcher, missed_frees] = words;
    Status { is_ready, misses_calls, patched, failed, patcher, missed_frees }
}

impl Control {
    /// Gives `None` unless that is a sampler's code.
    pub fn after(code: &Mapping) -> Option<Self> {
        (code.file_offset == 0 && code.path == Path::new(MAPPED_NAME))
            .then(|| Self(code.end + DATA_BYTES))
    }

    /// For whoever only reads. Gives `None` unless the sampler has been set up by this release.
    pub fn read_status(self, pid: u32) -> Option<Status<u64>> {
        const FIRST: usize = offset_of!(Layout, status) / 8;
        let mut words = [0u64; FIRST + STATUS_WORDS];
        let memory = File::open(process::proc_path(pid, "mem")).ok()?;
        memory.read_exact_at(bytemuck::cast_slice_mut(&mut words), self.0).ok()?;
        (words[0] == VERSION).then_some(status_of(*words.last_chunk()?))
    }

    pub(super) fn is_ready(self, pid: u32) -> bool {
        self.read_status(pid).is_some_and(|it| it.is_ready != 0)
    }

    pub(super) fn status(self, memory: &Memory) -> Result<Status<u64>> {
        let version = memory.word(field!(self, setup.version))?;
        ensure!(version == VERSION, "it has the sampler of another release of memprofd");
        memory.words(field!(self, status)).map(status_of)
    }

    /// The sampler must not have run yet.
    pub(super) fn set_up(self, memory: &Memory, setup: Setup<u64>, all: &[Function]) -> Result<()> {
        let functions = Vec::from_iter(all.iter().map(|it| it.pack()));
        memory.write(field!(self, functions), bytemuck::cast_slice(&functions))?;
        let words = [
            setup.version,
            setup.function_count,
            setup.main_stack_top,
            setup.files_of_start,
            setup.loader_lock,
            setup.try_lock,
            setup.unlock,
        ];
        memory.write(field!(self, setup), bytemuck::cast_slice(&words))
    }

    /// The entry point of each function's wrapper. Another build of memprofd may have chosen them.
    pub(super) fn wrappers(self, memory: &Memory) -> Result<FxHashMap<u64, u64>> {
        let count = memory.word(field!(self, setup.function_count))?.min(MAX_WRAPPERS as u64);
        let bytes = memory.read(field!(self, functions), count as usize * size_of::<Function>())?;
        let functions: Vec<[u64; 4]> = bytemuck::pod_collect_to_vec(&bytes);
        Ok(functions.into_iter().map(|[target, entry, ..]| (target, entry)).collect())
    }

    fn queued(self, memory: &Memory) -> Result<usize> {
        let flags = memory.read(field!(self, is_queued), MAX_PATCHES)?;
        Ok(flags.iter().take_while(|&&it| it != 0).count())
    }

    pub(super) fn is_idle(self, memory: &Memory) -> Result<bool> {
        let Status { patched, patcher, .. } = self.status(memory)?;
        let next = field!(self, is_queued) + patched.min(MAX_PATCHES as u64);
        Ok(patcher == 0 && memory.read(next, 1)? == [0])
    }

    pub(super) fn queue(self, memory: &Memory, patches: &[Patch<u64>]) -> Result<()> {
        let first = self.queued(memory)?;
        ensure!(first + patches.len() <= MAX_PATCHES, "it has over {MAX_PATCHES} words to replace");
        let words =
            patches.iter().map(|it| [it.address, it.old, it.new, it.protection, it.unloadable]);
        let place = field!(self, patches) + (first * size_of::<Patch<u64>>()) as u64;
        memory.write(place, bytemuck::cast_slice(&Vec::from_iter(words)))?;
        memory.write(field!(self, is_queued) + first as u64, &vec![1; patches.len()])
    }

    /// A child that was forked while a thread of its parent applied patches lacks that thread.
    pub(super) fn forget_patcher_of_parent(self, memory: &Memory, inner_pid: u32) -> Result<()> {
        match self.status(memory)?.patcher {
            patcher if patcher == 0 || patcher == u64::from(inner_pid) => Ok(()),
            _ => memory.write(field!(self, status.patcher), &[0; 8]),
        }
    }

    pub(super) fn set_ready(self, memory: &Memory, misses_calls: bool) -> Result<()> {
        memory.write(field!(self, status.misses_calls), &[misses_calls.into()])?;
        memory.write(field!(self, status.is_ready), &[1])
    }
}
