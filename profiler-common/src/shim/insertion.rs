//! What memprofd and a sampler that it has inserted into a running process share.
//!
//! memprofd writes here through `/proc/PID/mem`, and only a write of one byte is sure to arrive in
//! one piece. So it first writes what nothing reads yet, and then one byte that makes it count.

use core::ffi::CStr;
use core::mem::transmute;

use super::MAX_WRAPPERS;
use super::specs::Signature;

/// The name of the memfd from which the sampler is mapped.
pub const FILE_NAME: &CStr = c"memprofd-sampler";

/// It changes with anything in this file.
pub const VERSION: u64 = 1;

/// The sampler's data follows its code and has this size. Then comes the [`Control`], at the start
/// of its zeroed memory.
pub const DATA_BYTES: u64 = 16 << 10;

pub const ENTRY_POINTS_SYMBOL: &str = "memprofd_entry_points";

/// Entry points that save a jump, for the first two functions. The first is for a [`Body::Malloc`],
/// and the second for a function that frees its first argument.
pub const QUICK_ENTRY_SYMBOLS: [&str; 2] = ["memprofd_malloc", "memprofd_free"];

/// The mean bytes between samples for `attach --insert`. A leak of 100 KB a second then gives about
/// 200 samples in a minute.
pub const INTERVAL: u64 = 32 << 10;

/// Marks the address of a block that has turned out to be free, though no wrapper saw that.
pub const MISSED_FREE: u64 = 1 << 62;

pub const MAX_PATCHES: usize = 1 << 14;

/// The sampler has atomics for `Word` and `Byte`, and memprofd plain numbers.
#[repr(C)]
pub struct Control<Word, Byte> {
    pub setup: Setup<Word>,
    pub status: Status<Word>,
    /// Each is a packed [`Function`].
    pub functions: [[Word; 4]; MAX_WRAPPERS],
    /// Patches are only ever added.
    pub patches: [Patch<Word>; MAX_PATCHES],
    /// Not 0 for each patch that is complete. The last one stays 0.
    pub is_queued: [Byte; MAX_PATCHES + 1],
}

/// memprofd writes this before the sampler first runs.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Setup<Word> {
    pub version: Word,
    pub function_count: Word,
    pub main_stack_top: Word,
    /// How many files at the head of the loader's list came with the program's start.
    pub files_of_start: Word,
    /// The mutex that glibc holds throughout `dlopen` and `dlclose`, or 0.
    pub loader_lock: Word,
    /// The functions for that mutex. They are 0 in a program that cannot start threads.
    pub try_lock: Word,
    pub unlock: Word,
}

#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Status<Word> {
    /// memprofd sets this once every call that can be led to the sampler is.
    pub is_ready: Word,
    /// memprofd sets this if the program has a function that gets no wrapper.
    pub misses_calls: Word,
    /// How many patches the sampler has been through.
    pub patched: Word,
    /// How many of those were of a page that could not be made writable.
    pub failed: Word,
    /// The id of the process while one of its threads applies patches, and otherwise 0.
    pub patcher: Word,
    /// How many sampled blocks were found to be free only when their address came again.
    pub missed_frees: Word,
}

/// Asks the sampler to replace an aligned word, if that still has its old value.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
#[repr(C)]
pub struct Patch<Word> {
    /// With 0, the patch only waits for the loader's lock.
    pub address: Word,
    pub old: Word,
    pub new: Word,
    /// That of the page, in case it is not writable.
    pub protection: Word,
    /// The file's dynamic section, if the file can be unloaded. The patch then needs the loader's lock.
    pub unloadable: Word,
}

/// The code that a wrapper runs.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(u16)]
pub enum Body {
    /// The one that suits any function with its signature.
    General,
    /// These three are for functions that call no other wrapper, with the arguments of their namesakes.
    Malloc,
    Calloc,
    Realloc,
    /// These two are for `operator new`, whose exception could not unwind a frame of the sampler.
    New,
    AlignedNew,
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct Function {
    pub target: u64,
    /// The entry point with the function's index, or a quick one.
    pub entry: u64,
    /// For `operator new`, the same allocator's `malloc` or `memalign`.
    pub substitute: u64,
    pub signature: Signature,
    pub body: Body,
}

impl Function {
    pub fn pack(self) -> [u64; 4] {
        // SAFETY: it has no padding.
        unsafe { transmute(self) }
    }

    /// # Safety
    /// The words must come from [`Self::pack`].
    pub unsafe fn unpack(words: [u64; 4]) -> Self {
        // SAFETY: the caller's promise.
        unsafe { transmute(words) }
    }
}
