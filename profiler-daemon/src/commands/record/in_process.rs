//! Runs a command whose processes record themselves through the shim.
//!
//! With the privilege for probes, it also stops them at each exec. At the first program that the
//! shim cannot reach, a [`Tree`] takes over. The probes take half a second to load, which most
//! commands are thus spared.

use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use profiler_capture::in_process::Recorder;
use profiler_capture::process;
use profiler_capture::wake::Waker;
use rustc_hash::FxHashSet;

use super::descendants::Descendants;
use super::signals;
use super::tracer::{self, Stop};
use super::tree::{self, Tree};

/// How often the processes that outlive the command are looked for.
const POLL: Duration = Duration::from_millis(10);

/// Where the command goes on under a [`Tree`].
pub struct Handover {
    /// It is stopped at its exec.
    pub pid: u32,
    pub exec_count: u32,
}

/// Returns when the recording is over, or needs probes.
pub fn run(tree: &mut Tree, recorder: &Recorder, waker: &Waker) -> Result<Option<Handover>> {
    let (descendants, mut threads) =
        (Descendants::of(tree.root, recorder.address()), FxHashSet::default());
    loop {
        tree.write_recorded();
        let Some((thread, stop)) = tracer::try_wait().context("cannot wait for the command")?
        else {
            let Some(root_ended) = tree.root_ended else {
                waker.wait(Duration::from_secs(1));
                continue;
            };
            let traced = threads
                .iter()
                .copied()
                .filter(|&it| tracer::is_traced(it))
                .filter_map(process::leader_of);
            let left = descendants.running(traced.chain(recorder.pids()));
            if left.is_empty() || root_ended.elapsed() >= tree.linger || signals::has_come() {
                tree::warn_of_outliving(left);
                return Ok(None);
            }
            waker.wait(POLL);
            continue;
        };
        match stop {
            Stop::Ended(status) => {
                threads.remove(&thread);
                if thread == tree.root && tree.root_ended.is_none() {
                    signals::stop_forwarding();
                    (tree.status, tree.root_ended) = (status, Some(Instant::now()));
                }
            }

            Stop::Execed if let Some(exec_count) = recorder.note_exec(thread, 0) => {
                tree.adopt(threads);
                return Ok(Some(Handover { pid: thread, exec_count }));
            }
            _ => {
                let child = if let Stop::Started(child) = stop { Some(child) } else { None };
                threads
                    .extend(child.into_iter().filter(|&it| tracer::is_traced(it)).chain([thread]));

                tracer::proceed(thread, stop, false);
            }
        }
    }
}
