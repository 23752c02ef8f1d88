//! Decides which earlier snapshots stay, from their names alone.
//!
//! Time is cut into steps of several lengths, each a multiple of the one before. Of each step the
//! last snapshot stays, since that is the one to show for the step's end.

use std::time::Duration;

use profiler_profile::history::{Entry, Time};

const MINUTE: Duration = Duration::from_mins(1);
const HOUR: Duration = Duration::from_hours(1);
const DAY: Duration = Duration::from_hours(24);

/// From this age on, only one snapshot stays for each such step.
const TIERS: [(Duration, Duration); 3] =
    [(Duration::from_hours(48), DAY), (HOUR, HOUR), (Duration::from_mins(5), MINUTE)];

/// The steps between the tiers' let a history get coarser gradually when room is short.
const STEP_MINUTES: [u64; 11] = [1, 5, 15, 60, 180, 360, 720, 1440, 2880, 5760, 11_520];

/// An outline has about this many snapshots for each doubling of the age.
const OUTLINE_STEPS: f64 = 4.0;

/// What a snapshot is worth. When room is short, the least goes first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Worth {
    /// Whether it is spared, or one of the few that roughly cover a running process's past.
    pub is_outline: bool,
    score: u64,
}

/// An entry, and the room that its file takes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Kept {
    pub entry: Entry,
    pub bytes: u64,
}

/// Gives each one's worth, or `None` if its age has made it needless. `latest` is the snapshot
/// that follows them, if the process still runs.
pub fn appraise(
    kept: &[Kept],
    latest: Option<Entry>,
    now: Time,
) -> impl Iterator<Item = Option<Worth>> {
    let all = kept.iter().map(|it| it.entry).chain(latest);
    // The first to reach the heap's peak directly follows it, however brief that was.
    let highest = [0, 1, 2].map(|level| {
        let earliest_last = all.clone().rev();
        earliest_last.max_by_key(|it| it.levels.all()[level]).map(|it| it.time)
    });
    kept.iter().enumerate().map(move |(index, &Kept { entry: Entry { time, .. }, bytes })| {
        let next = kept.get(index + 1).map(|it| it.entry).or(latest);
        let is_spared = index == 0 || next.is_none() || highest.contains(&Some(time));
        let step = longest_step_between(time, next.filter(|_| !is_spared).map(|it| it.time));
        let age = now.since(time);
        if TIERS.iter().any(|&(from, least)| age >= from && step < least) {
            return None;
        }
        // With the hour added, minutes give way before last night's hours do.
        let share = step.div_duration_f64(age + HOUR);
        let is_outline = is_spared || (latest.is_some() && share * OUTLINE_STEPS >= 1.0);
        // So one process's huge snapshots cannot take the room of everybody else's.
        let score = 1e12 * share / (bytes.max(1) as f64).sqrt();
        Some(Worth { is_outline, score: score as u64 })
    })
}

/// The longest step that ends at or after `time`, and before `next`.
fn longest_step_between(time: Time, next: Option<Time>) -> Duration {
    let ends = |&&minutes: &&u64| {
        let step = |time: Time| time.0.div_ceil(minutes * 60_000);
        next.is_none_or(|next| step(time) != step(next))
    };
    let longest = STEP_MINUTES.iter().take_while(ends).last();
    longest.map_or(Duration::from_secs(1), |&it| Duration::from_mins(it))
}

#[cfg(test)]
mod tests {
    use profiler_profile::history::Levels;

    use super::*;

    const START: u64 = 1_800_000_000_000;

    /// Thins after each snapshot, as the daemon does. Returns all entries and those that stay.
    fn thinned(entries: impl Iterator<Item = Entry>) -> (Vec<Entry>, Vec<Kept>) {
        let (all, mut kept) = (Vec::from_iter(entries), Vec::new());
        for pair in all.windows(2) {
            kept.push(Kept { entry: pair[0], bytes: 4096 });
            let worths = Vec::from_iter(appraise(&kept, Some(pair[1]), pair[1].time));
            let mut worths = worths.into_iter();
            kept.retain(|_| worths.next().unwrap().is_some());
        }
        (all, kept)
    }

    fn week(seed: u64) -> impl Iterator<Item = Entry> {
        let (mut random, mut time) = (fastrand::Rng::with_seed(seed), START);
        (0..7 * 24 * 60 * 3).map(move |_| {
            time += random.u64(10_000..30_000);
            Entry { time: Time(time), ..Entry::default() }
        })
    }

    fn at_or_before(entries: impl Iterator<Item = Entry>, time: u64) -> Option<Time> {
        entries.map(|it| it.time).filter(|it| it.0 <= time).max()
    }

    #[test]
    fn each_tier_answers_for_its_round_times_as_if_nothing_were_thinned() {
        let (all, kept) = thinned(week(1));
        let now = all.last().unwrap().time.0;
        for (reach, step) in [(300, 1), (3600, 60), (48 * 3600, 3600), (6 * 86_400, 86_400)] {
            let (reach, step) = (reach * 1000, step * 1000);
            let first = (now - reach + 30_000).next_multiple_of(step);
            for time in (first..now).step_by(step as usize) {
                let found = at_or_before(kept.iter().map(|it| it.entry), time);
                assert_eq!(found, at_or_before(all.iter().copied(), time));
            }
        }
        assert!(kept.len() <= 30 + 56 + 48 + 6 + 1, "{}", kept.len());
    }

    #[test]
    fn the_first_the_peaks_and_the_last_before_the_end_are_spared() {
        let levels = |index| Levels {
            live: if index == 700 { 9 } else { 1 },
            peak: if index >= 1500 { 20 } else { 9 },
            resident: if index == 2300 { 9 } else { 1 },
        };
        let entries = week(2).take(3000).enumerate();
        let (all, kept) = thinned(entries.map(|(at, it)| Entry { levels: levels(at), ..it }));
        let worths = appraise(&kept, None, Time(START + 6 * 86_400_000));
        let outline = kept.iter().zip(worths).filter(|it| it.1.is_some_and(|it| it.is_outline));
        let spared = [0, 700, 1500, 2300, 2998].map(|index| all[index]);
        assert_eq!(Vec::from_iter(outline.map(|it| it.0.entry)), spared);
    }

    #[test]
    fn what_is_worth_most_still_covers_every_age() {
        let (all, kept) = thinned(week(3));
        let latest = *all.last().unwrap();
        let mut ranked = Vec::from_iter(appraise(&kept, Some(latest), latest.time).zip(&kept));
        ranked.sort();
        let best = &ranked[ranked.len() - 30..];
        for hours in 1..160 {
            let time = latest.time.0 - hours * 3_600_000;
            let found = at_or_before(best.iter().map(|it| it.1.entry), time).unwrap();
            assert!(Time(time).since(found) <= HOUR * (hours as u32 + 2) / 2, "{hours} h");
        }
    }
}
