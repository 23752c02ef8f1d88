//! The `ptrace` calls that stop a command's processes at fork and exec.
//!
//! No tracee depends on its tracer. If memprofd dies, the kernel lets each one continue unharmed.

use std::io;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use nix::sys::ptrace::{self, Options};
use nix::unistd::Pid;
use profiler_capture::process;

pub use profiler_capture::arch::ptrace::retry_breakpoint;

/// Why a thread needs attention.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stop {
    /// The thread has ended, with this exit status as a shell would report it.
    Ended(u8),
    Execed,
    /// It is about to end, and its memory is still there.
    Exiting,
    /// At the entry or the exit of a system call.
    Syscall,
    /// A signal is about to be delivered.
    Signal(i32),
    /// Job control has stopped it.
    Suspended,
    /// It has started this thread or process, which has a first stop of its own.
    Started(u32),
    /// It is new, or job control has continued it.
    Other,
}

pub fn seize(pid: u32) -> Result<()> {
    // Threads are followed because any of them may fork.
    let options = Options::PTRACE_O_TRACEEXEC
        | Options::PTRACE_O_TRACEEXIT
        | Options::PTRACE_O_TRACEFORK
        | Options::PTRACE_O_TRACEVFORK
        | Options::PTRACE_O_TRACECLONE
        | Options::PTRACE_O_TRACESYSGOOD;
    ptrace::seize(Pid::from_raw(pid as i32), options).context(
        "cannot trace the command with ptrace; leave any debugger and allow ptrace, or use `memprofd attach`",
    )
}

/// Gives the next thread that needs attention, if there is one.
pub fn try_wait() -> io::Result<Option<(u32, Stop)>> {
    // Only peek at the stop. If we consumed it and were then killed, its signal would be lost.
    let info = match wait_for(libc::P_ALL, 0, libc::WNOWAIT | libc::WNOHANG) {
        Err(error) if error.raw_os_error() == Some(libc::ECHILD) => return Ok(None),
        info => info?,
    };
    let (thread, stop) = read_stop(&info);
    if matches!(stop, Stop::Ended(_) | Stop::Execed) {
        // These must be consumed. When a thread other than the first has called `exec`, the kernel
        // refuses ptrace requests until then.
        wait_for(libc::P_PID, thread, libc::WNOHANG)?;
    }
    Ok((thread != 0).then_some((thread, stop)))
}

/// Whether a thread is still ours to wait for.
pub fn is_traced(thread: u32) -> bool {
    wait_for(libc::P_PID, thread, libc::WNOWAIT | libc::WNOHANG).is_ok()
}

/// The thread id is 0 if no thread has stopped.
fn read_stop(info: &libc::siginfo_t) -> (u32, Stop) {
    // SAFETY: `waitid` has filled these fields.
    let (thread, status) = unsafe { (info.si_pid() as u32, info.si_status()) };
    let (signal, event) = (status & 0xff, status >> 8);
    let stop = match (info.si_code, event) {
        (libc::CLD_EXITED, _) => Stop::Ended(status as u8),
        (libc::CLD_KILLED | libc::CLD_DUMPED, _) => Stop::Ended(128 + signal as u8),
        (_, 0) if signal == libc::SIGTRAP | 0x80 => Stop::Syscall,
        (_, 0) => Stop::Signal(signal),
        (_, libc::PTRACE_EVENT_EXEC) => Stop::Execed,
        (_, libc::PTRACE_EVENT_EXIT) => Stop::Exiting,
        (_, libc::PTRACE_EVENT_FORK | libc::PTRACE_EVENT_VFORK | libc::PTRACE_EVENT_CLONE) => {
            let child = ptrace::getevent(Pid::from_raw(thread as i32));
            child.map_or(Stop::Other, |child| Stop::Started(child as u32))
        }
        (_, libc::PTRACE_EVENT_STOP) if signal != libc::SIGTRAP => Stop::Suspended,
        _ => Stop::Other,
    };
    (thread, stop)
}

fn wait_for(kind: libc::idtype_t, id: u32, flags: i32) -> io::Result<libc::siginfo_t> {
    let flags = flags | libc::WEXITED | libc::__WALL | libc::__WNOTHREAD;
    // SAFETY: zeros are a valid `siginfo_t`, and the call is given room for one.
    unsafe {
        let mut info = std::mem::zeroed();
        match libc::waitid(kind, id, &mut info, flags) {
            0 => Ok(info),
            _ => Err(io::Error::last_os_error()),
        }
    }
}

/// Resumes a thread from `stop` as if it were not traced. With `to_syscall`, it stops again at its
/// next system call.
pub fn proceed(thread: u32, stop: Stop, to_syscall: bool) {
    let request = match stop {
        Stop::Ended(_) => return,
        Stop::Suspended => libc::PTRACE_LISTEN,
        _ if to_syscall => libc::PTRACE_SYSCALL,
        _ => libc::PTRACE_CONT,
    };
    restart(thread, stop, request);
}

/// Stops tracing a thread that has stopped.
pub fn detach(thread: u32, stop: Stop) {
    restart(thread, stop, libc::PTRACE_DETACH);
}

/// Resumes a thread, and delivers the signal that it stopped for, if any.
fn restart(thread: u32, stop: Stop, request: libc::c_uint) {
    let signal = if let Stop::Signal(signal) = stop { signal } else { 0 };
    // nix cannot pass real-time signals. A failure means that the thread has been killed.
    // SAFETY: the requests that restart a thread take no pointers.
    unsafe { libc::ptrace(request, thread, 0usize, signal as usize) };
}

/// Stops a thread that may be running. Returns `None` if we do not trace it, if it is ending, or if
/// it does not stop soon, as when it waits for the child of a `vfork`.
pub fn interrupt(thread: u32) -> Option<Stop> {
    ptrace::interrupt(Pid::from_raw(thread as i32)).ok()?;
    let deadline = Instant::now() + Duration::from_secs(2);
    while Instant::now() < deadline {
        match read_stop(&wait_for(libc::P_PID, thread, libc::WNOWAIT | libc::WNOHANG).ok()?) {
            (0, _) => std::thread::sleep(Duration::from_micros(200)),
            (_, Stop::Ended(_)) => return None,
            (_, stop) => return Some(stop),
        }
    }
    None
}

/// Whether a child runs in its parent's memory, as after `vfork`.
pub fn shares_memory(parent: u32, child: u32) -> bool {
    const KCMP_VM: i32 = 1;
    let parent = process::live_thread(parent);
    // SAFETY: this comparison takes no pointers.
    unsafe { libc::syscall(libc::SYS_kcmp, parent, child, KCMP_VM, 0usize, 0usize) == 0 }
}

/// Whether the signal that a thread has stopped for comes from the kernel, not from a process.
pub fn is_kernels_signal(thread: u32) -> bool {
    ptrace::getsiginfo(Pid::from_raw(thread as i32))
        .is_ok_and(|info| info.si_code == libc::SI_KERNEL)
}
