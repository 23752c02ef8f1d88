//! The earlier snapshots through thinning, short room, kills and steps of the clock.

use profiler_profile::history::Entry;
use profiler_profile::snapshot::{Context, Location};
use tempfile::TempDir;

use super::*;

const MINUTE: u64 = 60_000;
const HOUR: u64 = 60 * MINUTE;
const ROOMY: Retention = Retention { max_bytes: 1 << 30, max_age: Duration::from_hours(7 * 24) };

struct State {
    root: TempDir,
    store: Store,
    start: u64,
}

impl State {
    /// Its clock starts at a midnight, two to three days ago.
    fn new() -> Self {
        // Every write is synced, which a disk would make slow.
        let root = TempDir::new_in("/dev/shm").unwrap();
        let store = Store::open(root.path(), lock_folder(root.path()).unwrap()).unwrap();
        Self { root, store, start: (Time::now().0 / (24 * HOUR) - 2) * 24 * HOUR }
    }

    fn restarted(Self { root, store, start }: Self) -> Self {
        drop(store);
        let store = Store::open(root.path(), lock_folder(root.path()).unwrap()).unwrap();
        Self { root, store, start }
    }

    /// With a thousand locations, it is large enough to be compressed.
    fn snapshot(&self, pid: u32, after_ms: u64, live_bytes: u64, locations: u32) -> Snapshot {
        let mut random = fastrand::Rng::with_seed(after_ms);
        let location = |_| Location { offset: random.u64(..), ..Location::default() };
        let mut snapshot = Snapshot {
            locations: (0..locations).map(location).collect(),
            contexts: vec![Context { stack: [0].into(), ..Context::default() }],
            ..Snapshot::default()
        };
        (snapshot.process.pid, snapshot.contexts[0].stats.live_bytes) = (pid, live_bytes);
        snapshot.capture.started_unix_ns = self.start * 1_000_000;
        snapshot.capture.duration_ns = after_ms * 1_000_000;
        snapshot
    }

    fn write(&mut self, pid: u32, after_ms: u64, ending: Ending) {
        let mut snapshot = self.snapshot(pid, after_ms, after_ms, 1000);
        snapshot.capture.ending = ending;
        self.store.write(&snapshot).unwrap();
    }

    fn expire(&mut self, retention: Retention, after_ms: u64) -> u64 {
        self.store.expire(retention, Time(self.start + after_ms))
    }

    fn file(&self, pid: u32) -> PathBuf {
        snapshot_file(self.root.path(), &ProcessInfo { pid, ..ProcessInfo::default() })
    }

    /// The minutes of a process's earlier snapshots. Each must be what its name says.
    fn minutes(&self, pid: u32) -> Vec<i64> {
        let minute = |file: PathBuf| {
            let (named, read) =
                (Entry::named(&file_name(&file)).unwrap(), Snapshot::read(&file).unwrap());
            assert_eq!(named.levels, Entry::of(&read).levels);
            (named.time.0 as i64 - self.start as i64) / MINUTE as i64
        };
        let mut minutes = Vec::from_iter(children(&folder_of(&self.file(pid))).map(minute));
        minutes.sort();
        minutes
    }
}

fn bytes_under(path: &Path) -> u64 {
    children(path).map(|it| bytes_under(&it)).sum::<u64>() + bytes_on_disk(path)
}

#[test]
fn a_replaced_snapshot_is_kept_whole_and_compressed_if_it_is_large() {
    let mut state = State::new();
    for (pid, locations, is_compressed) in [(1, 1, false), (2, 1000, true)] {
        let all = [1, 2].map(|minute| state.snapshot(pid, minute * MINUTE, 5, locations));
        all.iter().for_each(|it| _ = state.store.write(it).unwrap());
        let name = Entry { is_compressed, ..Entry::of(&all[0]) }.name();
        assert_eq!(Snapshot::read(&folder_of(&state.file(pid)).join(name)).unwrap(), all[0]);
        assert_eq!(Snapshot::read(&state.file(pid)).unwrap(), all[1]);
    }
}

#[test]
fn a_later_daemon_goes_on_thinning_and_spares_the_peak_and_the_last_before_the_end() {
    let mut state = State::new();
    for minute in (10..=150).step_by(10) {
        let live = if minute == 80 { 1 << 30 } else { minute };
        state.store.write(&state.snapshot(1, minute * MINUTE, live, 1)).unwrap();
    }
    // As a last profile that has waited for room.
    let mut state = State::restarted(state);
    state.write(1, 151 * MINUTE, Ending::Exited);
    for (hours, minutes) in [(3, &[10, 60, 80, 120, 130, 140, 150][..]), (48 + 3, &[10, 80, 150])] {
        state.expire(ROOMY, hours * HOUR);
        assert_eq!(state.minutes(1), minutes);
    }
    let mut state = State::restarted(state);
    state.expire(Retention { max_age: Duration::from_hours(1), ..ROOMY }, 3 * HOUR);
    assert_eq!(state.minutes(1), [150]);
}

