//! The snapshot model, and every report and file that is made from it. Nothing here needs root.

mod arch;
pub mod cgroup;
mod code;
pub mod elf;
pub mod export;
pub mod file;
pub mod history;
pub mod import;
pub mod labels;
mod llvm_frames;
pub mod matching;
pub mod merge;
pub mod os;
pub mod report;
pub mod snapshot;
pub mod symbolize;
pub mod terminal;
pub mod verify;

type IndexSet<T> = indexmap::IndexSet<T, rustc_hash::FxBuildHasher>;
