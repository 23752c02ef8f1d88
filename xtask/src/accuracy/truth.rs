//! What an instrumented run counted, by context.

use std::collections::{BTreeSet, HashMap};
use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Result, ensure};
use serde_json::Value;

use super::cache::Cache;
use super::json::Members;
use super::stack::{Call, Stack};
use crate::command::CommandExt;
use crate::fixtures;

const SYMBOLIZER: &str = "llvm-symbolizer-22";

pub struct Truth {
    /// The checksum of the program's results.
    pub checksum: u64,
    pub contexts: HashMap<Stack, Counted>,
}

/// Sums over a context's blocks. Times are seconds of the instrumented run.
#[derive(Clone, Default)]
pub struct Counted {
    pub count: f64,
    pub bytes: f64,
    pub accesses: f64,
    pub lifetime_sum: f64,
    pub density_sum: f64,
    pub histogram: Vec<u64>,
}

impl Truth {
    pub fn of(instrumented: &Path, sleep: u32, cache: &Cache) -> Result<Self> {
        let inputs = [&fs::read(instrumented)?[..], &sleep.to_le_bytes()];
        let output = fs::read_to_string(cache.get("truth", &inputs, |file| {
            let printed = Command::new(instrumented).arg(sleep.to_string()).capture()?;
            Ok(fs::write(file, printed.stdout)?)
        })?)?;
        let records = json_lines(&output)?;
        let calls = records.iter().map(|record| record.counts("calls"));
        let calls = calls.collect::<Result<Vec<_>>>()?;
        let places = symbolize(instrumented, calls.iter().flatten().copied().collect())?;

        let mut contexts = HashMap::<Stack, Counted>::new();
        for (record, calls) in records.iter().zip(calls) {
            let stack = calls.iter().flat_map(|address| places[address].clone()).collect();
            contexts.entry(stack).or_default().add(record)?;
        }
        Ok(Self { checksum: fixtures::figure(&output, "checksum")?, contexts })
    }
}

impl Counted {
    fn add(&mut self, record: &Value) -> Result<()> {
        self.count += record.number("count")?;
        self.bytes += record.number("bytes")?;
        self.accesses += record.number("accesses")?;
        self.lifetime_sum += record.number("lifetime_sum")?;
        self.density_sum += record.number("density_sum")?;
        let histogram = record.counts("histogram")?;
        self.histogram.resize(self.histogram.len().max(histogram.len()), 0);
        self.histogram.iter_mut().zip(histogram).for_each(|(sum, count)| *sum += count);
        Ok(())
    }

    /// LLVM's density, the mean over blocks of accesses per byte per second, had the blocks lived
    /// `mean_lifetime` seconds on average. Instrumentation slows a program, so its own clock only
    /// gives the proportions between lifetimes.
    pub fn density(&self, mean_lifetime: f64) -> f64 {
        (self.density_sum / self.count) * (self.lifetime_sum / self.count) / mean_lifetime
    }
}

/// The calls at each address, inlined ones first.
fn symbolize(binary: &Path, addresses: BTreeSet<u64>) -> Result<HashMap<u64, Stack>> {
    let mut symbolizer = Command::new(SYMBOLIZER);
    symbolizer.args(["--output-style=JSON", "--obj"]).arg(binary);
    symbolizer.args(addresses.iter().map(|address| format!("{address:#x}")));
    let answers: Vec<Value> = serde_json::from_str(&symbolizer.capture()?.stdout)?;
    ensure!(answers.len() == addresses.len(), "{SYMBOLIZER} left out some addresses");
    let call = |frame| Call::from_json(frame, ["FunctionName", "Line", "Column"]);
    let places = addresses.into_iter().zip(&answers);
    places.map(|(at, answer)| Ok((at, answer.list("Symbol")?.iter().map(call).collect()))).collect()
}

fn json_lines(output: &str) -> Result<Vec<Value>> {
    let lines = output.lines().filter(|line| line.starts_with('{'));
    Ok(lines.map(serde_json::from_str).collect::<Result<_, _>>()?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn density_is_a_mean_over_blocks_on_the_given_clock() {
        // Ten accesses a byte to each of two blocks, which lived 2 s and 10 s.
        let counted = Counted {
            count: 2.0,
            lifetime_sum: 12.0,
            density_sum: 5.0 + 1.0,
            ..Counted::default()
        };
        assert_eq!(counted.density(6.0), 3.0);
        assert_eq!(counted.density(3.0), 6.0);
    }
}
