//! The data of the chart of resident memory. `page/memory.js` draws it.

use serde::Serialize;

use crate::report::memory::MemoryGrowth;
use crate::snapshot::{MemoryPart, Snapshot};

/// Each list has an entry for each reading.
#[derive(Serialize)]
pub struct MemoryChart {
    /// Why the memory grew. `None` if there is only one reading.
    pub sentence: Option<String>,
    times_us: Vec<u64>,
    parts: Vec<Part>,
    swap: Vec<u64>,
    /// The margin of error of the heap's parts, where its blocks were sampled.
    margins: Vec<Option<u64>>,
}

#[derive(Serialize)]
struct Part {
    name: &'static str,
    label: &'static str,
    values: Vec<Option<u64>>,
}

impl MemoryChart {
    pub fn of(snapshot: &Snapshot) -> Option<Self> {
        let readings = &snapshot.capture.memory.readings;
        let part = |part: MemoryPart| {
            let values = readings.iter().map(|it| it.get(part)).collect();
            Part { name: part.name(), label: part.label(), values }
        };
        (!readings.is_empty()).then(|| Self {
            sentence: MemoryGrowth::of(snapshot).map(|it| it.sentence),
            times_us: readings.iter().map(|it| it.time_ns / 1000).collect(),
            parts: MemoryPart::ALL.map(part).into(),
            swap: readings.iter().map(|it| it.swap).collect(),
            margins: readings.iter().map(|it| it.margin).collect(),
        })
    }
}
