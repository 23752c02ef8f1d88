//! Turns the totals of successive snapshots into the allocations between them.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

use rustc_hash::FxHashMap;

use crate::snapshot::{Ending, Snapshot};

/// What has been sent of each recording that is still running, by pid.
#[derive(Default)]
pub struct Deltas(FxHashMap<u32, Sent>);

#[derive(Default)]
struct Sent {
    started_unix_ns: u64,
    duration_ns: u64,
    /// The duration at the last snapshot whose gaps were filled in.
    estimated_ns: u64,
    /// The allocations and their bytes, by a hash of the stack.
    totals: FxHashMap<u64, [u64; 2]>,
}

impl Deltas {
    /// Leaves in each context only the allocations that no earlier call has left, and returns the
    /// time in which those were made.
    pub(super) fn subtract_sent(&mut self, snapshot: &mut Snapshot) -> u64 {
        let (capture, pid) = (&snapshot.capture, snapshot.process.pid);
        let sent = self.0.remove(&pid).filter(|it| it.started_unix_ns == capture.started_unix_ns);
        let mut sent =
            sent.unwrap_or(Sent { started_unix_ns: capture.started_unix_ns, ..Sent::default() });
        for context in &mut snapshot.contexts {
            // A recording never renumbers its locations, whereas their names can come and go.
            let key = BuildHasherDefault::<DefaultHasher>::new()
                .hash_one((&context.stack, context.truncation));
            // An earlier daemon or the parent process has had the blocks from before the recording.
            let (earlier, mib) = (context.stats.uncertainty(), &mut context.stats.mib);
            let [count, bytes] = sent.totals.entry(key).or_default();
            for (total, earlier, sent) in [
                (&mut mib.alloc_count, earlier.earlier_count, count),
                (&mut mib.total_size, earlier.earlier_bytes, bytes),
            ] {
                // An estimate that was revised down waits for the process to catch up with it.
                *total = total.saturating_sub(earlier).saturating_sub(*sent);
                *sent += *total;
            }
        }
        let mut since_ns = std::mem::replace(&mut sent.duration_ns, capture.duration_ns);
        // An estimate that follows lower bounds has what those have left out.
        if !capture.coverage.is_understated {
            since_ns = std::mem::replace(&mut sent.estimated_ns, capture.duration_ns);
        }
        let span_ns = capture.duration_ns.saturating_sub(since_ns);
        if capture.ending == Ending::Running {
            self.0.insert(pid, sent);
        }
        span_ns
    }

    /// For a snapshot that is not sent.
    pub fn skip(&mut self, snapshot: &Snapshot) {
        if snapshot.capture.ending != Ending::Running {
            self.0.remove(&snapshot.process.pid);
        }
    }
}
