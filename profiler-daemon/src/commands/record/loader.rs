//! Follows the dynamic loader's system calls, so that a process is in a ptrace stop after it has
//! mapped a library and before any code of that library runs.

use profiler_capture::arch::ptrace;

pub enum Progress {
    Loading,
    /// The thread has just mapped code.
    Mapped,
    /// The thread has just made memory read-only.
    Protected,
    /// The thread has just moved memory or made it executable, perhaps for a copy of its code.
    Remapped,
    /// The thread has just unmapped memory, perhaps a library.
    Unmapped,
    /// The thread is about to call `ptrace` so that the given thread, which may be itself, is
    /// traced.
    Tracing(u32),
    Done,
}

/// The system calls that the loaders of glibc and musl make until every library is mapped, apart
/// from those in [`ptrace::LOADER_CALLS`].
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
    // The loader prints warnings, such as for a missing preload.
    libc::SYS_writev,
];

/// The most ptrace stops after an exec, which is enough for a thousand libraries on a long search
/// path. It bounds the cost for a program that makes only the same system calls as the loader.
pub const MAX_STOPS: u32 = 100_000;

/// The limit when no system call marks the end of loading, as after `dlopen`. It is lower because
/// the program's own calls may use it up.
pub const FEW_STOPS: u32 = 4000;

/// Classifies the system call at which `thread` has stopped. Any call that a loader does not make
/// ends the loading: glibc calls `set_robust_list` once it has mapped everything.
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
