//! Symbolizes a snapshot's locations.
//!
//! [`Symbolizer`] leaves the parsing of files to a child process, which runs [`serve`].

mod cache;
mod child;
mod debug_symbols;
mod debuginfod;
mod declaration;
mod demangle;
mod dwarf;
mod elf;
mod flow;
mod functions;
mod intervals;
mod lines;
mod module;
mod perf_map;
mod profile;
mod progress;
mod rooted;
mod search;
mod sections;
mod signature;
mod split;
mod symbol_table;
mod symbolizer;
mod unloaded;
mod worker;

use std::fs::File;
use std::sync::Arc;

pub use cache::has_debug_info;
pub use debug_symbols::DebugSymbols;
pub(crate) use demangle::demangle;
pub use perf_map::symbolize_jit_frames;
pub use profile::Profile;
pub use progress::Progress;
pub use symbolizer::{Settings, Symbolizer};
pub use unloaded::{Unloaded, UnloadedQueue};
pub use worker::{WORKER_COMMAND, WorkerOptions, serve};

/// Where the contents of a module are read from.
#[derive(Clone, Debug)]
pub struct ModuleSource {
    /// The ELF file as it was mapped. It may have been deleted since.
    pub file: Arc<File>,
    /// The target's root directory, which is searched for debug files. `None` means our own root.
    pub root: Option<Arc<File>>,
}
