//! Finds out which ways of probing are dangerous for a target on this kernel.
//!
//! A process can install a seccomp filter or a shadow stack at any time, so we assume that every
//! process has both.

use std::fs;

use anyhow::{Result, bail};
use nix::errno::Errno;
use nix::sys::wait::{WaitStatus, waitpid};
use nix::unistd::{ForkResult, fork};
use procfs::KernelVersion;

use super::{PAGE_BYTES, decoder, is_call};

pub(super) const SYS_URETPROBE: libc::c_long = 335;
pub(super) const SYS_UPROBE: libc::c_long = 336;

/// The exit status of a child that got `SIGILL`. No errno is as large.
const ILLEGAL: i32 = 255;

/// The probes that the running kernel cannot set, or cannot set without endangering a target.
#[derive(Clone, Copy, Debug, Default)]
pub struct Hazards {
    /// A return probe makes a system call that a seccomp filter may kill the process for, or it
    /// corrupts a shadow stack.
    pub return_probes: bool,
    /// The kernel emulates a probed `call` without pushing to the shadow stack.
    calls: bool,
    /// The kernel rewrites a probed 5-byte nop into a call, which overwrites the red zone.
    five_byte_nops: bool,
    /// The kernel refuses to probe a 10-byte nop because of its prefix.
    ten_byte_nops: bool,
}

impl Hazards {
    /// `kernel_has` tells whether any name in the kernel's BTF ends with the given text.
    pub(crate) fn detect(kernel_has: impl Fn(&str) -> bool) -> Self {
        let version = KernelVersion::current().map_or((0, 0), |it| (it.major, it.minor));
        let processors = fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
        let has_shadow_stacks = processors.contains(" user_shstk");
        // Distributions backport this system call, so the version alone does not tell.
        let returns_by_system_call = version >= (6, 11) || kernel_has("sys_uretprobe");
        // If the call is exempt from seccomp, it reaches the kernel, which raises `SIGILL` because
        // it does not come from a probe.
        let is_exempt = || outcome_in_child(SYS_URETPROBE, true) == Some(ILLEGAL);
        // Kernels that rewrite a 5-byte nop fail this call with ENXIO. Those that accept a 10-byte
        // nop fail it with EPROTO.
        let uprobe_call = outcome_in_child(SYS_UPROBE, false);
        Self {
            return_probes: (returns_by_system_call && !is_exempt())
                || (has_shadow_stacks && version < (6, 11)),
            calls: has_shadow_stacks && version < (7, 2),
            five_byte_nops: matches!(uprobe_call, Some(libc::ENXIO | ILLEGAL)),
            ten_byte_nops: uprobe_call != Some(libc::EPROTO),
        }
    }

    /// Whether a probe at the start of `code` would crash a thread that has a shadow stack.
    pub(crate) fn breaks_shadow_stack(self, code: &[u8]) -> bool {
        self.calls && is_call(&decoder(code).decode())
    }

    /// Whether the USDT probe at the start of `code` is safe to enable.
    pub(crate) fn allows_usdt_probe(self, code: &[u8], file_offset: u64) -> Result<bool> {
        match code {
            [0x90, ..] => Ok(true),
            [0x0f, 0x1f, 0x44, 0, 0, ..] => Ok(!self.five_byte_nops),
            // No kernel probes a 10-byte nop that crosses a page boundary.
            [0x66, 0x2e, 0x0f, 0x1f, 0x84, 0, 0, 0, 0, 0, ..] => {
                Ok(!self.ten_byte_nops && file_offset % PAGE_BYTES <= PAGE_BYTES - 10)
            }
            // Anything else could be the middle of an instruction.
            _ => bail!("a USDT probe is not at a nop"),
        }
    }
}

/// Makes a system call in a child, and returns its errno or [`ILLEGAL`]. With `is_filtered`, the
/// child has a seccomp filter that fails the call.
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_nop_is_probed_only_where_the_kernel_does_that_safely() {
        let five = &[0x0f, 0x1f, 0x44, 0, 0, 0xc3][..];
        let ten = &[0x66, 0x2e, 0x0f, 0x1f, 0x84, 0, 0, 0, 0, 0][..];
        let bad = Hazards { five_byte_nops: true, ten_byte_nops: true, ..Hazards::default() };
        let verdicts = |offset, hazards: Hazards| {
            [&[0x90][..], five, ten].map(|code| hazards.allows_usdt_probe(code, offset).unwrap())
        };
        assert_eq!(verdicts(0, Hazards::default()), [true, true, true]);
        assert_eq!(verdicts(4090, Hazards::default()), [true, true, false]);
        assert_eq!(verdicts(0, bad), [true, false, false]);
        assert!(bad.allows_usdt_probe(&[0xc3], 0).is_err());
    }

    #[test]
    fn only_a_probe_on_a_call_breaks_a_shadow_stack() {
        let (call, nop) = (&[0xe8, 0, 1, 0, 0], &[0x0f, 0x1f, 0x44, 0, 0]);
        let bad = Hazards { calls: true, ..Hazards::default() };
        assert!(bad.breaks_shadow_stack(call) && !bad.breaks_shadow_stack(nop));
        assert!(!Hazards::default().breaks_shadow_stack(call));
    }
}
