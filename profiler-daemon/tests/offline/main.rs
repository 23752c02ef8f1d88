//! Everything downstream of a snapshot, against LLVM's own tools. No test needs privilege.

mod debug_files;
mod debug_forms;
mod files;
mod input;
mod made_up;
mod match_command;
mod memprof;
mod merge_command;
mod perf_map;
mod pprof;
mod programs;
mod reports;
mod scale;
mod snapshot_file;
mod symbolize_command;
mod symbolizer;
mod symbols;
mod verify_command;
mod view;
mod workbench;
