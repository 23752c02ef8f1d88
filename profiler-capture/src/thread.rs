//! Starts the threads that other threads wait for.

use std::panic::{AssertUnwindSafe, catch_unwind};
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
