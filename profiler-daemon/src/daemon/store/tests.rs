//! A build's history through restarts, kills and damaged files.

use std::time::SystemTime;

use profiler_memprof::indexed;
use profiler_profile::snapshot::{Context, Frame, Location, Module, SourcePosition};
use tempfile::TempDir;

use super::*;

struct State(TempDir);

fn snapshot(pid: u32, ending: Ending, alloc_count: u64) -> Snapshot {
    let frame = Frame { function: "make".into(), source: Some(SourcePosition::default()) };
    let mut snapshot = Snapshot {
        modules: vec![Module { build_id: vec![0xab], is_main: true, ..Module::default() }],
        locations: vec![Location { module: Some(0), offset: 0, frames: vec![frame] }],
        contexts: vec![Context { stack: [0].into(), ..Context::default() }],
        ..Snapshot::default()
    };
    (snapshot.process.pid, snapshot.capture.ending) = (pid, ending);
    snapshot.contexts[0].stats.mib.alloc_count = alloc_count;
    snapshot
}

impl State {
    fn new() -> Self {
        Self(TempDir::new().unwrap())
    }

    /// A store in which processes 1 and 2 have made 1 and 10 allocations, an hour ago.
    fn with_history() -> Self {
        let state = Self::new();
        state.run(&[snapshot(1, Ending::Exited, 1)]);
        assert_eq!(state.run(&[snapshot(2, Ending::Exited, 10)]), 11);
        let merged = File::open(state.in_build("merged.profdata")).unwrap();
        merged.set_modified(SystemTime::now() - Duration::from_hours(1)).unwrap();
        state
    }

    fn open(&self) -> Store {
        Store::open(self.0.path(), lock_folder(self.0.path()).unwrap()).unwrap()
    }

    /// One run of a daemon. Returns the allocations in the build's merged profile.
    fn run(&self, snapshots: &[Snapshot]) -> u64 {
        let mut store = self.open();
        snapshots.iter().for_each(|it| drop(store.write(it).unwrap()));
        self.merge(&mut store)
    }

    fn merge(&self, store: &mut Store) -> u64 {
        store.merge_builds(ColdRule::default()).unwrap();
        let merged = indexed::read(&fs::read(self.in_build("merged.profdata")).unwrap()).unwrap();
        merged.contexts().map(|context| context.mib.alloc_count).sum()
    }

    fn in_build(&self, name: &str) -> PathBuf {
        self.0.path().join("builds/ab").join(name)
    }

    fn snapshot_of(&self, pid: u32) -> PathBuf {
        snapshot_file(self.0.path(), &ProcessInfo { pid, ..ProcessInfo::default() })
    }

    fn expire_profiles(&self) {
        fs::remove_dir_all(self.0.path().join(PROFILES)).unwrap();
    }
}

/// Returns the file's new contents.
fn damage(file: &Path, how: fn(&mut Vec<u8>)) -> Vec<u8> {
    let mut bytes = fs::read(file).unwrap();
    how(&mut bytes);
    fs::write(file, &bytes).unwrap();
    bytes
}

const CUT: fn(&mut Vec<u8>) = |bytes| _ = bytes.pop();
const NEWER_VERSION: fn(&mut Vec<u8>) = |bytes| bytes[8] = 2;

#[test]
fn a_process_counts_once_though_it_is_stored_twice_and_the_clean_up_is_cut_short() {
    let state = State::new();
    let mut store = state.open();
    store.write(&snapshot(1, Ending::Running, 1)).unwrap();
    assert_eq!(state.merge(&mut store), 1);
    store.write(&snapshot(1, Ending::Exited, 10)).unwrap();
    assert_eq!(state.merge(&mut store), 10);
    drop(store);

    fs::create_dir(state.in_build("ended-1")).unwrap();
    File::create(state.in_build("ended-1/process-1-0-0")).unwrap();
    assert_eq!(state.run(&[snapshot(2, Ending::Exited, 200)]), 210);
    let left = BTreeSet::from_iter(children(&state.in_build("")).map(|it| file_name(&it)));
    assert_eq!(Vec::from_iter(left), ["backup-2", "merged.profdata", "running", "sum-2"]);
}

