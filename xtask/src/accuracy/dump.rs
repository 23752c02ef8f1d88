//! Every context as a line of JSON, for fitting constants.

use std::fs::File;
use std::io::{BufWriter, Write};
use std::path::Path;

use anyhow::Result;
use serde_json::{Value, json};

use super::compare::{Comparison, Pair};
use super::stack::Call;

pub fn write(path: &Path, comparisons: &[Comparison]) -> Result<()> {
    let mut out = BufWriter::new(File::create(path)?);
    for comparison in comparisons {
        let pairs = comparison.pairs.iter().map(|pair| (&pair.reported, truth(pair)));
        let unpaired = comparison.unpaired.iter().map(|reported| (reported, Value::Null));
        for (reported, truth) in pairs.chain(unpaired) {
            let line = json!({
                "program": comparison.program.name,
                "half": comparison.program.half.name(),
                "access_hz": comparison.hz,
                "run_seconds": comparison.seconds,
                "cold_lifetime_ms": comparison.thresholds.lifetime * 1e3,
                "cold_density": comparison.thresholds.density,
                "stack": reported.stack.iter().map(Call::label).collect::<Vec<_>>(),
                "truth": truth,
                "memprofd": reported.json,
            });
            writeln!(out, "{line}")?;
        }
    }
    Ok(out.flush()?)
}

fn truth(pair: &Pair) -> Value {
    json!({
        "accesses": pair.counted.accesses,
        "density": pair.true_density,
        "cold": pair.is_truly_cold,
        "histogram": pair.counted.histogram,
    })
}
