//! Runs LLVM's own tools to check memprofd's files.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::process::Command;

use super::{Lab, run};
use crate::fixtures;

/// The fixture that is written for these comparisons.
pub const SOURCE: &str = "contexts.cc";

/// A major release.
#[derive(Clone, Copy)]
pub struct Llvm(pub u32);

/// An allocation context as `llvm-profdata show` prints it, less what varies from run to run.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct ShownContext {
    /// Leaf first, each as `NAME:LINE_OFFSET:COLUMN`.
    pub frames: Vec<String>,
    pub alloc_count: u64,
    pub total_size: u64,
    pub min_size: u64,
    pub max_size: u64,
}

/// A context that clang tied to a call of `new`.
#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Match {
    pub total_size: u64,
    pub class: String,
    id: u64,
}

impl Llvm {
    pub fn clang(self) -> String {
        format!("clang++-{}", self.0)
    }

    fn profdata(self, verb: &str, raw: &Path, program: &Path) -> Command {
        let mut command = Command::new(format!("llvm-profdata-{}", self.0));
        command.arg(verb).arg(raw).arg("--profiled-binary").arg(program);
        command
    }

    /// Builds [`SOURCE`] with LLVM's instrumentation, runs it, and returns (raw profile, program).
    pub fn run_instrumented(self, lab: &Lab) -> (PathBuf, PathBuf) {
        let flags = ["-fmemory-profile", "-fno-omit-frame-pointer"];
        let program = lab.build_with(&self.clang(), SOURCE, &flags);
        let options = format!("log_path={}", lab.path("raw").display());
        let process = super::Process::start(Command::new(&program).env("MEMPROF_OPTIONS", options));
        let raw = lab.path(&format!("raw.{}", process.pid()));
        process.finish().succeeded();
        (raw, program)
    }

    /// Converts a raw profile to an indexed one.
    pub fn merge(self, lab: &Lab, raw: &Path, program: &Path) -> PathBuf {
        let indexed = lab.path("merged.profdata");
        run(self.profdata("merge", raw, program).arg("-o").arg(&indexed));
        indexed
    }

    /// A raw profile's contexts. The set drops their repeats under each inlined function.
    pub fn show(self, raw: &Path, program: &Path) -> BTreeSet<ShownContext> {
        let yaml = run(self.profdata("show", raw, program).arg("--memory")).stdout;
        yaml.split("Callstack:").skip(1).map(parse_context).collect()
    }

    /// Compiles [`SOURCE`] with an indexed profile. The matches are sorted by size.
    pub fn matches(self, lab: &Lab, indexed: &Path, options: &[&str]) -> Vec<Match> {
        let mut clang = fixtures::compile(&self.clang(), SOURCE, &lab.path("optimised.o"));
        clang.arg("-c").arg(format!("-fmemory-profile-use={}", indexed.display()));
        for option in options.iter().chain(&["-memprof-print-match-info"]) {
            clang.args(["-mllvm", option]);
        }
        let messages = run(&mut clang).stderr;
        messages.lines().filter_map(parse_match).collect::<BTreeSet<_>>().into_iter().collect()
    }
}

fn parse_context(yaml: &str) -> ShownContext {
    let mut context = ShownContext::default();
    for (key, value) in yaml.lines().filter_map(|line| line.trim().split_once(": ")) {
        match key {
            "SymbolName" => context.frames.push(value.to_owned()),
            "LineOffset" | "Column" => *context.frames.last_mut().unwrap() += &format!(":{value}"),
            "AllocCount" => context.alloc_count = value.parse().unwrap(),
            "TotalSize" => context.total_size = value.parse().unwrap(),
            "MinSize" => context.min_size = value.parse().unwrap(),
            "MaxSize" => {
                context.max_size = value.parse().unwrap();
                return context;
            }
            _ => {}
        }
    }
    panic!("a call stack without a MemInfoBlock:\n{yaml}");
}

/// `MemProf CLASS context with id ID has total profiled size SIZE is matched ...`
fn parse_match(line: &str) -> Option<Match> {
    let (class, rest) = line.strip_prefix("MemProf ")?.split_once(" context with id ")?;
    let (id, rest) = rest.split_once(" has total profiled size ")?;
    let (size, _) = rest.split_once(" is matched")?;
    Some(Match { total_size: size.parse().ok()?, class: class.to_owned(), id: id.parse().ok()? })
}
