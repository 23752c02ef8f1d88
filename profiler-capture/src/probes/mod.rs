//! The kernel objects that put probes into a process.

pub(crate) mod btf;
mod costs;
mod functions;
pub mod holder;
mod kernel;
mod kill_timer;
mod link;
mod operands;
mod perf;
mod preemption;
mod privileges;
pub(crate) mod sideband;
mod slots;
pub(crate) mod syscall;
mod ticks;
mod uninterrupted;

pub use btf::VMLINUX;
pub use costs::{Costs, WorkDone};
pub use holder::{Held, Holder};
pub use kernel::{Kernel, Ring, hazards};
pub use link::{Link, LinkKind, Linker};
pub use perf::UPROBE_TYPE;
pub use privileges::Privileges;
pub use slots::{SlotLease, Slots};
pub use ticks::{Ticker, Timers, try_own_clock};
pub use uninterrupted::cpu_time as delegated_cpu_time;
