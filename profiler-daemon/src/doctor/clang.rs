//! Checks whether clang could match a profile of this binary to its sources.

use std::path::{Path, PathBuf};

use anyhow::Result;
use profiler_profile::import::{Options, Reader};
use profiler_profile::matching::{Build, CallSite};
use profiler_profile::terminal::wording::counted;

use super::Finding;

const TOPIC: &str = "clang";
const DEBUG_INFO_CURE: &str = "build with -g, or with -gmlt -fdebug-info-for-profiling";

/// A reason why a call cannot be matched: its test, its description and its fix. Each call is
/// reported under the first obstacle that applies.
type Obstacle = (fn(&CallSite) -> bool, &'static str, &'static str);

const OBSTACLES: [Obstacle; 4] = [
    (|site| site.chain.is_empty(), "no debug info, or only that of -gmlt", DEBUG_INFO_CURE),
    (
        |site| site.call.frames.iter().flat_map(|it| &it.source).all(|at| at.column == 0),
        "no columns",
        "drop -gno-column-info",
    ),
    (
        |site| site.call.is_tail_call,
        "a tail call, whose frame is in no stack",
        "profile a build with -fno-optimize-sibling-calls",
    ),
    (
        |site| site.call.frames.iter().flat_map(|it| &it.source).any(|at| at.from_gcc),
        "compiled by g++, so only the .profdata matches, and by lines alone",
        "use that file, or profile a clang build",
    ),
];

pub fn examine(binary: &Path, debug_dirs: &[PathBuf], has_debug_info: bool) -> Vec<Finding> {
    let warning = |detail: String, cure| vec![Finding::warning(TOPIC, detail, cure)];
    if !has_debug_info {
        return warning("it can match nothing without debug info".into(), DEBUG_INFO_CURE);
    }
    let mut calls = match calls_to_new(binary, debug_dirs) {
        Ok(calls) if calls.is_empty() => {
            let cure = "none; only the hints need it, and every report works without";
            return warning("no call of operator new, which is all that it hints".into(), cure);
        }
        Ok(calls) => calls,
        Err(error) => return warning(format!("{error:#}"), "name a copy of the binary"),
    };
    let all = format!("{} of operator new", counted(calls.len() as u64, "call"));
    let mut findings = Vec::new();
    for (applies, cause, cure) in OBSTACLES {
        let affected = Vec::from_iter(calls.extract_if(.., |site| applies(site)));
        if let Some(example) = affected.first() {
            let mut detail = format!("{} of {all}: {cause}", affected.len());
            if !calls.is_empty() {
                detail += &format!(", as in {}", example.place());
            }
            findings.push(Finding::warning(TOPIC, detail, cure));
        }
    }
    if !calls.is_empty() {
        findings.insert(0, Finding::ok(TOPIC, format!("it can match {} of {all}", calls.len())));
    }
    findings
}

fn calls_to_new(binary: &Path, debug_dirs: &[PathBuf]) -> Result<Vec<CallSite>> {
    let options = Options { binaries: vec![binary.to_owned()], debug_dirs: debug_dirs.to_owned() };
    let mut reader = Reader::new(&options)?;
    let mut build =
        reader.progress().shown_during(|| Build::read(&mut reader, &Default::default()))?;
    build.sites.retain(|site| site.is_new);
    Ok(build.sites)
}
