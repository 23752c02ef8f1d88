//! Finds out which ways of probing this kernel makes dangerous for a target.
//!
//! A process can get a seccomp filter or a shadow stack at any time, so each answer holds for all.

use std::fs;

use nix::errno::Errno;
use nix::sys::wait::{WaitStatus, waitpid};
use nix::unistd::{ForkResult, fork};
use procfs::KernelVersion;

use super::btf;
use crate::allocators::Hazards;

const URETPROBE: libc::c_long = 335;
const UPROBE: libc::c_long = 336;

/// The exit status of a child that got `SIGILL`. No errno is as large.
const ILLEGAL: i32 = 255;

pub fn hazards() -> Hazards {
    let version = KernelVersion::current().map_or((0, 0), |it| (it.major, it.minor));
    let processors = fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
    let has_shadow_stacks = processors.contains(" user_shstk");
    // Distributions backport this system call, so the version alone does not tell.
    let returns_by_system_call = version >= (6, 11) || btf::mentions("sys_uretprobe");
    // The kernel answers the call with `SIGILL`, since it does not come from a probe.
    let is_exempt = || outcome_in_child(URETPROBE, true) == Some(ILLEGAL);
    // Kernels that rewrite a 5-byte nop answer ENXIO, and those that take a 10-byte one EPROTO.
    let uprobe_call = outcome_in_child(UPROBE, false);
    Hazards {
        return_probes: (returns_by_system_call && !is_exempt())
            || (has_shadow_stacks && version < (6, 11)),
        calls: has_shadow_stacks && version < (7, 2),
        five_byte_nops: matches!(uprobe_call, Some(libc::ENXIO | ILLEGAL)),
        ten_byte_nops: uprobe_call != Some(libc::EPROTO),
    }
}

/// Makes a system call in a child, and gives its errno or [`ILLEGAL`]. With `is_filtered`, the child
/// has a seccomp filter that fails the call.
fn outcome_in_child(call: libc::c_long, is_filtered: bool) -> Option<i32> {
    extern "C" fn exit_as_illegal(_signal: i32) {
        // SAFETY: the call takes no pointers.
        unsafe { libc::_exit(ILLEGAL) }
    }
    let step = |code: u32, k, jf| libc::sock_filter { code: code as u16, jt: 0, jf, k };
    let mut filter = [
        step(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, 0, 0),
        step(libc::BPF_JMP | libc::BPF_JEQ, call as u32, 1),
        step(libc::BPF_RET, libc::SECCOMP_RET_ERRNO | libc::EPERM as u32, 0),
        step(libc::BPF_RET, libc::SECCOMP_RET_ALLOW, 0),
    ];
    let program = libc::sock_fprog { len: filter.len() as u16, filter: filter.as_mut_ptr() };
    // SAFETY: the child makes only system calls, with pointers that are valid in it.
    unsafe {
        match fork().ok()? {
            ForkResult::Child => {
                libc::signal(libc::SIGILL, exit_as_illegal as *const () as libc::sighandler_t);
                libc::prctl(libc::PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0);
                let mode = libc::SECCOMP_MODE_FILTER;
                if !is_filtered || libc::prctl(libc::PR_SET_SECCOMP, mode, &raw const program) == 0
                {
                    libc::syscall(call);
                }
                libc::_exit(Errno::last_raw())
            }
            ForkResult::Parent { child } => match waitpid(child, None) {
                Ok(WaitStatus::Exited(_, status)) => Some(status),
                _ => None,
            },
        }
    }
}