#[test]
fn unreadable_sums_are_kept_and_cost_no_history_even_when_its_profiles_are_gone() {
    for names in [&["sum-2"][..], &["backup-2"], &["sum-2", "backup-2"]] {
        for how in [CUT, NEWER_VERSION, Vec::clear] {
            let state = State::with_history();
            state.expire_profiles();
            let damaged = Vec::from_iter(names.iter().map(|it| damage(&state.in_build(it), how)));
            assert_eq!(state.run(&[snapshot(3, Ending::Exited, 100)]), 111, "{names:?}");
            assert_eq!(state.run(&[snapshot(4, Ending::Exited, 1000)]), 1111, "{names:?}");
            for (name, bytes) in names.iter().zip(damaged) {
                assert_eq!(
                    fs::read(state.in_build(&format!("unreadable-{name}.aside"))).unwrap(),
                    bytes
                );
            }
        }
    }
}

#[test]
fn without_any_sum_a_process_that_was_running_still_counts_once() {
    let state = State::with_history();
    assert_eq!(state.run(&[snapshot(3, Ending::Running, 100)]), 111);
    for name in ["sum-2", "backup-2"] {
        damage(&state.in_build(name), CUT);
    }
    assert_eq!(state.run(&[snapshot(3, Ending::Exited, 200)]), 211);
    assert!(state.in_build("merged.profdata.2.aside").exists());
    let found = profiler_profile::import::files(&state.in_build("")).unwrap();
    assert_eq!(found, [state.in_build("merged.profdata")]);
}

#[test]
fn a_damaged_profile_costs_its_build_only_that_process_and_stays() {
    let state = State::with_history();
    state.run(&[snapshot(3, Ending::Running, 100), snapshot(4, Ending::Running, 1000)]);
    let bytes = damage(&state.snapshot_of(3), CUT);
    assert_eq!(state.run(&[]), 1011);
    assert_eq!(fs::read(state.snapshot_of(3)).unwrap(), bytes);
}

#[test]
fn the_released_layout_opens_whole_and_gets_a_backup() {
    let state = State::new();
    for (name, alloc_count) in [("sum-7", 1), ("ended-8/a", 10), ("running/b", 100)] {
        fs::create_dir_all(state.in_build(name).parent().unwrap()).unwrap();
        let part = snapshot(1, Ending::Exited, alloc_count);
        export::write_snapshot(&state.in_build(name), &part).unwrap();
    }
    let profiles = state.0.path().join(PROFILES);
    export::write_profile(&profiles, &snapshot(5, Ending::Running, 1000), RawVersion::V4).unwrap();
    fs::hard_link(state.snapshot_of(5), state.in_build("running/process-5-0-0")).unwrap();
    assert_eq!(state.run(&[]), 1111);

    fs::remove_file(state.in_build("backup-8")).unwrap();
    assert_eq!(state.run(&[]), 1111);
    assert!(state.in_build("backup-9").exists());
}

#[test]
fn a_kill_after_the_snapshot_is_written_loses_neither_its_other_files_nor_its_share() {
    let state = State::with_history();
    state.open().write_making_room(&snapshot(3, Ending::Exited, 100)).unwrap();
    let derived = export::derived_files(&state.snapshot_of(3));
    assert!(!derived.iter().any(|file| file.exists()));

    let mut store = state.open();
    store.restore_derived_files().unwrap();
    assert!(derived.iter().all(|file| file.exists()));
    assert_eq!(state.merge(&mut store), 111);
}

#[test]
fn a_last_profile_that_fails_is_not_summed_before_it_is_written() {
    let state = State::new();
    let mut store = state.open();
    let obstacle = store.write(&snapshot(1, Ending::Running, 1)).unwrap().pprof;
    fs::remove_file(&obstacle).and_then(|()| fs::create_dir(&obstacle)).unwrap();
    assert!(store.write(&snapshot(1, Ending::Exited, 10)).is_err());
    state.merge(&mut store);
    fs::remove_dir(obstacle).unwrap();
    store.write(&snapshot(1, Ending::Exited, 10)).unwrap();
    assert_eq!(state.merge(&mut store), 10);
}

#[test]
fn an_old_profile_stays_until_its_build_has_it() {
    let state = State::new();
    let mut store = state.open();
    let written = store.write(&snapshot(1, Ending::Exited, 1)).unwrap();
    for file in written.files() {
        File::open(file).unwrap().set_modified(SystemTime::UNIX_EPOCH).unwrap();
    }
    let retention = Retention { max_bytes: u64::MAX, max_age: Duration::from_hours(1) };
    store.expire(retention);
    assert_eq!(state.merge(&mut store), 1);
    store.expire(retention);
    assert!(!written.folder.exists());
}
