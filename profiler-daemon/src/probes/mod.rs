//! The kernel objects that put probes into a process.

mod btf;
mod costs;
mod kernel;
mod link;
mod operands;
mod perf;
mod seccomp;
mod slots;
mod syscall;
mod ticks;

pub use costs::{Costs, WorkDone};
pub use kernel::{Kernel, KernelOutput};
pub use link::{Link, LinkKind, Linker};
pub use perf::{event_of_type, open_event};
pub use seccomp::return_probes_can_kill;
pub use slots::{SlotLease, Slots};
pub use ticks::Ticker;
