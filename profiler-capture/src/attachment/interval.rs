//! Sets the shim's interval between samples, and asks it for a ring, without writing to the process.
//!
//! The shim has semaphores for that, each with USDT probes that never run. The kernel raises
//! a semaphore for each of those that is attached, and lowers it again when memprofd leaves or dies.

use crate::allocators::{ProbePoints, ProbeSite};
use crate::governor::shim_default;
use crate::process;

/// Gives the least interval that the shim has from `bytes` up, and the probes that set it.
pub(super) fn probes_for(shim: &ProbePoints, bytes: u64) -> (u64, &[ProbeSite]) {
    let default = shim_default(shim.page_table.is_some());
    let wanted = if bytes == 0 { default } else { bytes.next_power_of_two() }.ilog2();
    let doublings = (wanted.saturating_sub(default.ilog2()) as usize).min(shim.wider.len());
    let halvings = (default.ilog2().saturating_sub(wanted) as usize).min(shim.narrower.len());
    let probes = if doublings > 0 { &shim.wider[..doublings] } else { &shim.narrower[..halvings] };
    (default << doublings >> halvings, probes)
}

/// A seccomp filter might kill the process for the calls that make a ring. In another time
/// namespace, its records would have other times than its hits.
pub(super) fn may_make_ring(pid: u32) -> bool {
    !process::has_seccomp(pid) && process::shares_namespace(pid, "time")
}
