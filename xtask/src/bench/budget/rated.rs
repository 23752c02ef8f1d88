//! Runs `rated.c`, which the side must have compiled.

use anyhow::{Context, Result};

use super::stage::Side;
use crate::prometheus::background::Background;

/// Starts `count` processes that each make `rate` calls a second. `kind` is `pairs` or `leaks`.
pub fn start(side: &Side, count: usize, kind: &str, rate: u32) -> Result<Vec<Background>> {
    let start = |index| {
        let mut command = side.command(&[], "rated");
        command.args([kind, &rate.to_string()]);
        Background::start(&mut command, &side.path(&format!("{kind}-{rate}-{index}.log")))
    };
    (0..count).map(start).collect()
}

/// How many allocations it has made so far.
pub fn made(process: &Background) -> Result<u64> {
    let output = process.output()?;
    let last = output.rsplit_once('\n').and_then(|(whole, _)| whole.rsplit_once("made "));
    last.and_then(|(_, count)| count.parse().ok()).with_context(|| format!("no count in {output}"))
}
