//! Waits for a command whose processes all record themselves through the shim.
//!
//! Nothing traces them, and no probes are loaded, until one is about to run a program that the shim
//! cannot reach. A session then takes over.

use std::time::Duration;

use anyhow::{Context, Result};
use profiler_capture::wake::Waker;

use super::tracer::{self, Stop};
use super::tree::{self, Tree};

/// How often the processes that outlive the command are looked for.
const LINGER_POLL: Duration = Duration::from_millis(10);

/// Returns when the recording is over, or with `true` when it needs probes.
pub fn wait(tree: &mut Tree, waker: &Waker) -> Result<bool> {
    loop {
        tree.serve_recorder();
        if tree.traces_any() {
            return Ok(true);
        }
        if tree.is_root_running() {
            match tracer::try_wait().context("cannot wait for the command")? {
                Some((thread, Stop::Ended(status))) if thread == tree.root => {
                    tree.note_root_end(status)
                }
                _ => waker.wait(Duration::from_secs(1)),
            }
            continue;
        }
        let left = tree.untraced_left();
        if left.is_empty() || !tree.may_linger() {
            tree::warn_of_outliving(left);
            return Ok(false);
        }
        waker.wait(LINGER_POLL);
    }
}
