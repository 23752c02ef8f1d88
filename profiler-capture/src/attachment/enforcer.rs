//! Takes a process's probes off when its budget is spent, on a thread that waits for nothing else.
//! It also renews the lease, so the probes come off by themselves if this thread does not run.

use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, Weak};
use std::time::Duration;

use profiler_profile::os;

use super::{DetachHandle, Lease};
use crate::probes::holder::RENEW_EVERY;

const MIN_WAIT: Duration = Duration::from_millis(1);
const MAX_WAIT: Duration = Duration::from_millis(50);

/// A process with this much left has been quiet, so it is not looked at before it could have spent it.
const QUIET_LEFT: Duration = Duration::from_millis(45);

pub struct Enforcer(mpsc::Sender<Weak<DetachHandle>>);

impl Enforcer {
    pub fn start(lease: Option<Arc<Lease>>) -> std::io::Result<Self> {
        let (sender, receiver) = mpsc::channel();
        crate::thread::spawn("enforcer", move || enforce(&receiver, lease.as_deref()))?;
        Ok(Self(sender))
    }

    /// Watches an attachment until it is detached or has no budget.
    pub(super) fn watch(&self, handle: &Arc<DetachHandle>) {
        self.0.send(Arc::downgrade(handle)).expect("the enforcer runs as long as its senders");
    }
}

fn enforce(receiver: &mpsc::Receiver<Weak<DetachHandle>>, lease: Option<&Lease>) {
    os::set_thread_niceness(os::URGENT);
    let mut watched: Vec<Weak<DetachHandle>> = Vec::new();
    let mut next_renewal = Duration::ZERO;
    loop {
        let mut wait = if watched.is_empty() { Duration::MAX } else { MAX_WAIT };
        if let Some(lease) = lease {
            let now = os::monotonic();
            if now >= next_renewal {
                lease.renew();
                next_renewal = now + RENEW_EVERY;
            }
            wait = wait.min(next_renewal - now);
        }
        watched.retain(|handle| {
            let left_ns = handle.upgrade().and_then(|handle| handle.enforce(os::monotonic()));
            let Some(left) = left_ns.map(|ns| Duration::from_nanos(ns as u64)) else {
                return false;
            };
            // Half of what is left is soon enough for two threads that do nothing but trap.
            wait = wait.min(if left < QUIET_LEFT { left / 2 } else { left });
            true
        });
        match receiver.recv_timeout(wait.max(MIN_WAIT)) {
            Ok(handle) if !watched.iter().any(|known| known.ptr_eq(&handle)) => {
                watched.push(handle)
            }
            Ok(_) | Err(RecvTimeoutError::Timeout) => {}
            Err(RecvTimeoutError::Disconnected) => return,
        }
    }
}
