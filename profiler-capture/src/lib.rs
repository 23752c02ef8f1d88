//! Everything between a live process and its snapshot. `docs/architecture.md` describes the
//! modules, the threads and what each one owns.

mod access;
mod aggregate;
pub mod allocators;
pub mod arch;
mod attachment;
mod event;
pub mod files;
mod governor;
mod heap;
pub mod in_process;
pub mod insertion;
mod pages;
pub mod probes;
pub mod process;
pub mod seccomp;
pub mod session;
mod shared_ring;
mod source;
mod target;
pub mod thread;
mod unwind;
pub mod wake;

pub use aggregate::Summary;
pub use event::{CaptureConfig, Role};
pub use governor::{HostLimits, Policy, YOUNG};
pub use heap::{AllocationTotals, BucketCounts};
pub use source::{SnapshotHandle, replay};
pub use target::{ProbedFile, PtraceStop, START_TIME, Target, safeguards_of, start_time_left};
