//! The indexed format (`.profdata`): stacks of source frames, filed by function for the compiler.
//!
//! ```
//! use profiler_memprof::{Frame, MemInfoBlock, indexed};
//!
//! let mut profile = indexed::Profile::default();
//! let stack = [Frame::new("_Z4makei", 3, 4, 13, false), Frame::new("main", 10, 10, 14, false)];
//! let mib = MemInfoBlock { alloc_count: 1, total_size: 16, ..Default::default() };
//! profile.add_context(stack, &mib);
//!
//! let mut file = Vec::new();
//! indexed::write(&profile, &indexed::Format::default(), &mut file)?;
//!
//! let read = indexed::read(&file)?;
//! assert!(read.contexts().flat_map(|context| context.frames()).eq(stack));
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod format;
mod profile;
mod promote;
mod read;
mod schema;
mod stack;
mod summary;
mod write;

pub use format::{Container, Format, MAGIC, Version};
pub use profile::{Context, Profile};
pub use promote::{DerivedId, Fold, Limits, Promoted};
pub use read::{AllocSite, CallSite, Header, Reader, Record, StackRef, read, verify};
pub use schema::Schema;
pub use summary::Summary;
pub use write::{write, write_yaml};
