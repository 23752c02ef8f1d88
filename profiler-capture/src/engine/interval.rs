//! The shim's interval between samples, which is set without writing to the process.
//!
//! The shim has two semaphores, each shared by a row of markers that never run. The kernel raises a
//! semaphore for each marker that is probed, and lowers it again when memprofd leaves or dies.

use crate::allocators::{ProbePoints, ProbeSite};

/// That of the `otel_memory` convention, and the shim's while nothing changes it.
pub const DEFAULT_INTERVAL: u64 = 512 << 10;

/// The least interval that the shim has from `bytes` up, with the markers that set it.
pub(super) fn steps(shim: &ProbePoints, bytes: u64) -> (u64, &[ProbeSite]) {
    let wanted = if bytes == 0 { DEFAULT_INTERVAL } else { bytes.next_power_of_two() }.ilog2();
    let doublings =
        (wanted.saturating_sub(DEFAULT_INTERVAL.ilog2()) as usize).min(shim.wider.len());
    let halvings =
        (DEFAULT_INTERVAL.ilog2().saturating_sub(wanted) as usize).min(shim.narrower.len());
    let usdt_probes =
        if doublings > 0 { &shim.wider[..doublings] } else { &shim.narrower[..halvings] };
    (DEFAULT_INTERVAL << doublings >> halvings, usdt_probes)
}
