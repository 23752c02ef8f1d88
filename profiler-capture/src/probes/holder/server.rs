//! The holder's own side.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::mpsc;
use std::time::Duration;

use anyhow::{Context, Result};
use nix::errno::Errno;
use nix::sys::signal::SigSet;
use profiler_profile::os;
use rustc_hash::FxHashMap;
use rustix::net::{RecvFlags, SendFlags, recv, send};

use super::message::{self, request};
use crate::probes::kill_timer::KillTimer;

/// Returns when memprofd has gone. Its standard input is the socket for leases.
pub fn serve() -> Result<()> {
    // systemd sends SIGTERM to the whole unit, and the last profiles need the probes to be on.
    SigSet::all().thread_block()?;
    nix::sys::prctl::set_name(c"memprofd-probes")?;
    os::set_thread_niceness(os::MOST_URGENT);
    let control = std::io::stdin();
    let (_, tables) = message::receive(&control).context("only memprofd runs this command")?;
    let (sender, outcomes) = mpsc::channel();
    for (socket, sender) in tables.into_iter().zip(std::iter::repeat(sender)) {
        crate::thread::spawn("table", move || {
            // SAFETY: it closes nothing, and the thread uses no other thread's descriptors.
            let unshared =
                unsafe { libc::syscall(libc::SYS_close_range, !0, !0, libc::CLOSE_RANGE_UNSHARE) };
            let _ = sender.send(Errno::result(unshared));
            drop(sender);
            keep(&socket);
        })?;
    }
    outcomes.iter().try_for_each(|outcome| outcome.map(drop))?;

    let (timer, mut deadline) = (KillTimer::new()?, [0; 8]);
    while send(&control, &deadline, SendFlags::NOSIGNAL).is_ok()
        && recv(&control, &mut deadline, RecvFlags::empty()).is_ok_and(|(bytes, _)| bytes > 0)
    {
        timer.set(Duration::from_nanos(u64::from_ne_bytes(deadline)))?;
    }
    Ok(())
}

/// A thread must not close a link, nor end, which would close its table. The end of the process could
/// kill it halfway, and the kernel would then leave the breakpoints in their target.
fn keep(socket: &OwnedFd) -> ! {
    let mut held: FxHashMap<u64, Vec<OwnedFd>> = FxHashMap::default();
    while let Some(([kind, key], descriptors)) = message::receive(socket) {
        match (kind, descriptors.first(), held.get(&key)) {
            (request::HOLD, ..) => held.entry(key).or_default().extend(descriptors),
            (_, Some(reply), Some(all)) => {
                let all = Vec::from_iter(all.iter().map(AsFd::as_fd));
                let is_sent = message::send(reply, [kind, key], &all).is_ok();
                (is_sent && kind == request::RETURN).then(|| held.remove(&key));
            }
            _ => drop(held.remove(&key)),
        }
    }
    loop {
        std::thread::park();
    }
}
