//! Turns a process's probes off when its budget is spent, on a thread that waits for nothing else.

use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, Mutex, Weak};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;

use super::bucket::Bucket;
use crate::engine::Switch;
use profiler_profile::os;

const SHORTEST_WAIT: Duration = Duration::from_millis(1);
const MAX_WAIT: Duration = Duration::from_millis(25);

/// One process's budget.
pub(super) struct Fuse {
    pub switch: Switch,
    pub bucket: Mutex<Bucket>,
}

impl Fuse {
    pub fn left_ns(&self) -> f64 {
        self.bucket.lock().unwrap().update(self.switch.overhead_ns(), Instant::now())
    }
}

pub(super) struct Breaker(mpsc::Sender<Weak<Fuse>>);

impl Breaker {
    pub fn start() -> Result<Self> {
        let (sender, armed) = mpsc::channel();
        thread::Builder::new().name("breaker".into()).spawn(move || watch(&armed))?;
        Ok(Self(sender))
    }

    /// Watches a fuse until its probes are off, or it is dropped.
    pub fn arm(&self, fuse: &Arc<Fuse>) {
        self.0.send(Arc::downgrade(fuse)).expect("the breaker runs as long as its handle");
    }
}

fn watch(armed: &mpsc::Receiver<Weak<Fuse>>) {
    os::set_thread_niceness(os::URGENT);
    let mut fuses: Vec<Weak<Fuse>> = Vec::new();
    loop {
        let mut wait = if fuses.is_empty() { Duration::MAX } else { MAX_WAIT };
        fuses.retain(|fuse| {
            let Some(fuse) = fuse.upgrade() else { return false };
            let left_ns = fuse.left_ns();
            if left_ns <= 0.0 {
                fuse.switch.turn_off();
            }
            // Soon enough for two threads that do nothing but trap.
            wait = wait.min(Duration::from_nanos(left_ns as u64 / 2).max(SHORTEST_WAIT));
            fuse.switch.is_on()
        });
        match armed.recv_timeout(wait) {
            Ok(fuse) if !fuses.iter().any(|known| known.ptr_eq(&fuse)) => fuses.push(fuse),
            Ok(_) | Err(RecvTimeoutError::Timeout) => {}
            Err(RecvTimeoutError::Disconnected) => return,
        }
    }
}
