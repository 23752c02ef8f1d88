//! Chooses the processes that get links, where more want them than one file should carry.
//!
//! Three quarters of a file's seats go to the processes that hold or gain the most memory. The
//! others take turns in the rest.

use std::hash::Hash;
use std::time::Duration;

use rustc_hash::FxHashMap;

/// A first turn comes for everyone within about this long.
const FIRST_ROUND: Duration = Duration::from_secs(35);
const SHORTEST_TURN: Duration = Duration::from_millis(200);

/// Later turns are longer in a larger crowd, as the kernel visits every process of a file for each
/// probe that comes or goes.
const LONG_TURN: Duration = Duration::from_secs(10);
const LONG_TURN_FOR_EACH_CLAIM: Duration = Duration::from_millis(120);

/// A holder keeps its seat until another is this much larger, as leaving censors its blocks.
const HOLDERS_BONUS: f64 = 1.5;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Seat {
    None,
    Turn,
    Held,
}

pub(super) struct Claim<'a, File> {
    pub files: &'a [File],
    /// Infinite for one that must have a seat.
    pub score: f64,
    pub seat: Seat,
    /// For how long it has had a seat, or been without.
    pub since: Duration,
    pub has_had_a_turn: bool,
    /// Such a one takes nobody's seat.
    pub is_young: bool,
}

/// Each claim's new seat.
pub(super) fn assign<File: Hash + Eq>(claims: &[Claim<File>], seats_per_file: usize) -> Vec<Seat> {
    let mut seats = vec![Seat::None; claims.len()];
    let mut taken: FxHashMap<&File, usize> = FxHashMap::default();
    let mut order: Vec<usize> = (0..claims.len()).collect();
    let mut hand_out = |order: &[usize], seat, most: usize| {
        for &index in order {
            let claim = &claims[index];
            let has_room =
                claim.files.iter().all(|file| taken.get(file).copied().unwrap_or(0) < most);
            if seats[index] == Seat::None && (has_room || claim.score.is_infinite()) {
                seats[index] = seat;
                claim.files.iter().for_each(|file| *taken.entry(file).or_default() += 1);
            }
        }
    };

    let score = |index: usize| {
        claims[index].score * if claims[index].seat == Seat::Held { HOLDERS_BONUS } else { 1.0 }
    };
    order.sort_by(|&a, &b| score(b).total_cmp(&score(a)));
    let turns = seats_per_file.div_ceil(4);
    let may_only_fill_in = |&mut index: &mut usize| {
        let Claim { is_young, seat, score, .. } = claims[index];
        is_young && seat == Seat::None && score.is_finite()
    };
    let young = Vec::from_iter(order.extract_if(.., may_only_fill_in));
    hand_out(&order, Seat::Held, seats_per_file - turns);

    let short_turn =
        (FIRST_ROUND * turns as u32 / claims.len().max(1) as u32).clamp(SHORTEST_TURN, LONG_TURN);
    let long_turn = LONG_TURN.max(LONG_TURN_FOR_EACH_CLAIM * claims.len() as u32);
    order.sort_by_key(|&index| {
        let Claim { seat, since, has_had_a_turn, .. } = claims[index];
        match (seat != Seat::None, has_had_a_turn) {
            (true, _) if since < short_turn => (0, since),
            (false, false) => (1, Duration::MAX - since),
            (true, _) if since < long_turn => (2, since),
            (false, true) => (3, Duration::MAX - since),
            (true, _) => (4, since),
        }
    });
    hand_out(&[order, young].concat(), Seat::Turn, seats_per_file);
    seats
}

#[cfg(test)]
mod tests {
    use super::*;

    const STEP: Duration = Duration::from_millis(100);

    fn claims(count: u32, file: &[u8]) -> impl Iterator<Item = Claim<'_, u8>> {
        (0..count).map(move |score| Claim {
            files: file,
            score: score.into(),
            seat: Seat::None,
            since: Duration::ZERO,
            has_had_a_turn: false,
            is_young: false,
        })
    }

    /// Returns how many claims were seated.
    fn run(claims: &mut [Claim<u8>], time: Duration) -> u32 {
        let mut seated = 0;
        for _ in 0..time.as_millis() / STEP.as_millis() {
            let seats = assign(claims, 32);
            let on_first_file = seats
                .iter()
                .zip(&*claims)
                .filter(|(seat, it)| **seat != Seat::None && it.files == [0]);
            assert!(on_first_file.count() <= 32);
            for (claim, seat) in claims.iter_mut().zip(seats) {
                let has_moved = (claim.seat == Seat::None) != (seat == Seat::None);
                seated += u32::from(has_moved && seat != Seat::None);
                claim.since = if has_moved { STEP } else { claim.since + STEP };
                claim.has_had_a_turn |= seat != Seat::None;
                claim.seat = seat;
            }
        }
        seated
    }

    #[test]
    fn everyone_has_a_turn_within_a_minute_and_the_largest_never_leave() {
        let mut claims: Vec<_> = claims(500, &[0]).collect();
        assert!(run(&mut claims, Duration::from_secs(45)) <= 520);
        assert!(claims.iter().all(|claim| claim.has_had_a_turn));
        assert!(claims[476..].iter().all(|claim| claim.since == Duration::from_secs(45)));
        assert!((24..=40).contains(&run(&mut claims, Duration::from_secs(240))));
    }

    #[test]
    fn a_young_process_takes_only_a_free_seat() {
        for (others, expected) in [(31, Seat::Turn), (32, Seat::None)] {
            let mut claims: Vec<_> = claims(others + 1, &[0]).collect();
            claims[others as usize].is_young = true;
            assert_eq!(assign(&claims, 32)[others as usize], expected);
        }
    }

    #[test]
    fn with_enough_seats_on_each_file_nobody_moves() {
        let mut claims: Vec<_> = claims(32, &[0]).chain(claims(32, &[1])).collect();
        assert_eq!(run(&mut claims, Duration::from_secs(60)), 64);
    }
}
