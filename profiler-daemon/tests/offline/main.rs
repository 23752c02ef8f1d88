//! Everything downstream of a snapshot, against LLVM's own tools. No test needs privilege.

mod debug_files;
mod files;
mod made_up;
mod memprof;
mod pprof;
mod programs;
mod reports;
mod scale;
mod snapshot_file;
mod symbolizer;
mod symbols;
mod view;
