//! Usage: week STATE_DIR MAX_BYTES SHARE:SNAPSHOT... Fills a store as a week of the daemon would,
//! with as many processes like each snapshot as its share says, and prints figures as JSON.
//!
//! The store gets its times from the snapshots. To end in minutes, this leaves out most of those
//! that would have been thinned out by the end.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context as _, Result};
use memprofd::daemon::store::{MergeUsers, Retention, Store, lock_folder};
use profiler_profile::history::Time;
use profiler_profile::snapshot::{ColdRule, Ending, Frame, Location, Snapshot};

const MINUTE_MS: u64 = 60_000;
const WEEK_MINUTES: u64 = 7 * 24 * 60;
const PROCESSES_OF_A_PROGRAM: u32 = 5;
/// The first process leaks this much in every minute.
const LEAK_BYTES: u64 = 100_000;
/// Every process with a multiple of this as its pid is killed once, and started again.
const KILLED_PIDS: u32 = 25;

struct Process {
    snapshot: Snapshot,
    /// The live bytes of each context, around which they swing.
    usual: Vec<u64>,
    killed_at: Option<u64>,
}

fn main() -> Result<()> {
    let mut arguments = std::env::args().skip(1);
    let root = arguments.next().context("no state directory is named")?;
    let max_bytes = arguments.next().context("no size is given")?.parse()?;
    let (root, retention) =
        (Path::new(&root), Retention { max_bytes, max_age: Duration::from_hours(7 * 24) });
    let (start, mut random) =
        (Time::now().0 - WEEK_MINUTES * MINUTE_MS, fastrand::Rng::with_seed(1));
    let mut processes = Vec::new();
    for argument in arguments {
        let (share, file) = argument.split_once(':').context("write it as SHARE:SNAPSHOT")?;
        let model = Snapshot::read(file.as_ref())?;
        for _ in 0..share.parse()? {
            processes.push(Process::new(&model, processes.len() as u32 + 1, start, &mut random));
        }
    }

    let mut store = Store::open(root, lock_folder(root)?)?;
    let (mut most_bytes, mut writes, mut merged_day) = (0, 0, 0);
    for minute in minutes() {
        let now = Time(start + minute * MINUTE_MS);
        for process in &mut processes {
            process.advance(now, start, &mut random);
            if process.killed_at.take_if(|at| *at <= minute).is_some() {
                process.snapshot.capture.ending = Ending::Exited;
            }
            store.write(&process.snapshot)?;
            if process.snapshot.capture.ending == Ending::Exited {
                process.restart(now, start);
            }
            writes += 1;
        }
        if std::mem::replace(&mut merged_day, minute / 1440) != merged_day {
            store.merge_builds(ColdRule::default(), &MergeUsers::new(&[]))?;
        }
        most_bytes = most_bytes.max(bytes_under(root)?);
        store.expire(retention, now);
    }
    let figures = serde_json::json!({
        "processes": processes.len(),
        "writes": writes,
        "most_bytes": most_bytes,
        "last_bytes": bytes_under(root)?,
        "leak_bytes_per_minute": LEAK_BYTES,
    });
    println!("{figures}");
    Ok(())
}

/// Four rounds a day, then one an hour for two days, and one a minute in the last hour.
fn minutes() -> impl Iterator<Item = u64> {
    (1..=WEEK_MINUTES).filter(|minute| match WEEK_MINUTES - minute {
        0..60 => true,
        60..2880 => minute % 60 == 0,
        _ => minute % 360 == 0,
    })
}

impl Process {
    fn new(model: &Snapshot, pid: u32, start: u64, random: &mut fastrand::Rng) -> Self {
        let (mut snapshot, program) = (model.clone(), (pid - 1) / PROCESSES_OF_A_PROGRAM);
        (snapshot.process.pid, snapshot.process.start_ticks) = (pid, 0);
        snapshot.process.comm = format!("program{program}");
        (snapshot.capture.started_unix_ns, snapshot.capture.ending) =
            (start * 1_000_000, Ending::Running);
        snapshot.capture.history_step_ns = 60_000_000_000;
        // A build id and a root frame of its own make it another program, which shares no stack.
        let executables = snapshot.modules.iter_mut().filter(|it| it.is_main);
        executables.for_each(|it| it.build_id.extend(program.to_le_bytes()));
        let root = snapshot.locations.len() as u32;
        let frames = vec![Frame { function: format!("start_{program}"), source: None }];
        snapshot.locations.push(Location { offset: 1, frames, ..Location::default() });
        for context in &mut snapshot.contexts {
            context.stack = context.stack.iter().copied().chain([root]).collect();
        }
        let usual = snapshot.contexts.iter().map(|it| it.stats.peak_bytes).collect();
        let killed_at = pid.is_multiple_of(KILLED_PIDS).then(|| random.u64(1440..WEEK_MINUTES - 1));
        Self { snapshot, usual, killed_at }
    }

    fn advance(&mut self, now: Time, start: u64, random: &mut fastrand::Rng) {
        let Snapshot { process, capture, contexts, .. } = &mut self.snapshot;
        capture.duration_ns = now.0 * 1_000_000 - capture.started_unix_ns;
        for (context, &usual) in contexts.iter_mut().zip(&self.usual) {
            let (stats, calls) = (&mut context.stats, random.u64(..1000));
            stats.mib.alloc_count += calls;
            stats.mib.total_size += calls * stats.mib.max_size;
            stats.live_bytes = random.u64(usual / 2..=usual);
            stats.history.iter_mut().for_each(|it| *it = random.u64(usual / 2..=usual));
        }
        if process.pid == 1 {
            contexts[0].stats.live_bytes = (now.0 - start) / MINUTE_MS * LEAK_BYTES;
        }
        capture.resident_bytes =
            (4 << 20) + contexts.iter().map(|it| it.stats.live_bytes).sum::<u64>();
    }

    fn restart(&mut self, now: Time, start: u64) {
        let Snapshot { process, capture, .. } = &mut self.snapshot;
        (process.pid, process.start_ticks) = (process.pid + 100_000, (now.0 - start) / 10);
        (capture.started_unix_ns, capture.ending) = (now.0 * 1_000_000, Ending::Running);
    }
}

/// As `du` counts, apart from the store's own sums.
fn bytes_under(path: &Path) -> Result<u64> {
    let metadata = path.symlink_metadata()?;
    let mut bytes = metadata.blocks() * 512;
    if metadata.is_dir() {
        for entry in fs::read_dir(path)? {
            bytes += bytes_under(&entry?.path())?;
        }
    }
    Ok(bytes)
}
