//! Everything downstream of a snapshot, against LLVM's own tools. No test needs privilege.

#[path = "../../../fixtures/browser.rs"]
mod browser;
mod candidates;
mod damaged_profiles;
mod damaged_programs;
mod debug_files;
mod debug_forms;
mod diff;
mod discarded_code;
mod files;
mod input;
mod later_release;
mod limits;
mod match_command;
mod match_hints;
mod memprof;
mod merge_command;
mod output;
mod page;
mod perf_map;
mod pprof;
mod pprof_tool;
mod profile_dir;
mod programs;
mod released;
mod report_command;
mod reports;
mod scale;
mod snapshot_file;
mod symbolize_command;
mod symbolizer;
mod symbols;
mod synthetic;
mod tools;
mod verify_command;
mod view;
