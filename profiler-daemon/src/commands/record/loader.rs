//! Follows the dynamic loader's system calls, to hold a process when it has mapped a library and
//! before any of that library has run.

use nix::sys::ptrace;
use nix::unistd::Pid;

pub enum Progress {
    Loading,
    /// It has just mapped code.
    Mapped,
    /// It has just made memory read-only.
    Protected,
    /// It has just moved memory or made it executable, as for a copy of its code.
    Remapped,
    /// It has just unmapped memory, perhaps a library.
    Unmapped,
    /// It is about to trace this thread, or to ask for a tracer of its own.
    Tracing(u32),
    Done,
}

/// What glibc's and musl's loaders call until every library is mapped.
const LOADER_CALLS: &[libc::c_long] = &[
    libc::SYS_access,
    libc::SYS_arch_prctl,
    libc::SYS_brk,
    libc::SYS_close,
    libc::SYS_execve,
    libc::SYS_execveat,
    libc::SYS_faccessat,
    libc::SYS_faccessat2,
    libc::SYS_fcntl,
    libc::SYS_fstat,
    libc::SYS_getcwd,
    libc::SYS_getpid,
    libc::SYS_getrandom,
    libc::SYS_lseek,
    libc::SYS_mmap,
    libc::SYS_mprotect,
    libc::SYS_mremap,
    libc::SYS_munmap,
    libc::SYS_newfstatat,
    libc::SYS_open,
    libc::SYS_openat,
    libc::SYS_pread64,
    libc::SYS_read,
    libc::SYS_readlink,
    libc::SYS_readlinkat,
    libc::SYS_set_tid_address,
    libc::SYS_stat,
    libc::SYS_statx,
    libc::SYS_uname,
    // The loader's warnings, such as for a preload that is missing.
    libc::SYS_writev,
    // The kernel's own, for probes. They return as -1.
    335,
    336,
    -1,
];

/// Enough for a thousand libraries on a long search path. It bounds the cost for a program whose
/// own calls are all among the loader's.
pub const MAX_STOPS: u32 = 100_000;

/// Where no call marks the end, as after `dlopen`. The program's own calls may use these up.
pub const FEW_STOPS: u32 = 4000;

/// Reads the system call at which `thread` has stopped. glibc's loader goes on to
/// `set_robust_list` once it has mapped everything.
pub fn progress(thread: u32) -> Progress {
    let Ok(registers) = ptrace::getregs(Pid::from_raw(thread as i32)) else {
        return Progress::Done;
    };
    let call = registers.orig_rax as libc::c_long;
    let has_returned = registers.rax as i64 != -i64::from(libc::ENOSYS);
    match call {
        libc::SYS_mmap if has_returned && registers.rdx & libc::PROT_EXEC as u64 != 0 => {
            Progress::Mapped
        }
        libc::SYS_mprotect if has_returned && registers.rdx == libc::PROT_READ as u64 => {
            Progress::Protected
        }
        libc::SYS_mprotect if has_returned && registers.rdx & libc::PROT_EXEC as u64 != 0 => {
            Progress::Remapped
        }
        libc::SYS_munmap if has_returned => Progress::Unmapped,
        libc::SYS_mremap if has_returned => Progress::Remapped,
        libc::SYS_ptrace if !has_returned => match registers.rdi as u32 {
            libc::PTRACE_TRACEME => Progress::Tracing(thread),
            libc::PTRACE_ATTACH | libc::PTRACE_SEIZE => Progress::Tracing(registers.rsi as u32),
            _ => Progress::Done,
        },
        _ if LOADER_CALLS.contains(&call) => Progress::Loading,
        _ => Progress::Done,
    }
}
