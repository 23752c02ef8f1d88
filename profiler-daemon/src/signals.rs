//! Delivers signals to ordinary code.

use anyhow::Result;
use signal_hook::iterator::Signals;

/// Calls `deliver`, on a thread of its own, when one of these signals comes.
pub fn forward(signals: &[i32], deliver: impl Fn(i32) + Send + 'static) -> Result<()> {
    let mut signals = Signals::new(signals)?;
    profiler_capture::thread::spawn("signals", move || signals.forever().for_each(deliver))?;
    Ok(())
}
