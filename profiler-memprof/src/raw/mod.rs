//! The raw format (`.memprofraw`): stacks of program counters, as LLVM's runtime writes them.
//!
//! ```
//! use profiler_memprof::{MemInfoBlock, raw};
//!
//! let text = raw::Segment { start: 0x1000, end: 0x2000, offset: 0, build_id: vec![0xab; 20] };
//! let mut profile = raw::RawProfile::new(vec![text]);
//! let mib = MemInfoBlock { alloc_count: 1, total_size: 16, ..Default::default() };
//! profile.add_context([0x1234, 0x1500], &mib, &[7, 0]);
//!
//! let mut file = Vec::new();
//! raw::write(&profile, raw::Version::default(), &mut file)?;
//!
//! let read = raw::read(&file)?;
//! assert!(read.contexts().map(|context| context.histogram).eq([[7, 0]]));
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

pub mod counter;
mod format;
mod merge;
mod profile;
mod read;
mod verify;
mod write;

pub use format::{MAGIC, Version};
pub use profile::{Context, RawProfile, Segment};
pub use read::{Dump, Record, dumps, read};
pub use verify::verify;
pub use write::write;
