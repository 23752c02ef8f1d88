//! Delivers signals to ordinary code.

use std::thread;

use anyhow::Result;
pub use tokio::signal::unix::SignalKind;

/// Calls `deliver`, on a thread of its own, for each of these signals from now on.
pub fn forward(
    kinds: &[SignalKind],
    deliver: impl Fn(SignalKind) + Clone + Send + 'static,
) -> Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    for &kind in kinds {
        let _entered = runtime.enter();
        let (mut signal, deliver) = (tokio::signal::unix::signal(kind)?, deliver.clone());
        runtime.spawn(async move {
            while signal.recv().await.is_some() {
                deliver(kind);
            }
        });
    }
    thread::Builder::new()
        .name("signals".into())
        .spawn(move || runtime.block_on(std::future::pending::<()>()))?;
    Ok(())
}
