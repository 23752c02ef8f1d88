//! Starts threads that others wait for, and counts the work that they have left.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Condvar, Mutex};
use std::thread::{Builder, JoinHandle};

/// If the thread panics, memprofd exits, which removes every probe. To go on would leave others
/// waiting for ever, perhaps with a target stopped or without a budget.
pub fn spawn<T: Send + 'static>(
    name: &str,
    run: impl FnOnce() -> T + Send + 'static,
) -> std::io::Result<JoinHandle<T>> {
    let run = || catch_unwind(AssertUnwindSafe(run)).unwrap_or_else(|_| std::process::exit(101));
    Builder::new().name(name.into()).spawn(run)
}

/// An amount of unfinished work, such as links that are closing or bytes in a queue.
#[derive(Clone, Default)]
pub struct Pending(Arc<(Mutex<usize>, Condvar)>);

/// A part of it, which is finished when this is dropped.
pub struct PendingPart(Pending, usize);

impl Pending {
    pub fn add(&self, amount: usize) -> PendingPart {
        *self.0.0.lock().unwrap() += amount;
        PendingPart(self.clone(), amount)
    }

    pub fn amount(&self) -> usize {
        *self.0.0.lock().unwrap()
    }

    pub fn wait_until_at_most(&self, limit: usize) {
        drop(self.0.1.wait_while(self.0.0.lock().unwrap(), |amount| *amount > limit));
    }
}

impl Drop for PendingPart {
    fn drop(&mut self) {
        let (amount, changed) = &*self.0.0;
        *amount.lock().unwrap() -= self.1;
        changed.notify_all();
    }
}
