//! Reads what the kernel has put on the stack of a new program.

use core::arch::asm;
use core::ffi::CStr;

use crate::loader;
use crate::thread::stack_pointer;

const AT_SECURE: usize = 23;

/// The list of the variables. The arguments lie before it, and the auxiliary vector after it.
#[derive(Clone, Copy)]
pub struct Environment(*const usize);

impl Environment {
    /// # Safety
    /// Call this in a constructor that precedes the program's code, with its third argument.
    pub unsafe fn at_start(argument: *const usize) -> Option<Self> {
        // musl passes no arguments, but has set its variable by now.
        let list = if loader::is_glibc() { argument } else { current() };
        // A constructor before ours may have moved the list to the heap.
        (list as usize > stack_pointer()).then_some(Self(list))
    }

    fn word(self, index: isize) -> usize {
        // SAFETY: the callers stop at the ends of the lists.
        unsafe { self.0.offset(index).read() }
    }

    /// The address of the count of arguments, at which the stack began.
    pub fn stack_top(self) -> usize {
        let count = (0..).find(|&count| self.word(-2 - count) == count as usize).unwrap_or(0);
        self.0.wrapping_offset(-2 - count) as usize
    }

    /// Gives `None` in a program that has more privilege than whoever has set the variable.
    pub fn trusted(self, name: &str) -> Option<&'static [u8]> {
        let count = (0..).find(|&index| self.word(index) == 0)?;
        // The loader leaves a zero for each variable that it removes.
        let first = (count..).find(|&index| self.word(index) != 0)?;
        let mut auxiliary = (first..).step_by(2).take_while(|&index| self.word(index) != 0);
        if auxiliary.any(|index| self.word(index) == AT_SECURE && self.word(index + 1) != 0) {
            return None;
        }
        // SAFETY: it is such a list.
        unsafe { variable(self.0, name) }
    }
}

/// The C library's list of variables, or null.
pub fn current() -> *const usize {
    let list: *const *const usize;
    // SAFETY: it is null, or the address of that variable.
    unsafe {
        asm!(".weak __environ", "mov {}, [rip + __environ@GOTPCREL]", out(reg) list, options(pure, readonly, nostack));
        list.as_ref().copied().unwrap_or_default()
    }
}

/// # Safety
/// `list` must hold the addresses of strings, and then a 0.
pub unsafe fn variable(list: *const usize, name: &str) -> Option<&'static [u8]> {
    // SAFETY: the caller's promise.
    unsafe {
        let entries = (0..).map(|index| list.add(index).read()).take_while(|&it| it != 0);
        let mut entries = entries.map(|it| CStr::from_ptr(it as *const _).to_bytes());
        entries.find_map(|it| it.strip_prefix(name.as_bytes())?.strip_prefix(b"="))
    }
}
