//! Finds the loaded file that holds an address, without taking the loader's locks.

use core::mem::transmute;
use core::ops::Range;
use core::slice;
use core::sync::atomic::AtomicUsize;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use crate::loader::{self, File};
use crate::segments::{self, PF_R, PF_W, PF_X, PT_GNU_EH_FRAME, PT_LOAD, Segment};
use crate::{inserted, sys};

/// Further files of the program's start are looked up as if they had been loaded later.
const MAX_PERMANENT: usize = 256;

/// A list that another thread is changing may seem to have no end.
const MAX_FILES: usize = 4096;

#[derive(Clone, Copy)]
pub struct Module {
    pub bias: usize,
    /// The loader has no entry for an inserted sampler.
    pub file: Option<&'static File>,
    segments: &'static [Segment],
    /// The files of the program's start are never unloaded.
    pub is_permanent: bool,
}

/// Each with the start and the end of its code.
static mut PERMANENT: [Option<([usize; 2], Module)>; MAX_PERMANENT] = [None; MAX_PERMANENT];
static PERMANENT_COUNT: AtomicUsize = AtomicUsize::new(0);

/// glibc has `_dl_find_object` from 2.35 on.
static FIND_OBJECT: AtomicUsize = AtomicUsize::new(0);

/// `struct dl_find_object`.
#[repr(C)]
struct FoundObject {
    flags: u64,
    start: usize,
    end: usize,
    file: Option<&'static File>,
    rest: [usize; 8],
}

/// # Safety
/// It may run only once, and in the preloaded shim before any file is loaded by `dlopen`.
pub unsafe fn note_permanent() {
    let modules = loader::files_of_start().filter_map(|file| Module::of(file, true));
    for (index, module) in (0..MAX_PERMANENT).zip(modules) {
        let Range { start, end } = module.code();
        // SAFETY: nothing reads this entry yet.
        unsafe { PERMANENT[index] = Some(([start, end], module)) };
        PERMANENT_COUNT.store(index + 1, Release);
    }
    let find_object = loader::files_of_start().find_map(|it| it.function("_dl_find_object", None));
    FIND_OBJECT.store(find_object.unwrap_or(0), Relaxed);
}

/// The file whose code holds `address`. It stays loaded while a frame of the thread is in it.
pub fn find(address: usize) -> Option<Module> {
    // The loader does not know of an inserted sampler.
    if inserted::IS_BUILT && loader::own_code().contains(&address) {
        let (bias, segments) = (loader::own_code().start, segments::own());
        return Some(Module { bias, file: None, segments, is_permanent: true });
    }
    let count = PERMANENT_COUNT.load(Acquire).min(MAX_PERMANENT);
    // SAFETY: these no longer change.
    let mut permanent = (0..count).filter_map(|index| unsafe { PERMANENT[index] });
    let found = permanent.find(|&([start, end], _)| (start..end).contains(&address));
    found.map(|it| it.1).or_else(|| match FIND_OBJECT.load(Relaxed) {
        0 => search_list(address, count),
        function => ask_loader(function, address),
    })
}

fn ask_loader(function: usize, address: usize) -> Option<Module> {
    // SAFETY: that is its type, and it is safe to call even in a signal handler.
    let find =
        unsafe { transmute::<usize, extern "C" fn(usize, &mut FoundObject) -> i32>(function) };
    let mut found = FoundObject { flags: 0, start: 0, end: 0, file: None, rest: [0; 8] };
    let file = (find(address, &mut found) == 0).then_some(found.file)??;
    // SAFETY: a library's mapping begins with its headers.
    let segments = unsafe { segments::at(found.start, file, sys::is_readable) }?;
    Some(Module { bias: file.bias, file: Some(file), segments, is_permanent: false })
}

/// Another thread may unload a file meanwhile, so only the likeliest one is looked into.
fn search_list(address: usize, permanent: usize) -> Option<Module> {
    let later = loader::readable_files().take(MAX_FILES).skip(permanent);
    let file = later.filter(|it| it.bias <= address).max_by_key(|it| it.bias)?;
    let is_plausible = file.dynamic as usize > address && sys::is_readable(file.bias);
    // SAFETY: the page can be read.
    let segments =
        is_plausible.then(|| unsafe { segments::at(file.bias, file, sys::is_readable) })??;
    let module = Module { bias: file.bias, file: Some(file), segments, is_permanent: false };
    module.code().contains(&address).then_some(module)
}

impl Module {
    pub fn of(file: &'static File, is_permanent: bool) -> Option<Self> {
        Some(Self {
            bias: file.bias,
            file: Some(file),
            segments: segments::of(file)?,
            is_permanent,
        })
    }

    fn loaded(&self, flags: u32) -> impl Iterator<Item = Range<usize>> {
        let is_wanted = move |it: &&Segment| it.kind == PT_LOAD && it.flags & flags == flags;
        self.segments.iter().filter(is_wanted).map(|it| it.addresses(self.bias))
    }

    pub fn code(&self) -> Range<usize> {
        self.loaded(PF_X).reduce(|first, last| first.start..last.end).unwrap_or(0..0)
    }

    /// The bytes from `address` to the end of its segment.
    pub fn bytes_from(&self, address: usize) -> Option<&'static [u8]> {
        let end = self.loaded(PF_R).find(|it| it.contains(&address))?.end;
        // SAFETY: the loader has mapped them.
        Some(unsafe { slice::from_raw_parts(address as *const u8, end - address) })
    }

    /// The segments that can only be read, or read and run.
    pub fn constants(&self) -> impl Iterator<Item = &'static [u8]> {
        let is_constant = |it: &Range<usize>| self.loaded(PF_W).all(|written| written != *it);
        let segments = self.loaded(PF_R).filter(is_constant);
        segments.filter_map(|it| self.bytes_from(it.start))
    }

    /// The address of its `.eh_frame_hdr`.
    pub fn unwind_index(&self) -> Option<usize> {
        let segment = self.segments.iter().find(|it| it.kind == PT_GNU_EH_FRAME)?;
        Some(segment.addresses(self.bias).start)
    }
}
