//! LLVM's MemProf file formats and hashes.
//!
//! [`raw`] profiles hold program counters and go to `llvm-profdata`. [`indexed`] profiles hold
//! source [`Frame`]s and go to `clang -fmemory-profile-use`. [`class`] tells what clang makes of them.

pub mod class;
mod error;
mod frame;
pub mod hash;
pub mod indexed;
pub mod raw;
pub mod verify;
mod wire;

pub use error::{Cause, ReadError};
pub use frame::Frame;
pub use profiler_common::mib::{Field, MemInfoBlock};

// Keys come from untrusted files, so the hasher is seeded at random. No output depends on it.
type IndexMap<K, V> = indexmap::IndexMap<K, V, foldhash::fast::RandomState>;
type IndexSet<T> = indexmap::IndexSet<T, foldhash::fast::RandomState>;
