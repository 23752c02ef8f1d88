//! Tests against the real LLVM 19, 22 and 23. All their files are generated while the tests run.

mod clang_uses_ours;
mod profdata_reads_ours;
mod program;
mod shown;
mod tools;
mod we_read_theirs;
