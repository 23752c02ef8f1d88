//! Successive heap profiles, as Pyroscope and Parca expect them of an endpoint.
//!
//! They file a profile under its time, and Parca takes one with a duration for a difference.
//! Pyroscope subtracts each stack's earlier `alloc_*` values, and takes a fall for a restart.

use std::hash::{Hash, Hasher};
use std::io;

use rustc_hash::{FxHashMap, FxHasher};

use super::PprofWriter;
use crate::labels::Labels;
use crate::snapshot::{Ending, MergedContext, Snapshot, View};

#[derive(Default)]
pub struct Scrapes {
    /// The allocations and bytes in the previous profile, by a hash of the recording and the stack.
    served: FxHashMap<u64, [u64; 2]>,
}

impl Scrapes {
    /// Returns a gzipped profile. `default_type` is the sample type that viewers open with.
    pub fn next_profile(
        &mut self,
        snapshots: impl Iterator<Item = Snapshot>,
        unix_ns: u64,
        default_type: &str,
    ) -> io::Result<Vec<u8>> {
        let (mut bytes, mut served) = (Vec::new(), FxHashMap::default());
        let mut writer = PprofWriter::new(&mut bytes);
        for snapshot in snapshots {
            let view = View::new(&snapshot);
            // A scraper makes a series of each set of labels, and adds the target's own.
            writer.add_adjusted(
                &view,
                &Labels::new(),
                |context, [count, size, live_count, live_size]| {
                    // An estimate that was revised down waits for the process to catch up with it.
                    let key = key(&view, context);
                    let [least_count, least_size] =
                        self.served.get(&key).copied().unwrap_or_default();
                    let [count, size] = [count.max(least_count), size.max(least_size)];
                    served.insert(key, [count, size]);
                    match snapshot.capture.ending {
                        Ending::Running => [count, size, live_count, live_size],
                        _ => [count, size, 0, 0],
                    }
                },
            )?;
        }
        writer.finish_as(unix_ns, 0, default_type)?;
        self.served = served;
        Ok(bytes)
    }
}

fn key(view: &View, context: &MergedContext) -> u64 {
    let (process, mut hasher) = (&view.snapshot.process, FxHasher::default());
    (process.pid, process.start_ticks, process.exec_count, context.truncation()).hash(&mut hasher);
    for place in view.stack(context).map(|at| &view.places[at]) {
        (view.module(place).map(|it| (&it.build_id, it.path.as_os_str())), place.offset)
            .hash(&mut hasher);
    }
    hasher.finish()
}
