//! Finds what the first and the last reading do not show: a steady rise, and a cleanup at the exit.

use crate::snapshot::MemoryParts;

/// A cleanup this close to the end is at the exit, however short the run.
const EXIT_NS: u64 = 100_000_000;

/// The readings from the last one in the first half on.
pub fn later_half(readings: &[MemoryParts]) -> &[MemoryParts] {
    let middle_ns = readings.last().map_or(0, |it| it.time_ns / 2);
    &readings[readings.iter().rposition(|it| it.time_ns <= middle_ns).unwrap_or(0)..]
}

/// The bytes that the program itself can give back.
pub fn in_use(reading: &MemoryParts) -> u64 {
    reading.live_heap.unwrap_or(0).saturating_add(reading.own_mappings.unwrap_or(0))
}

/// The readings up to the peak, if the program freed three quarters of its growth in the last fifth
/// of its run.
pub fn before_cleanup(readings: &[MemoryParts]) -> Option<&[MemoryParts]> {
    let [first, .., last] = readings else { return None };
    let grown = |it: &MemoryParts| in_use(it).saturating_sub(in_use(first));
    let (at, peak) = readings.iter().enumerate().max_by_key(|it| grown(it.1))?;
    let still_full = readings.iter().rfind(|it| grown(it) >= grown(peak) / 10 * 9)?;
    let is_late = still_full.time_ns >= start_of_exit(last);
    let is_known = last.live_heap.is_some() && last.own_mappings.is_some();
    (is_known && is_late && grown(last) < grown(peak) / 4).then(|| &readings[..=at])
}

/// Whether the allocator got its free memory at the exit, and next to no block is left. That shows
/// a cleanup even if the peak fell between two readings.
pub fn ends_emptied(readings: &[MemoryParts]) -> bool {
    let [first, .., last] = readings else { return false };
    let before = readings.iter().rfind(|it| it.time_ns <= start_of_exit(last)).unwrap_or(first);
    let held = |it: &MemoryParts| it.allocator_held.unwrap_or(0);
    last.live_heap.is_some_and(|it| it < held(last) / 32) && held(before) < held(last) / 2
}

fn start_of_exit(last: &MemoryParts) -> u64 {
    last.time_ns.saturating_sub(EXIT_NS.max(last.time_ns / 5))
}

/// Whether the live heap rises in each third of the time, and never falls far.
pub fn rises_steadily(readings: &[MemoryParts]) -> bool {
    let [first, .., last] = readings else { return false };
    let live = |it: &MemoryParts| it.live_heap.unwrap_or(0);
    let rise = live(last).saturating_sub(live(first));
    let third_ns = last.time_ns.saturating_sub(first.time_ns) / 3;
    let after = |thirds: u64| {
        let time_ns = first.time_ns + thirds * third_ns;
        readings.iter().rfind(|it| it.time_ns <= time_ns).map_or(0, live)
    };
    let steps = [live(first), after(1), after(2), live(last)];
    let mut highest = 0;
    steps.windows(2).all(|it| it[1].saturating_sub(it[0]) > rise / 10)
        && readings.iter().all(|it| {
            highest = live(it).max(highest);
            highest - live(it) <= rise / 4
        })
}