#[test]
fn the_history_gets_coarser_so_that_the_store_stays_inside_its_size_between_expiries() {
    let (mut state, retention) = (State::new(), Retention { max_bytes: 1 << 20, ..ROOMY });
    state.write(9, 0, Ending::Exited);
    state.expire(retention, 0);
    for minute in (30..=24 * 60).step_by(30) {
        for pid in 1..=5 {
            state.write(pid, minute * MINUTE, Ending::Running);
            assert!(bytes_under(state.root.path()) <= retention.max_bytes);
        }
    }
    assert_eq!(state.expire(retention, 24 * HOUR), bytes_under(state.root.path()));
    assert!(state.file(9).exists());
    for pid in 1..=5 {
        let minutes = state.minutes(pid);
        assert!(minutes.len() < 24 && minutes.contains(&(12 * 60)), "{minutes:?}");
    }
}

#[test]
fn only_an_outline_takes_room_from_old_profiles_and_nothing_from_recent_ones() {
    for (hours_since_their_end, has_outline) in [(2, true), (0, false)] {
        let mut state = State::new();
        (100..200).for_each(|pid| state.write(pid, 0, Ending::Exited));
        for file in children(&state.store.profiles).flat_map(|it| children(&it)) {
            let ended = std::time::SystemTime::now() - Duration::from_hours(hours_since_their_end);
            File::open(file).unwrap().set_modified(ended).unwrap();
        }
        let now = Time::now().0 - state.start;
        state.write(1, now - 20 * HOUR, Ending::Running);
        let max_bytes = bytes_under(state.root.path());
        (0..40).rev().for_each(|ago| state.write(1, now - ago * HOUR / 2, Ending::Running));

        assert!(state.expire(Retention { max_bytes, ..ROOMY }, now) <= max_bytes);
        let (kept, ended) =
            (state.minutes(1).len(), (100..200).filter(|&it| state.file(it).exists()));
        assert_eq!(((4..15).contains(&kept), kept == 0), (has_outline, !has_outline), "{kept}");
        assert_eq!(ended.count() < 100, has_outline);
    }
}

#[test]
fn a_failed_write_or_a_kill_leaves_no_entry_under_a_wrong_name() {
    let mut state = State::new();
    state.write(1, MINUTE, Ending::Running);
    // The snapshot is replaced, and the next file is not.
    let [raw, ..] = export::derived_files(&state.file(1));
    fs::remove_file(&raw).and_then(|()| fs::create_dir(&raw)).unwrap();
    assert!(state.store.write(&state.snapshot(1, 2 * MINUTE, 7, 1)).is_err());
    fs::remove_dir(&raw).unwrap();
    state.write(1, 3 * MINUTE, Ending::Running);

    state.store.history.keep_before(&state.snapshot(1, 4 * MINUTE, 0, 1));
    fs::write(folder_of(&state.file(1)).join(".tmpHalf"), "half").unwrap();
    let mut state = State::restarted(state);
    (0..2).for_each(|_| state.write(1, 4 * MINUTE, Ending::Exited));
    assert_eq!(state.minutes(1), [1, 2, 3]);
    assert_eq!(state.expire(ROOMY, 4 * MINUTE), bytes_under(state.root.path()));
}

#[test]
fn snapshots_follow_the_clock_when_it_is_set() {
    let mut state = State::new();
    let mut write = |minute, shown: i64, ending| {
        let mut snapshot = state.snapshot(1, minute * MINUTE, minute, 1);
        snapshot.capture.ending = ending;
        let now = state.start.strict_add_signed(shown * MINUTE as i64);
        state.store.follow_clock(&mut snapshot, now * 1_000_000);
        state.store.write(&snapshot).unwrap();
        state.minutes(1)
    };
    write(1, 1, Ending::Running);
    write(2, 602, Ending::Running);
    assert_eq!(write(3, 603, Ending::Running), [1, 602]);
    assert_eq!(write(4, 544, Ending::Running), [-59, 542, 543]);
    write(5, 900, Ending::Exited);
    let last = Snapshot::read(&state.file(1)).unwrap().capture.time();
    assert_eq!(last, Time(state.start + 545 * MINUTE));
}
