//! Tells an allocator's own frames from the program's.

use profiler_common::event::SavedRegisters;
use profiler_profile::file::FileId;
use rustc_hash::FxHashMap;

use crate::arch;
use crate::event::AboutFile;
use crate::unwind::{AddressSpace, Code};

/// Whose code has made a call.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Caller {
    Program,
    CLibrary,
    /// The shared library of another allocator.
    Allocator,
}

#[derive(Default)]
pub(super) struct AllocatorFrames {
    exe: FileId,
    shim: Option<FileId>,
    has_inserted_sampler: bool,
    files: FxHashMap<FileId, AboutFile>,
}

impl AllocatorFrames {
    pub fn new(exe: FileId) -> Self {
        Self { exe, ..Self::default() }
    }

    pub fn add(&mut self, about: &AboutFile) {
        self.shim = about.is_shim.then_some(about.id).or(self.shim);
        self.has_inserted_sampler |= about.is_inserted;
        if about.allocator.is_some()
            || !about.allocator_code.is_empty()
            || !about.c_library_code.is_empty()
        {
            self.files.insert(about.id, about.clone());
        }
    }

    pub fn remove(&mut self, file: FileId) {
        self.files.remove(&file);
    }

    /// Whether all of a file's code works for its allocator.
    fn is_allocator_library(&self, file: FileId) -> bool {
        file != self.exe && self.files.get(&file).is_some_and(|it| it.allocator.is_some())
    }

    pub fn caller_at(&self, space: &AddressSpace, return_address: u64) -> Caller {
        let Code::File { module, offset } = space.code_at(return_address.wrapping_sub(1)) else {
            return Caller::Program;
        };
        let file = space.modules()[module as usize].file.as_ref();
        match file.and_then(|file| self.files.get(&file.id)) {
            Some(it) if it.c_library_code.iter().any(|code| code.contains(&offset)) => {
                Caller::CLibrary
            }
            Some(it) if self.is_allocator_library(it.id) => Caller::Allocator,
            _ => Caller::Program,
        }
    }

    /// A USDT probe is inside the allocator. Tells how many frames lie below the program's call.
    pub fn below_call(&self, space: &AddressSpace, stack: &[u32]) -> usize {
        let places = stack.iter().map_while(|&location| space.place_of(location));
        let Some((file, _)) = places.clone().next() else { return 0 };
        let offsets = Vec::from_iter(places.take_while(|it| it.0 == file).map(|it| it.1));
        let code = self.files.get(&file).map_or(&[][..], |it| &it.allocator_code);
        let is_inside = |offset: &u64| code.iter().any(|range| range.contains(offset));
        let inside = match self.is_allocator_library(file) {
            true => offsets.len(),
            false => offsets.iter().rposition(is_inside).map_or(0, |last| last + 1),
        };
        inside.min(stack.len() - 1)
    }

    /// Whether an allocator or the C library made the call, as for an arena or a thread's stack.
    pub fn is_library_call(&self, space: &AddressSpace, stack: &[u32]) -> bool {
        let leaf = stack.first().and_then(|&leaf| space.place_of(leaf));
        leaf.is_some_and(|(file, _)| self.is_allocator_library(file))
    }

    /// A compiler may load the address of `malloc` into a register before a loop that never ends. Those
    /// calls then pass an inserted sampler by, and no other code has a reason to hold that address.
    pub fn has_stale_address(&self, space: &AddressSpace, registers: &SavedRegisters) -> bool {
        let is_function = |address| {
            let Code::File { module, offset } = space.code_at(address) else { return false };
            let file = space.modules()[module as usize].file.as_ref();
            let about = file.and_then(|it| self.files.get(&it.id)).filter(|it| it.id != self.exe);
            about.is_some_and(|it| it.busiest_functions.contains(&offset))
        };
        self.has_inserted_sampler && arch::callee_saved(registers).into_iter().any(is_function)
    }

    pub fn is_in_shim(&self, space: &AddressSpace, address: u64) -> bool {
        let Code::File { module, .. } = space.code_at(address) else { return false };
        space.modules()[module as usize].file.as_ref().is_some_and(|it| Some(it.id) == self.shim)
    }

    #[inline]
    pub fn remove_shim(&self, space: &AddressSpace, stack: &mut Vec<u32>) {
        if self.shim.is_some() && stack.len() > 1 {
            stack.retain(|&location| space.place_of(location).map(|it| it.0) != self.shim);
        }
    }
}
