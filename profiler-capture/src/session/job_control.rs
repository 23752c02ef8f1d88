//! Removes the probes before Ctrl-Z stops memprofd.

use std::sync::Arc;

use anyhow::Result;
use nix::sys::signal::{SaFlags, SigAction, SigHandler, SigSet, Signal, raise, sigaction};
use signal_hook::iterator::Signals;

use crate::attachment::Lease;

/// The probes come back by themselves when memprofd is continued.
pub(super) fn detach_before_suspending(lease: &Arc<Lease>) -> Result<()> {
    let (mut signals, lease) = (Signals::new([libc::SIGTSTP])?, Arc::downgrade(lease));
    crate::thread::spawn("suspend", move || {
        signals.forever().for_each(|_| match lease.upgrade() {
            Some(lease) => lease.without_probes(suspend),
            None => suspend(),
        });
    })?;
    Ok(())
}

/// The shell must see `SIGTSTP`, and the kernel ignores that in a job that nothing could continue.
fn suspend() {
    let default = SigAction::new(SigHandler::SigDfl, SaFlags::empty(), SigSet::empty());
    // SAFETY: the handler that is put back is the one that was there.
    unsafe {
        let Ok(handler) = sigaction(Signal::SIGTSTP, &default) else { return };
        let _ = raise(Signal::SIGTSTP);
        let _ = sigaction(Signal::SIGTSTP, &handler);
    }
}
