//! A process's resident memory in the reports: its parts, their history, and why it grew.

mod course;
mod growth;
#[cfg(test)]
mod growth_tests;
mod meaning;

use serde::ser::{Serialize, SerializeMap, Serializer};

pub use growth::{Cause, MemoryGrowth};

use super::json_stream::object;
use crate::snapshot::{MemoryPart, MemoryParts, Snapshot};
use crate::terminal::wording::{bytes, duration, percent};

/// The text shows each part's history in this many characters.
const TREND_CELLS: u64 = 24;

/// The parts that the text lists even if they are empty.
const ALWAYS_SHOWN: [MemoryPart; 3] =
    [MemoryPart::LiveHeap, MemoryPart::AllocatorHeld, MemoryPart::OwnMappings];

/// A reading as JSON: its time, its total, each part by name, and the swap.
pub struct Reading<'a>(pub &'a MemoryParts);

impl Serialize for Reading<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut map = serializer.serialize_map(None)?;
        map.serialize_entry("time_ms", &(self.0.time_ns as f64 / 1e6))?;
        map.serialize_entry("resident", &self.0.resident())?;
        for part in MemoryPart::ALL {
            map.serialize_entry(part.name(), &self.0.get(part))?;
        }
        map.serialize_entry("swap", &self.0.swap)?;
        map.end()
    }
}

/// A process's `memory` member.
pub fn json(snapshot: &Snapshot) -> Option<impl Serialize> {
    let memory = &snapshot.capture.memory;
    memory.last().map(|last| {
        object! {
            #[serde(flatten)]
            last: Reading(last),
            error: last.margin,
            allocator: Some(memory.allocator.as_str()).filter(|it| !it.is_empty()),
            growth: MemoryGrowth::of(snapshot),
            history: Vec::from_iter(memory.readings.iter().map(Reading)),
        }
    })
}

/// The last reading in one line, with the parts of at least a twentieth.
pub fn brief(snapshot: &Snapshot) -> Option<String> {
    let last = snapshot.capture.memory.last()?;
    let parts = MemoryPart::ALL.into_iter().filter_map(|part| {
        let amount = last.get(part).filter(|&it| it > last.resident() / 20)?;
        Some(format!("{} {}", bytes(amount), part.label()))
    });
    let swap = if last.swap > 0 { format!("; {} in swap", bytes(last.swap)) } else { "".into() };
    let about = if last.margin.is_some() { "about " } else { "" };
    let parts = Vec::from_iter(parts).join(", ");
    Some(format!("{} resident: {about}{parts}{swap}", bytes(last.resident())))
}

/// The heading and the lines of a table of the last reading, with each part's history.
pub fn table(snapshot: &Snapshot) -> Option<(String, Vec<String>)> {
    let memory = &snapshot.capture.memory;
    let (last, peak) = (memory.last()?, memory.peak()?);
    let row = |label: &str, of: &dyn Fn(&MemoryParts) -> Option<u64>, note: String| {
        let (amount, share) = match of(last) {
            Some(amount) => (bytes(amount), percent(amount, last.resident())),
            None => ("unknown".to_owned(), String::new()),
        };
        let trend = trend(&memory.readings, peak.resident(), of);
        format!("{amount:>10} {share:>6}  {trend}  {label}{note}")
    };
    let is_shown = |&part: &MemoryPart| ALWAYS_SHOWN.contains(&part) || last.get(part) != Some(0);
    let parts = MemoryPart::ALL.into_iter().filter(is_shown);
    let mut lines =
        Vec::from_iter(parts.map(|part| row(part.label(), &|it| it.get(part), note(part, last))));
    let at_peak = format!(", with a peak of {}", bytes(peak.resident()));
    lines.push(row("resident in all", &|it| Some(it.resident()), at_peak));
    lines.extend((last.swap > 0).then(|| row("in swap", &|it| Some(it.swap), String::new())));
    let time = duration(last.time_ns as f64 / 1e3);
    Some((format!("Resident memory after {time}, and until then"), lines))
}

fn note(part: MemoryPart, last: &MemoryParts) -> String {
    let of_which = |amount, what| match amount {
        0 => String::new(),
        _ => format!(", of which {} {what}", bytes(amount)),
    };
    match (part, last.margin) {
        _ if last.get(part).is_none() => String::new(),
        (MemoryPart::LiveHeap | MemoryPart::AllocatorHeld, Some(it)) => {
            format!(", ± {}", bytes(it))
        }
        (MemoryPart::OwnMappings, Some(_)) => ", estimated".to_owned(),
        (MemoryPart::AllocatorHeld, None) => {
            of_which(last.held_as_overhead, "for headers and rounding")
        }
        (MemoryPart::Unattributed, _) => of_which(last.unattributed_in_heap, "in the heap"),
        _ => String::new(),
    }
}

/// A bar for the latest reading at the end of each step of time, on a scale up to `most`.
fn trend(readings: &[MemoryParts], most: u64, of: &dyn Fn(&MemoryParts) -> Option<u64>) -> String {
    const BARS: [char; 8] = ['▁', '▂', '▃', '▄', '▅', '▆', '▇', '█'];
    let end_ns = readings.last().map_or(0, |it| it.time_ns);
    let cell = |step| {
        let until_ns = (u128::from(end_ns) * u128::from(step) / u128::from(TREND_CELLS)) as u64;
        let amount = readings.iter().rfind(|it| it.time_ns <= until_ns).and_then(of);
        amount.map_or(' ', |it| BARS[((it as f64 / most as f64 * 7.0).round() as usize).min(7)])
    };
    (1..=TREND_CELLS).map(cell).collect()
}
