//! Where probes go in an allocator, and the kernel objects that put them there.

mod allocators;
mod btf;
mod costs;
mod kernel;
mod link;
mod perf;
mod slots;
mod syscall;
mod ticks;
mod x86_64;

pub use allocators::{Site, sites};
pub use costs::{Costs, WorkDone};
pub use kernel::{Kernel, KernelOutput};
pub use link::{Link, LinkKind, Linker};
pub use perf::open_event;
pub use slots::{SlotLease, Slots};
pub use ticks::Ticker;
