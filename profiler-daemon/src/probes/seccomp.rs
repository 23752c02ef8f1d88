//! From Linux 6.11, a return probe makes a system call, for which a seccomp allow-list kills the
//! process. Linux 6.14 exempts that call, and so do some kernels in between.

use nix::sys::wait::{WaitStatus, waitpid};
use nix::unistd::{ForkResult, fork};
use procfs::KernelVersion;

const URETPROBE: libc::c_long = 335;

/// True also where it is not sure. A process can get a filter at any time, so this holds for all.
pub fn return_probes_can_kill() -> bool {
    let Ok(KernelVersion { major, minor, .. }) = KernelVersion::current() else { return true };
    ((6, 11)..(6, 14)).contains(&(major, minor)) && !is_exempt()
}

/// Makes the call in a child, under a filter that fails it. Where it gets through, the kernel
/// answers with `SIGILL`, since it did not come from a probe.
fn is_exempt() -> bool {
    extern "C" fn got_through(_signal: i32) {
        // SAFETY: the call takes no pointers.
        unsafe { libc::_exit(0) }
    }
    let step = |code: u32, k, jf| libc::sock_filter { code: code as u16, jt: 0, jf, k };
    let mut filter = [
        step(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, 0, 0),
        step(libc::BPF_JMP | libc::BPF_JEQ, URETPROBE as u32, 1),
        step(libc::BPF_RET, libc::SECCOMP_RET_ERRNO | libc::EPERM as u32, 0),
        step(libc::BPF_RET, libc::SECCOMP_RET_ALLOW, 0),
    ];
    let program = libc::sock_fprog { len: filter.len() as u16, filter: filter.as_mut_ptr() };
    // SAFETY: the child makes only system calls, with pointers that are valid in it.
    unsafe {
        match fork() {
            Ok(ForkResult::Child) => {
                libc::signal(libc::SIGILL, got_through as *const () as libc::sighandler_t);
                libc::prctl(libc::PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0);
                if libc::prctl(libc::PR_SET_SECCOMP, libc::SECCOMP_MODE_FILTER, &raw const program)
                    == 0
                {
                    libc::syscall(URETPROBE);
                }
                libc::_exit(1)
            }
            Ok(ForkResult::Parent { child }) => {
                waitpid(child, None) == Ok(WaitStatus::Exited(child, 0))
            }
            Err(_) => false,
        }
    }
}
