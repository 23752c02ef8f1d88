//! What a tracer must know of the registers and the system calls of a stopped thread.

use libc::{SYS_access, SYS_arch_prctl, SYS_open, SYS_readlink, SYS_stat, c_long};
use nix::sys::ptrace;
use nix::unistd::Pid;

use super::hazards::{SYS_UPROBE, SYS_URETPROBE};

/// `int3`, which the kernel writes over the first byte of a probed instruction.
pub const BREAKPOINT: u8 = 0xcc;

/// The system calls that are made while libraries load, and that other architectures lack. The last
/// three come from the kernel's probe trampolines, whose calls have the number -1 when they return.
pub const LOADER_CALLS: &[c_long] =
    &[SYS_access, SYS_arch_prctl, SYS_open, SYS_readlink, SYS_stat, SYS_URETPROBE, SYS_UPROBE, -1];

/// The number and the first three arguments of the system call at which `thread` has stopped, and
/// whether the call has returned.
pub fn system_call(thread: u32) -> Option<(c_long, [u64; 3], bool)> {
    let it = ptrace::getregs(Pid::from_raw(thread as i32)).ok()?;
    // The kernel presets the result to ENOSYS on entry.
    let has_returned = it.rax as i64 != -i64::from(libc::ENOSYS);
    Some((it.orig_rax as c_long, [it.rdi, it.rsi, it.rdx], has_returned))
}

/// Rewinds a thread that has trapped on a breakpoint, so that it runs the instruction there.
/// `restore` gets the breakpoint's address, and returns whether it has put the instruction back.
pub fn retry_breakpoint(thread: u32, restore: impl FnOnce(u64) -> bool) -> bool {
    let thread = Pid::from_raw(thread as i32);
    ptrace::getregs(thread).is_ok_and(|mut registers| {
        registers.rip = registers.rip.wrapping_sub(1);
        restore(registers.rip) && ptrace::setregs(thread, registers).is_ok()
    })
}
