//! The real allocator, from which placed blocks come.

use core::mem::transmute;
use core::sync::atomic::Ordering::Relaxed;
use core::sync::atomic::{AtomicBool, AtomicUsize};

use crate::c::pass_on;
use crate::loader::{self, File};
use crate::next::{Function, NAMES, NEXT};
use crate::rebind::is_self_contained;
use crate::sys::PAGE_BYTES;

/// jemalloc, tcmalloc, mimalloc and musl give a larger block whole pages.
const MAX_SHARING_BYTES: usize = 256 << 10;

static USABLE_SIZE: AtomicUsize = AtomicUsize::new(0);
static IS_GLIBC: AtomicBool = AtomicBool::new(false);

/// What the program has asked for.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(u8)]
pub enum Call {
    Plain,
    Zeroed,
    Aligned,
    /// The block has contents, or belongs to a certain heap or arena.
    Other,
}

impl Call {
    pub fn allows_placing(self, address: usize) -> bool {
        // Its alignment may be more than a page's.
        self != Self::Other && !(self == Self::Aligned && address.is_multiple_of(2 * PAGE_BYTES))
    }
}

/// For a function whose first argument is the size.
pub fn call_of(function: usize) -> Call {
    let index = NEXT.iter().position(|it| it.load(Relaxed) == function);
    match index.and_then(|index| NAMES.get(index)).map(|it| it.as_bytes()) {
        Some([b'_', b'Z', b'n', _, b'm', b'S', ..]) => Call::Aligned,
        Some([b'_', b'Z', b'n', ..]) => Call::Plain,
        _ => Call::Other,
    }
}

/// Tells whether an aligned block of this allocator can stand for any other, to every function that
/// the shim forwards to.
pub fn adopt(
    allocator: &'static File,
    variable: &dyn Fn(&'static str) -> Option<&'static [u8]>,
) -> bool {
    let is_runtime = |file: &File| {
        [b"libstdc++.so".as_slice(), b"libc++.so", b"libc++abi.so"]
            .iter()
            .any(|it| file.name().starts_with(it))
    };
    let is_known = |name: &&str| {
        let mut having = loader::files().filter(|file| file.defines(&[name]));
        let is_operator = name.starts_with("_Z");
        // An operator in the executable calls whatever it needs through the shim.
        let next = match is_operator {
            true => having.find(|it| !it.is_the_shim() && !it.is_the_executable()),
            false => having.find(|it| !it.is_the_shim()),
        };
        next.is_none_or(|it| core::ptr::eq(it, allocator) || (is_operator && is_runtime(it)))
    };
    let operators = NAMES.iter().filter(|it| it.starts_with("_Z"));
    let mut used = ["malloc", "calloc", "free", "posix_memalign"].iter().chain(operators);
    // Their reports would show the placed blocks' sizes and stacks.
    let is_set = |name| variable(name).is_some_and(|it| !it.is_empty());
    let has_prof = |it: &[u8]| it.split(|&byte| byte == b',').any(|it| it == b"prof:true");
    let checks_heap = is_set("HEAPCHECK")
        || is_set("HEAPPROFILE")
        || variable("MALLOC_CONF").is_some_and(has_prof)
        || allocator.name().windows(5).any(|it| it == b"debug");
    let usable_size = allocator.function("malloc_usable_size", None);
    USABLE_SIZE.store(usable_size.unwrap_or(0), Relaxed);
    IS_GLIBC.store(allocator.defines(&["gnu_get_libc_version"]), Relaxed);
    is_self_contained(allocator) && usable_size.is_some() && !checks_heap && used.all(is_known)
}

pub fn is_glibc() -> bool {
    IS_GLIBC.load(Relaxed)
}

pub fn usable_size(address: usize) -> usize {
    // SAFETY: it is that function, and the block is live.
    unsafe { transmute::<usize, extern "C" fn(usize) -> usize>(USABLE_SIZE.load(Relaxed))(address) }
}

/// Such a block stays where it is. To free it would also raise glibc's threshold for `mmap`.
pub fn has_own_pages(address: usize, usable: usize) -> bool {
    const IS_MMAPPED: usize = 2;
    if is_glibc() {
        // SAFETY: glibc keeps the chunk's size and flags there.
        return unsafe { (address as *const usize).sub(1).read() } & IS_MMAPPED != 0;
    }
    usable > MAX_SHARING_BYTES
}

pub fn take_pages(bytes: usize) -> Option<usize> {
    let (mut address, bytes) = (0usize, bytes.next_multiple_of(PAGE_BYTES));
    let arguments = [&raw mut address as u64, PAGE_BYTES as u64, bytes as u64];
    (pass_on(Function::posix_memalign, arguments) as i32 == 0).then_some(address)
}

pub fn free(address: usize) {
    pass_on(Function::free, [address as u64, 0, 0]);
}
