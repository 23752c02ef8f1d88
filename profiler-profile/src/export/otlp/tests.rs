use std::collections::BTreeSet;

use super::*;
use crate::snapshot::{Context, Ending, Frame, Location};

const NOW: u64 = 1_000_000 * MINUTE;

/// Each context has a function of its own, whose name has `name_bytes`, and 8-byte blocks.
fn snapshot(counts: &[u64], minutes: u64, name_bytes: usize) -> Snapshot {
    let mut snapshot = Snapshot::default();
    (snapshot.capture.started_unix_ns, snapshot.capture.duration_ns) = (NOW, minutes * MINUTE);
    for (&count, index) in counts.iter().zip(0..) {
        let frames = vec![Frame { function: format!("{index:x<name_bytes$}"), source: None }];
        snapshot.locations.push(Location { offset: index.into(), frames, ..Location::default() });
        let mut context = Context { stack: [index].into(), ..Context::default() };
        (context.stats.mib.alloc_count, context.stats.mib.total_size) = (count, 8 * count);
        (context.stats.live_count, context.stats.live_bytes) = (1, 8);
        snapshot.contexts.push(context);
    }
    snapshot
}

/// The profiles with the names of their sample types.
fn export(snapshot: Snapshot, sent: &mut Deltas) -> Vec<(String, Profile)> {
    let (mut all, now) = (Vec::new(), snapshot.capture.taken_unix_ns());
    requests(snapshot, sent, now, |Request { body, profiles, .. }| {
        assert!(body.len() < 2_000_000, "{}", body.len());
        let mut request = ExportProfilesServiceRequest::decode(&*body).unwrap();
        let strings = request.dictionary.unwrap().string_table;
        let own = request.resource_profiles.remove(0).scope_profiles.remove(0).profiles;
        assert_eq!(own.len() as u64, profiles);
        all.extend(
            own.into_iter()
                .map(|it| (strings[it.sample_type.unwrap().type_strindex as usize].clone(), it)),
        );
    });
    all
}

fn total(profiles: &[(String, Profile)], kind: &str) -> i64 {
    profiles
        .iter()
        .filter(|it| it.0 == kind)
        .flat_map(|it| &it.1.samples)
        .map(|it| it.values[0])
        .sum()
}

#[test]
fn allocations_are_sent_once_even_if_estimates_fall_or_names_change() {
    let mut sent = Deltas::default();
    let mut next = |snapshot| {
        let profiles = export(snapshot, &mut sent);
        ["alloc_objects", "alloc_space", "inuse_space"].map(|kind| total(&profiles, kind))
    };
    assert_eq!(next(snapshot(&[10], 1, 4)), [10, 80, 8]);
    assert_eq!(next(snapshot(&[7, 5], 2, 4)), [5, 40, 16]);
    assert_eq!(next(snapshot(&[12, 5], 3, 9)), [2, 16, 16]);

    // The next daemon finds three of the blocks alive, and sees one more allocated.
    let mut restarted = snapshot(&[4], 1, 4);
    (restarted.capture.started_unix_ns, restarted.capture.ending) = (NOW + 1, Ending::Exited);
    let earlier = restarted.contexts[0].stats.uncertainty.get_or_insert_default();
    (earlier.earlier_count, earlier.earlier_bytes) = (3, 24);
    assert_eq!(next(restarted), [1, 8, 8]);
}

#[test]
fn a_delta_covers_the_time_since_the_last_but_never_begins_too_long_ago() {
    let mut sent = Deltas::default();
    for (minutes, span) in [(2, 2), (3, 1), (600, 30)] {
        for (kind, profile) in export(snapshot(&[minutes], minutes, 4), &mut sent) {
            let span = if kind.starts_with("alloc") { span } else { 0 };
            let expected = (NOW + (minutes - span) * MINUTE, span * MINUTE);
            assert_eq!((profile.time_unix_nano, profile.duration_nano), expected);
        }
    }
}

#[test]
fn an_estimate_after_lower_bounds_covers_their_time_too() {
    let mut sent = Deltas::default();
    for (minutes, is_understated, span) in
        [(1, false, 1), (2, true, 1), (3, true, 1), (4, false, 3), (5, false, 1)]
    {
        let mut snapshot = snapshot(&[minutes], minutes, 4);
        snapshot.capture.coverage.is_understated = is_understated;
        assert_eq!(export(snapshot, &mut sent)[0].1.duration_nano, span * MINUTE);
    }
}

#[test]
fn an_empty_heap_is_sent_as_levels_without_samples() {
    let profiles = export(snapshot(&[], 1, 4), &mut Deltas::default());
    let sizes = Vec::from_iter(profiles.iter().map(|it| (&*it.0, it.1.samples.len())));
    assert_eq!(sizes, [("inuse_objects", 0), ("inuse_space", 0)]);
}

#[test]
fn a_large_profile_is_split_and_loses_nothing() {
    let mut few_names = snapshot(&[3; 200], 1, 4);
    let pairs = (0..200).flat_map(|a| (0..200).map(move |b| [a, b]));
    let mut context = few_names.contexts[0].clone();
    (context.stats.live_count, context.stats.live_bytes) = (0, 0);
    few_names.contexts = pairs.map(|it| Context { stack: it.into(), ..context.clone() }).collect();
    let mut one_stack = snapshot(&[3; 100], 1, 60_000);
    one_stack.contexts[0].stack = (0..100).collect();

    for snapshot in [few_names, snapshot(&[3; 3000], 1, 2000), one_stack] {
        let expected = 3 * snapshot.contexts.len() as i64;
        let profiles = export(snapshot, &mut Deltas::default());
        assert_eq!(total(&profiles, "alloc_objects"), expected);
        assert!(profiles.len() > 4 && profiles.iter().all(|it| it.1.samples.len() <= MAX_SAMPLES));
        let ids = BTreeSet::from_iter(profiles.iter().map(|it| &it.1.profile_id));
        let times = BTreeSet::from_iter(profiles.iter().map(|it| (&it.0, it.1.time_unix_nano)));
        assert_eq!((ids.len(), times.len()), (profiles.len(), profiles.len()));
    }
}

#[test]
fn the_live_heap_of_windows_is_a_lower_bound() {
    let mut windows = snapshot(&[3], 1, 4);
    windows.capture.coverage.unprobed_ns = 1;
    let view = View::new(&windows);
    let bases = [0, 1, 2, 3].map(|kind| Part::new(&view).basis(kind));
    assert_eq!(bases, ["estimate", "estimate", "lower_bound", "lower_bound"]);
}
