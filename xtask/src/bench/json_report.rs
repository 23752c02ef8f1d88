//! The members of the JSON report that the benchmarks of sites read.

use serde::Deserialize;

#[derive(Deserialize)]
pub struct Report {
    pub processes: Vec<Process>,
}

#[derive(Deserialize)]
pub struct Process {
    pub comm: String,
    pub lost_events: u64,
    pub alloc_count: u64,
    pub contexts: Vec<Context>,
}

#[derive(Deserialize)]
pub struct Context {
    pub kind: String,
    pub alloc_bytes: u64,
    pub site: Option<usize>,
    pub frames: Vec<Frame>,
}

#[derive(Deserialize)]
pub struct Frame {
    pub language: String,
    pub function: Option<String>,
    pub file: Option<String>,
    pub line: Option<u32>,
    pub module: Option<String>,
    pub offset: u64,
}
