//! A build's aggregate through restarts, kills and damaged files.

use std::time::SystemTime;

use profiler_memprof::indexed;
use profiler_profile::snapshot::{Context, Frame, Location, Merger, Module, SourcePosition};
use profiler_profile::{import, merge};
use tempfile::TempDir;

use super::MergeUser::{All, First, Uid};
use super::*;

struct State(TempDir);

fn snapshot(pid: u32, ending: Ending, alloc_count: u64) -> Snapshot {
    let frame = Frame { function: "make".into(), source: Some(SourcePosition::default()) };
    let mut snapshot = Snapshot {
        modules: vec![Module { build_id: vec![0xab], is_main: true, ..Module::default() }],
        locations: vec![Location { module: Some(0), offset: 0, frames: vec![frame], flow: None }],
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
    fn with_aggregate() -> Self {
        let state = Self::new();
        state.run(&[snapshot(1, Ending::Exited, 1)]);
        assert_eq!(state.run(&[snapshot(2, Ending::Exited, 10)]), 11);
        age(&state.in_build(""), 1);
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
        self.merge_for(store, &[])
    }

    fn merge_for(&self, store: &mut Store, users: &[MergeUser]) -> u64 {
        store.merge_builds(ColdRule::default(), &MergeUsers::new(users)).unwrap();
        let merged = indexed::read(&fs::read(self.in_build("merged.profdata")).unwrap()).unwrap();
        let count = merged.contexts().map(|context| context.mib.alloc_count).sum();
        assert_eq!(allocations(&[self.in_build("")]).unwrap(), count);
        count
    }

    fn in_build(&self, name: &str) -> PathBuf {
        self.0.path().join("builds/ab").join(name)
    }

    fn in_aggregate(&self, name: &str) -> PathBuf {
        self.in_build("users/0").join(name)
    }

    fn text(&self, name: &str) -> String {
        fs::read_to_string(self.in_build(name)).unwrap()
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

/// Sets the time of every file in a directory back.
fn age(folder: &Path, hours: u64) {
    for path in children(folder) {
        age(&path, hours);
        let time = SystemTime::now() - Duration::from_hours(hours);
        File::open(path).unwrap().set_modified(time).unwrap();
    }
}

/// What `memprofd merge` makes of these paths.
fn allocations(paths: &[PathBuf]) -> Result<u64> {
    let options = import::Options::default();
    let (sources, reader) =
        (&import::find(paths, &options, None)?, &mut import::Reader::new(&options)?);
    let sum = merge::to_snapshot(merge::Inputs { sources, reader, cold_rule: &|rule| rule })?;
    Ok(sum.contexts.iter().map(|it| it.stats.mib.alloc_count).sum())
}

/// The higher its pid, the later a recording began.
fn of_user(uid: u32, pid: u32, ending: Ending, alloc_count: u64) -> Snapshot {
    let mut snapshot = snapshot(pid, ending, alloc_count);
    (snapshot.process.uid, snapshot.capture.started_unix_ns) = (uid, pid.into());
    snapshot
}

#[test]
fn a_process_counts_once_though_it_is_stored_twice_and_the_clean_up_is_cut_short() {
    let state = State::new();
    let mut store = state.open();
    store.write(&snapshot(1, Ending::Running, 1)).unwrap();
    assert_eq!(state.merge(&mut store), 1);
    store.write(&snapshot(1, Ending::Exited, 10)).unwrap();
    assert_eq!(state.merge(&mut store), 10);
    drop(store);

    fs::create_dir(state.in_aggregate("ended-1")).unwrap();
    File::create(state.in_aggregate("ended-1/process-1-0-0")).unwrap();
    assert_eq!(state.run(&[snapshot(2, Ending::Exited, 200)]), 210);
    let left = BTreeSet::from_iter(children(&state.in_aggregate("")).map(|it| file_name(&it)));
    assert_eq!(Vec::from_iter(left), ["backup-2", "running", "sum-2"]);
}

#[test]
fn unreadable_sums_are_kept_and_cost_no_aggregate_even_when_its_profiles_are_gone() {
    for names in [&["sum-2"][..], &["backup-2"], &["sum-2", "backup-2"]] {
        for how in [CUT, NEWER_VERSION, Vec::clear] {
            let state = State::with_aggregate();
            state.expire_profiles();
            let damaged =
                Vec::from_iter(names.iter().map(|it| damage(&state.in_aggregate(it), how)));
            assert_eq!(state.run(&[snapshot(3, Ending::Exited, 100)]), 111, "{names:?}");
            assert_eq!(state.run(&[snapshot(4, Ending::Exited, 1000)]), 1111, "{names:?}");
            for (name, bytes) in names.iter().zip(damaged) {
                assert_eq!(
                    fs::read(state.in_aggregate(&format!("unreadable-{name}.aside"))).unwrap(),
                    bytes
                );
            }
        }
    }
}

#[test]
fn without_any_sum_a_process_that_was_running_still_counts_once() {
    let state = State::with_aggregate();
    assert_eq!(state.run(&[snapshot(3, Ending::Running, 100)]), 111);
    for name in ["sum-2", "backup-2"] {
        damage(&state.in_aggregate(name), CUT);
    }
    assert_eq!(state.run(&[snapshot(3, Ending::Exited, 200)]), 211);
    assert!(state.in_aggregate("merged.profdata.2.aside").exists());
    let found = import::files(&state.in_build("")).unwrap();
    assert_eq!(found, ["merged.evidence", "merged.profdata"].map(|it| state.in_build(it)));
}

#[test]
fn a_damaged_profile_costs_its_build_only_that_process_and_stays() {
    let state = State::with_aggregate();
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
    let state = State::with_aggregate();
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
    store.expire(retention, Time::now());
    assert_eq!(state.merge(&mut store), 1);
    store.expire(retention, Time::now());
    assert!(!written.folder.exists());
}

#[test]
fn the_first_user_stays_and_others_are_taken_in_only_as_configured() {
    let state = State::new();
    let exited = |uid, pid, count| of_user(uid, pid, Ending::Exited, count);
    assert_eq!(state.run(&[exited(5, 2, 10), exited(7, 1, 1)]), 1);
    state.expire_profiles();
    // Not even a recording that began earlier displaces a first user.
    assert_eq!(state.run(&[exited(0, 0, 100), exited(7, 3, 1)]), 2);
    assert_eq!([state.text("first-user"), state.text("merged-users")], ["7\n", "7\n"]);

    let mut store = state.open();
    store.write(&of_user(5, 4, Ending::Running, 1000)).unwrap();
    for (users, count) in [(&[All][..], 1112), (&[Uid(5)], 1010), (&[First, Uid(0)], 102), (&[], 2)]
    {
        store.reconsider_builds();
        assert_eq!(state.merge_for(&mut store, users), count, "{users:?}");
    }
    store.reconsider_builds();
    store.merge_builds(ColdRule::default(), &MergeUsers::new(&[Uid(9)])).unwrap();
    assert!(import::files(&state.in_build("")).is_err());
}

#[test]
fn a_set_user_id_program_counts_for_the_user_who_started_it() {
    let state = State::with_aggregate();
    let mut set_user_id = snapshot(3, Ending::Exited, 100);
    set_user_id.process.real_uid = Some(5);
    assert_eq!(state.run(&[set_user_id]), 11);
    assert_eq!(Snapshot::read(&state.snapshot_of(3)).unwrap().process.real_uid, Some(5));
}

#[test]
fn a_user_who_is_left_out_gets_in_through_no_recovery() {
    for users in [&[][..], &[All]] {
        let state = State::with_aggregate();
        let mut store = state.open();
        store.write(&of_user(5, 3, Ending::Exited, 100)).unwrap();
        state.merge_for(&mut store, users);
        drop(store);
        for name in ["users/0/sum-2", "users/0/backup-2", "users/5/sum-1", "users/5/backup-1"] {
            damage(&state.in_build(name), Vec::clear);
        }
        assert_eq!(state.run(&[]), 11);
        assert_eq!(state.merge_for(&mut state.open(), &[All]), 111);
    }
}

#[test]
fn a_users_full_sum_takes_no_room_from_another() {
    let state = State::with_aggregate();
    let mut full = of_user(5, 3, Ending::Exited, 100);
    full.locations = (0..aggregate::MAX_SUM_SIZE[2] as u64)
        .map(|offset| Location { module: Some(0), offset, ..Location::default() })
        .collect();
    state.open().write_making_room(&full).unwrap();
    let mut store = state.open();
    state.merge_for(&mut store, &[All]);
    store.write(&of_user(5, 4, Ending::Exited, 10_000)).unwrap();
    store.write(&of_user(6, 5, Ending::Exited, 1000)).unwrap();
    store.write(&of_user(0, 6, Ending::Exited, 1)).unwrap();
    assert_eq!(state.merge_for(&mut store, &[All]), 1112);
}

/// The released layout, with users 7 and 5 in its sum and user 6 running.
fn released() -> State {
    let state = State::new();
    let (profiles, mut merger) = (state.0.path().join(PROFILES), Merger::default());
    let parts = [(7, Ending::Exited, 1), (5, Ending::Exited, 10), (6, Ending::Running, 100)];
    for (pid, (uid, ending, count)) in (1..).zip(parts) {
        let part = of_user(uid, pid, ending, count);
        export::write_profile(&profiles, &part, RawVersion::V4).unwrap();
        if ending == Ending::Exited {
            merger.add(part);
        }
    }
    fs::create_dir_all(state.in_build("running")).unwrap();
    fs::hard_link(state.snapshot_of(3), state.in_build("running/process-3-0-0")).unwrap();
    export::write_snapshot(&state.in_build("sum-1"), merger.sum().unwrap()).unwrap();
    export::write_indexed(&state.in_build("merged.profdata"), merger.sum().unwrap()).unwrap();
    age(state.0.path(), 1);
    state
}

#[test]
fn a_mixed_aggregate_stays_whole_and_names_the_first_user() {
    let state = released();
    let later = [of_user(5, 4, Ending::Exited, 10_000), of_user(7, 5, Ending::Exited, 1000)];
    drop(state.open());
    age(&state.in_build(""), 1);
    assert_eq!(state.run(&later), 1111);
    assert_eq!(state.text("merged-users"), "mixed\n7\n");

    // Each lost sum gets back its own profiles only.
    for name in ["sum-2", "backup-2", "users/7/sum-1", "users/7/backup-1"] {
        damage(&state.in_build(name), Vec::clear);
    }
    assert_eq!(state.run(&[]), 1111);
}

#[test]
fn an_upgrade_that_stops_at_any_file_is_finished_by_the_next_daemon() {
    let later = [of_user(7, 5, Ending::Exited, 1000), of_user(5, 4, Ending::Exited, 10_000)];
    let files = ["first-user", "merged-users", "merged.evidence", "merged.profdata"];
    for name in files {
        let state = released();
        let mut store = state.open();
        later.iter().for_each(|it| drop(store.write(it).unwrap()));
        // A directory in a file's place ends the merge there, as a kill would.
        let (file, old) = (state.in_build(name), fs::read(state.in_build(name)));
        let _absent = fs::remove_file(&file);
        fs::create_dir(&file).unwrap();
        assert!(store.merge_builds(ColdRule::default(), &MergeUsers::new(&[All])).is_err());
        drop(store);
        fs::remove_dir(&file).unwrap();
        old.into_iter().for_each(|old| fs::write(&file, old).unwrap());

        assert_eq!(state.run(&[]), 1111, "{name}");
        assert_eq!(state.merge_for(&mut state.open(), &[All]), 11_111, "{name}");
    }
}

#[test]
fn retention_counts_each_users_aggregate_and_forgets_the_first_user_last() {
    let state = State::with_aggregate();
    state.run(&[of_user(5, 3, Ending::Exited, 100), of_user(6, 4, Ending::Exited, 100)]);
    state.expire_profiles();
    let expire = |max_bytes, hours| {
        state
            .open()
            .expire(Retention { max_bytes, max_age: Duration::from_hours(hours) }, Time::now())
    };
    let all = expire(u64::MAX, 9);
    age(&state.in_build("users/5"), 10);
    // The merged profile is younger, and keeps this one alive.
    age(&state.in_aggregate(""), 10);
    assert!(expire(u64::MAX, 9) < all);
    let exists = |name| state.in_build(name).exists();
    assert_eq!(["users/0", "users/5", "users/6"].map(exists), [true, false, true]);

    let first_user = state.in_build("first-user").metadata().unwrap().blocks() * 512;
    assert_eq!(expire(first_user, 9), first_user);
    assert_eq!(["merged.profdata", "users/0", "users/6"].map(exists), [false; 3]);
    let later = [of_user(5, 5, Ending::Exited, 100), of_user(0, 6, Ending::Exited, 1)];
    assert_eq!(state.run(&later), 1);

    for _evidence_and_then_first_user in 0..2 {
        age(&state.0.path().join(BUILDS), 10);
        expire(u64::MAX, 9);
    }
    assert!(!exists(""));
}

#[test]
fn builds_of_several_hosts_add_up_with_their_evidence_and_nothing_counts_twice() {
    let hosts = [("a", 1), ("b", 100)].map(|(boot_id, count)| {
        let state = State::new();
        let mut parts = [
            of_user(7, 1, Ending::Exited, count),
            of_user(7, 2, Ending::Running, 10 * count),
            of_user(5, 3, Ending::Exited, 10_000),
        ];
        parts.iter_mut().for_each(|it| it.process.boot_id = boot_id.into());
        state.run(&parts);
        state
    });
    let builds = hosts.each_ref().map(|it| it.in_build(""));
    let found = import::find(&builds, &Default::default(), None).unwrap();
    assert_eq!(Vec::from_iter(found.iter().map(|it| it.kind)), [import::FileKind::Snapshot; 2]);
    assert_eq!(allocations(&builds).unwrap(), 1111);

    let (root, [build, _]) = (hosts[0].0.path(), builds);
    assert_eq!(allocations(&[root.into()]).unwrap(), 10_011);
    assert_eq!(allocations(&[root.join(PROFILES), build.clone()]).unwrap(), 10_011);
    assert_eq!(allocations(&[build.join("merged.profdata"), build]).unwrap(), 11);
}
