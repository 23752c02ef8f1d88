//! Finds CPython in the process, and starts a walk of the running thread's Python frames.
//!
//! The reads are plain loads. They are safe because the interpreter keeps a thread's frames linked
//! and alive whenever it allocates, as its own `tracemalloc` needs, and only that thread changes them.

pub mod last;
pub mod sample;

use core::mem::transmute;
use core::sync::atomic::AtomicUsize;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use crate::loader::File;
use crate::python::{self, Frame, LAYOUTS, Layout, Memory, Top, View, Walk};
use crate::thread::{Thread, stack_pointer, thread_pointer};
use crate::unwind::modules::Module;
use crate::unwind::stack;

#[derive(Clone, Copy)]
pub struct Interpreter {
    pub layout: Layout,
    /// The start and the end of its file's code.
    code: [usize; 2],
    runtime: usize,
    /// `PyGILState_GetThisThreadState`, which only reads a pthread key, and needs no GIL.
    get_state: usize,
    /// `PyMem_GetAllocator`, or 0 after 3.11. There it only copies a variable, and later it takes a lock.
    get_allocator: usize,
}

/// A library may be unloaded and loaded again.
const MAX_FOUND: usize = 16;

/// An entry is written once.
static mut FOUND: [Option<Interpreter>; MAX_FOUND] = [None; MAX_FOUND];
static FOUND_COUNT: AtomicUsize = AtomicUsize::new(0);
/// An index into those, plus one.
static CURRENT: AtomicUsize = AtomicUsize::new(0);

#[inline(always)]
pub fn was_ever_found() -> bool {
    FOUND_COUNT.load(Relaxed) != 0
}

/// Use it only if the thread has a frame in its code, since it may have been unloaded.
#[inline(always)]
pub fn current() -> Option<&'static Interpreter> {
    let index = CURRENT.load(Acquire).wrapping_sub(1);
    let entry = (index < MAX_FOUND)
        .then(|| (&raw const FOUND).cast::<Option<Interpreter>>().wrapping_add(index))?;
    // SAFETY: the entry was written before the index.
    unsafe { &*entry }.as_ref()
}

/// The unwinder calls this for each address that is new since code was last unloaded.
pub fn note_code(address: usize, module: Option<&Module>) {
    let found = module.and_then(|it| Interpreter::of(it.file?, it));
    match (found, current()) {
        (Some(new), Some(old)) if (new.get_state, new.layout) == (old.get_state, old.layout) => {}
        (Some(new), _) => {
            CURRENT.store(0, Relaxed);
            if let index @ ..MAX_FOUND = FOUND_COUNT.fetch_add(1, Relaxed) {
                // SAFETY: no other thread has this index.
                unsafe { FOUND[index] = Some(new) };
                CURRENT.store(index + 1, Release);
            }
        }
        (None, Some(old)) if old.contains(address) => CURRENT.store(0, Relaxed),
        (None, _) => {}
    }
}

impl Interpreter {
    fn of(file: &File, module: &Module) -> Option<Self> {
        let address = |name: &str| file.address_of(file.definitions(&[name]).next()?);
        let get_state = address("PyGILState_GetThisThreadState")?;
        let (version, code_type) = (address("Py_Version")?, address("PyCode_Type")?);
        // SAFETY: those are a word, and a type object, which is larger than this.
        let index = unsafe { Layout::find(*(version as *const u64), &*(code_type as *const _)) }?;
        let (layout, code) = (*LAYOUTS.get(index)?, module.code());
        Some(Self {
            layout,
            code: [code.start, code.end],
            runtime: address("_PyRuntime")?,
            get_state,
            get_allocator: address("PyMem_GetAllocator")
                .filter(|_| layout.minor_version == 11)
                .unwrap_or(0),
        })
    }

    #[inline(always)]
    pub fn contains(&self, address: usize) -> bool {
        (self.code[0]..self.code[1]).contains(&address)
    }

    /// # Safety
    /// The thread must have a frame in the interpreter's code.
    #[inline(always)]
    pub unsafe fn walk(&self, thread: &Thread) -> Option<Walk> {
        // SAFETY: the file is loaded, and that is the function's type.
        let state = unsafe { transmute::<usize, extern "C" fn() -> u64>(self.get_state) }();
        // The thread that shuts Python down frees the other threads' states, but not their frames.
        let is_state_alive = || {
            let finalizing = (self.runtime + usize::from(self.layout.finalizing)) as *const u64;
            // SAFETY: it is a field of that variable.
            [0, state].contains(&unsafe { finalizing.read_volatile() })
        };
        let is_on_stack = |address: u64| {
            let (address, own) = (address as usize, stack::of(thread));
            own.contains(&address) && address > stack_pointer() && is_state_alive()
        };
        let own = [state, thread_pointer() as u64];
        let top =
            is_state_alive().then(|| Top::read(&mut Own, &self.layout, own, is_on_stack))??;
        is_state_alive().then(|| Walk::new(&mut Own, top))
    }

    /// Whether it is known that no code object can be made without a call of `malloc`.
    ///
    /// # Safety
    /// As for [`Self::walk`].
    #[inline(always)]
    unsafe fn makes_code_by_malloc(&self) -> bool {
        const RAW_DOMAIN: i32 = 0;
        const OBJECT_DOMAIN: i32 = 2;
        let malloc_of = |domain| {
            // A context, and then the four functions.
            let mut allocator = [0; 5];
            // SAFETY: the file is loaded, and that is the function's type.
            let get = unsafe {
                transmute::<usize, extern "C" fn(i32, &mut [usize; 5])>(self.get_allocator)
            };
            get(domain, &mut allocator);
            allocator[1]
        };
        self.get_allocator != 0 && malloc_of(OBJECT_DOMAIN) == malloc_of(RAW_DOMAIN)
    }

    /// Gives `None` for a frame that is not shown.
    #[inline(always)]
    fn word_of(&self, frame: &Frame) -> Option<u64> {
        let id = python::identify(&mut Own, &self.layout, frame.code)?;
        python::frame_word(id, python::bytecode(&mut Own, &self.layout, frame)?, frame.instruction)
    }
}

/// The memory that a thread's own frames lead to.
pub struct Own;

impl Memory for Own {
    #[inline(always)]
    fn view(&mut self, address: u64, _: u8) -> Option<View<'_>> {
        // SAFETY: see the top of this file.
        (address != 0 && address.is_multiple_of(8))
            .then(|| unsafe { View::new(address as *const u64) })
    }
}
