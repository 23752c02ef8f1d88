//! The attach quota: chooses which processes get links when more want them than a file may have.
//!
//! Three quarters of a file's quota is pinned to the processes that hold or gain the most memory.
//! The other processes share the rest round robin. Busy ones need a link only for their windows,
//! so half of that rest goes to them first.

use std::hash::Hash;
use std::time::Duration;

use rustc_hash::FxHashMap;

use super::Phase;

/// A first turn comes for everyone within about this long.
const FIRST_ROUND: Duration = Duration::from_secs(35);
const MIN_TURN: Duration = Duration::from_millis(200);

/// Later turns are longer among more processes, because the kernel visits every process of a
/// file for each probe that comes or goes.
const LONG_TURN: Duration = Duration::from_secs(10);
const LONG_TURN_FOR_EACH_PROCESS: Duration = Duration::from_millis(120);

/// A pinned process stays so until another is this much larger, since a detach censors its blocks.
const PINNED_BONUS: f64 = 1.5;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Grant {
    #[default]
    None,
    RoundRobin,
    Pinned,
}

pub(super) struct Request<'a, File> {
    pub files: &'a [File],
    /// Infinite for one that must have links.
    pub score: f64,
    pub grant: Grant,
    /// For how long it has had its grant, or been without one.
    pub since: Duration,
    pub has_had_a_turn: bool,
    /// A young process displaces no other.
    pub is_young: bool,
    /// For a busy process: its phase, and whether it could pay for a window now.
    pub busy: Option<(Phase, bool)>,
}

/// Gives each request's new grant. `processes` also counts those that make no request this time.
pub(super) fn assign<File: Hash + Eq>(
    requests: &[Request<File>],
    processes: usize,
    links_per_file: usize,
) -> Vec<Grant> {
    let mut grants = vec![Grant::None; requests.len()];
    let mut taken: FxHashMap<&File, usize> = FxHashMap::default();
    let mut order: Vec<usize> = (0..requests.len()).collect();
    let mut hand_out = |order: &[usize], grant, limit: usize| {
        for &index in order {
            let request = &requests[index];
            let has_room =
                request.files.iter().all(|file| taken.get(file).copied().unwrap_or(0) < limit);
            if grants[index] == Grant::None && (has_room || request.score.is_infinite()) {
                grants[index] = grant;
                request.files.iter().for_each(|file| *taken.entry(file).or_default() += 1);
            }
        }
    };

    let score = |index: usize| {
        requests[index].score
            * if requests[index].grant == Grant::Pinned { PINNED_BONUS } else { 1.0 }
    };
    order.sort_by(|&a, &b| score(b).total_cmp(&score(a)));
    let turns = links_per_file.div_ceil(4);
    let may_only_fill_in = |&mut index: &mut usize| {
        let Request { is_young, grant, score, .. } = requests[index];
        is_young && grant == Grant::None && score.is_finite()
    };
    let young = Vec::from_iter(order.extract_if(.., may_only_fill_in));
    hand_out(&order, Grant::Pinned, links_per_file - turns);

    let rank_as_busy = |&index: &usize| {
        let Request { grant, since, busy, .. } = requests[index];
        let rank = match (busy?, grant != Grant::None) {
            ((Phase::Off, true), true) => (0, since),
            ((Phase::On, _), true) if since < LONG_TURN => (0, since),
            ((Phase::Off, true), false) => (1, Duration::MAX - since),
            (_, true) => (2, since),
            (_, false) => return None,
        };
        Some((rank, index))
    };
    let mut busy = Vec::from_iter(order.iter().filter_map(rank_as_busy));
    busy.sort_unstable();
    let busy = Vec::from_iter(busy.into_iter().map(|(_, index)| index));
    hand_out(&busy, Grant::RoundRobin, links_per_file - turns.div_ceil(2));

    let short_turn = (FIRST_ROUND * turns.min(processes) as u32 / processes.max(1) as u32)
        .clamp(MIN_TURN, LONG_TURN);
    let long_turn = LONG_TURN.max(LONG_TURN_FOR_EACH_PROCESS * processes as u32);
    order.sort_by_cached_key(|&index| {
        let Request { grant, since, has_had_a_turn, .. } = requests[index];
        match (grant != Grant::None, has_had_a_turn) {
            (true, _) if since < short_turn => (0, since),
            (false, false) => (1, Duration::MAX - since),
            (true, _) if since < long_turn => (2, since),
            (false, true) => (3, Duration::MAX - since),
            (true, _) => (4, since),
        }
    });
    hand_out(&[order, young].concat(), Grant::RoundRobin, links_per_file);
    grants
}

#[cfg(test)]
mod tests {
    use super::*;

    const STEP: Duration = Duration::from_millis(100);

    fn requests(count: u32, file: &[u8]) -> impl Iterator<Item = Request<'_, u8>> {
        (0..count).map(move |score| Request {
            files: file,
            score: score.into(),
            grant: Grant::None,
            since: Duration::ZERO,
            has_had_a_turn: false,
            is_young: false,
            busy: None,
        })
    }

    /// Returns how many grants were made.
    fn run(requests: &mut [Request<u8>], time: Duration) -> u32 {
        let mut granted = 0;
        for _ in 0..time.as_millis() / STEP.as_millis() {
            let grants = assign(requests, requests.len(), 32);
            let on_first_file = grants
                .iter()
                .zip(&*requests)
                .filter(|(grant, it)| **grant != Grant::None && it.files == [0]);
            assert!(on_first_file.count() <= 32);
            for (request, grant) in requests.iter_mut().zip(grants) {
                let has_moved = (request.grant == Grant::None) != (grant == Grant::None);
                granted += u32::from(has_moved && grant != Grant::None);
                request.since = if has_moved { STEP } else { request.since + STEP };
                request.has_had_a_turn |= grant != Grant::None;
                request.grant = grant;
            }
        }
        granted
    }

    #[test]
    fn everyone_has_a_turn_within_a_minute_and_the_largest_never_leave() {
        let mut requests: Vec<_> = requests(500, &[0]).collect();
        assert!(run(&mut requests, Duration::from_secs(45)) <= 520);
        assert!(requests.iter().all(|request| request.has_had_a_turn));
        assert!(requests[476..].iter().all(|request| request.since == Duration::from_secs(45)));
        assert!((24..=40).contains(&run(&mut requests, Duration::from_secs(240))));
    }

    #[test]
    fn a_young_process_takes_only_a_free_link() {
        for (others, expected) in [(31, Grant::RoundRobin), (32, Grant::None)] {
            let mut requests: Vec<_> = requests(others + 1, &[0]).collect();
            requests[others as usize].is_young = true;
            assert_eq!(assign(&requests, requests.len(), 32)[others as usize], expected);
        }
    }

    #[test]
    fn with_enough_links_on_each_file_nobody_moves() {
        let mut requests: Vec<_> = requests(32, &[0]).chain(requests(32, &[1])).collect();
        assert_eq!(run(&mut requests, Duration::from_secs(60)), 64);
    }
}
