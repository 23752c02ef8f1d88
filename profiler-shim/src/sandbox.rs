//! Notices when the process restricts itself, so that the shim does nothing that would then
//! kill it.

use core::sync::atomic::AtomicBool;
use core::sync::atomic::Ordering::Relaxed;

use crate::shared::specs::Role;
use crate::unwind::cache;
use crate::{inserted, pages, recording, samples, sys};

const SYS_PRCTL: u32 = 157;
const SYS_SECCOMP: u32 = 317;
const PR_SET_SECCOMP: u32 = 22;
const PR_SET_TSC: u32 = 26;
const SECCOMP_MODE_STRICT: u32 = 1;
const SECCOMP_SET_MODE_STRICT: u32 = 0;
const SECCOMP_SET_MODE_FILTER: u32 = 1;

static HAS_FILTER: AtomicBool = AtomicBool::new(false);
static FORBIDS_COUNTER: AtomicBool = AtomicBool::new(false);

/// Whether the shim must make no system call.
pub fn has_filter() -> bool {
    HAS_FILTER.load(Relaxed)
}

/// Whether `rdtsc` would fault.
#[inline(always)]
pub fn forbids_counter() -> bool {
    FORBIDS_COUNTER.load(Relaxed)
}

/// An inserted sampler has not seen the thread's earlier calls.
pub fn ask_about_counter() {
    const PR_GET_TSC: usize = 25;
    const PR_TSC_SIGSEGV: i32 = 2;
    let mut mode = 0i32;
    if !has_filter() {
        // SAFETY: it writes an `int`.
        unsafe { sys::call(SYS_PRCTL as isize, [PR_GET_TSC, &raw mut mode as usize]) };
    }
    FORBIDS_COUNTER.fetch_or(mode == PR_TSC_SIGSEGV, Relaxed);
}

/// Takes the first arguments of `prctl` or `syscall`, before the call.
pub fn note_call(role: Role, arguments: [usize; 4]) {
    let [a, b, c, d] = arguments.map(|it| it as u32);
    let call = if role == Role::Prctl { [SYS_PRCTL, a, b] } else { [a, b, c] };
    // libseccomp tests for support with invalid calls, which change nothing.
    let program = if role == Role::Prctl { arguments[2] } else { arguments[3] };
    let (filters, forbids_counter) = match call {
        [SYS_PRCTL, PR_SET_SECCOMP, SECCOMP_MODE_STRICT] => (true, true),
        [SYS_SECCOMP, SECCOMP_SET_MODE_STRICT, 0] => (d == 0, d == 0),
        [SYS_PRCTL, PR_SET_SECCOMP, _] | [SYS_SECCOMP, SECCOMP_SET_MODE_FILTER, _] => {
            (program != 0, false)
        }
        [SYS_PRCTL, PR_SET_TSC, _] => (false, true),
        _ => return,
    };
    if filters && !inserted::IS_BUILT {
        // Afterwards they could not.
        cache::grow();
        if recording::is_exact() {
            recording::reserve_for_handler()
        } else {
            _ = samples::grow()
        }
        pages::IS_BUILT.then(pages::note_filter);
    }
    HAS_FILTER.fetch_or(filters, Relaxed);
    FORBIDS_COUNTER.fetch_or(forbids_counter, Relaxed);
}

/// How many seccomp filters the process has. Call it only at the start.
pub fn inherited_filters() -> Option<u64> {
    let mut buffer = [0; 8192];
    let mut lines = sys::read_file(c"/proc/self/status", &mut buffer)?.split(|&byte| byte == b'\n');
    lines.find_map(|it| it.strip_prefix(b"Seccomp_filters:")).map(number)
}

pub fn number(text: &[u8]) -> u64 {
    let digits = text.iter().filter(|it| it.is_ascii_digit());
    digits.fold(0, |sum: u64, digit| sum.wrapping_mul(10).wrapping_add((digit - b'0').into()))
}
