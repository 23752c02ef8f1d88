//! Forwards termination signals to the recorded command. After the command has ended, they end the
//! wait for its children.

use std::sync::atomic::{AtomicBool, AtomicI32, Ordering::Relaxed};

use anyhow::Result;
use nix::sys::signal::{SaFlags, SigAction, SigHandler, SigSet, Signal, sigaction};

/// 0 once it has ended.
static COMMAND: AtomicI32 = AtomicI32::new(0);
static HAS_COME: AtomicBool = AtomicBool::new(false);

pub fn forward_to(pid: u32) -> Result<()> {
    COMMAND.store(pid as i32, Relaxed);
    install(SigHandler::SigAction(forward))
}

/// The pid may be reused once the command has been reaped.
pub fn stop_forwarding() {
    COMMAND.store(0, Relaxed);
}

/// Whether one has come since the command ended.
pub fn has_come() -> bool {
    HAS_COME.load(Relaxed)
}

pub fn restore() -> Result<()> {
    install(SigHandler::SigDfl)
}

fn install(handler: SigHandler) -> Result<()> {
    let action = SigAction::new(handler, SaFlags::SA_RESTART, SigSet::empty());
    for signal in [Signal::SIGINT, Signal::SIGQUIT, Signal::SIGTERM, Signal::SIGHUP] {
        // SAFETY: the handler only uses atomics and calls `kill`.
        unsafe { sigaction(signal, &action) }?;
    }
    Ok(())
}

extern "C" fn forward(signal: i32, info: *mut libc::siginfo_t, _: *mut libc::c_void) {
    let command = COMMAND.load(Relaxed);
    if command == 0 {
        return HAS_COME.store(true, Relaxed);
    }
    let errno = nix::errno::Errno::last();
    // SAFETY: the kernel passes valid information, and `kill` takes no pointers.
    unsafe {
        // A signal from the terminal has reached the command already.
        if (*info).si_code != libc::SI_KERNEL {
            libc::kill(command, signal);
        }
    }
    errno.set();
}
