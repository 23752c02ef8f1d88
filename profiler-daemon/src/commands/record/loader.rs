//! Follows the dynamic loader's system calls, to hold a process when it has mapped a library and
//! before any of that library has run.

use profiler_capture::arch::ptrace;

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
    libc::SYS_openat,
    libc::SYS_pread64,
    libc::SYS_read,
    libc::SYS_readlinkat,
    libc::SYS_set_tid_address,
    libc::SYS_statx,
    libc::SYS_uname,
    // The loader's warnings, such as for a preload that is missing.
    libc::SYS_writev,
];

/// Enough for a thousand libraries on a long search path. It bounds the cost for a program whose
/// own calls are all among the loader's.
pub const MAX_STOPS: u32 = 100_000;

/// Where no call marks the end, as after `dlopen`. The program's own calls may use these up.
pub const FEW_STOPS: u32 = 4000;

/// Reads the system call at which `thread` has stopped. glibc's loader goes on to
/// `set_robust_list` once it has mapped everything.
pub fn progress(thread: u32) -> Progress {
    let Some((call, [request, tracee, protection], has_returned)) = ptrace::system_call(thread)
    else {
        return Progress::Done;
    };
    let is_executable = protection & libc::PROT_EXEC as u64 != 0;
    match (call, has_returned) {
        (libc::SYS_mmap, true) if is_executable => Progress::Mapped,
        (libc::SYS_mprotect, true) if protection == libc::PROT_READ as u64 => Progress::Protected,
        (libc::SYS_mprotect, true) if is_executable => Progress::Remapped,
        (libc::SYS_munmap, true) => Progress::Unmapped,
        (libc::SYS_mremap, true) => Progress::Remapped,
        (libc::SYS_ptrace, false) => match request as u32 {
            libc::PTRACE_TRACEME => Progress::Tracing(thread),
            libc::PTRACE_ATTACH | libc::PTRACE_SEIZE => Progress::Tracing(tracee as u32),
            _ => Progress::Done,
        },
        _ if LOADER_CALLS.contains(&call) || ptrace::LOADER_CALLS.contains(&call) => {
            Progress::Loading
        }
        _ => Progress::Done,
    }
}
