//! Forwards termination signals to the recorded command. `record` then ends when the command does.

use std::sync::atomic::{AtomicI32, Ordering::Relaxed};

use anyhow::Result;
use nix::sys::signal::{SaFlags, SigAction, SigHandler, SigSet, Signal, sigaction};

static COMMAND: AtomicI32 = AtomicI32::new(0);

pub fn forward_to(pid: u32) -> Result<()> {
    COMMAND.store(pid as i32, Relaxed);
    install(SigHandler::SigAction(forward))
}

/// Stops forwarding, because the pid may be reused once the command has been reaped.
pub fn restore() -> Result<()> {
    install(SigHandler::SigDfl)
}

fn install(handler: SigHandler) -> Result<()> {
    let action = SigAction::new(handler, SaFlags::SA_RESTART, SigSet::empty());
    for signal in [Signal::SIGINT, Signal::SIGQUIT, Signal::SIGTERM, Signal::SIGHUP] {
        // SAFETY: the handler only loads an atomic and calls `kill`.
        unsafe { sigaction(signal, &action) }?;
    }
    Ok(())
}

extern "C" fn forward(signal: i32, info: *mut libc::siginfo_t, _: *mut libc::c_void) {
    let errno = nix::errno::Errno::last();
    // SAFETY: the kernel passes valid information, and `kill` takes no pointers.
    unsafe {
        // A signal from the terminal has reached the command already.
        if (*info).si_code != libc::SI_KERNEL {
            libc::kill(COMMAND.load(Relaxed), signal);
        }
    }
    errno.set();
}
