//! The top ten sites of six real programs, with debug info and stripped, against a list of their
//! wrappers that was made from their sources.

mod symbols;
mod workloads;

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::Result;
use clap::ValueEnum;

use super::json_report::{Context, Frame, Report};
use super::table::{Scorecard, Table, Target};
use super::{Bench, Extent};
use crate::command::CommandExt;
use crate::fixtures;
use crate::workspace::Workspace;
use symbols::Symbols;

const TOP: usize = 10;
const STANDARD_NAMES: [&str; 7] =
    ["std::", "__gnu_cxx::", "alloc::", "core::", "hashbrown::", "__rust", "__rdl"];
const STANDARD_FILES: [&str; 5] =
    ["/include/c++/", "/rustc/", "/rustlib/", "/rust/deps/", "/usr/include/"];
const STANDARD_LIBRARIES: [&str; 3] = ["/libc.so", "/libstdc++.so", "/ld-linux"];

#[derive(Clone, Copy, ValueEnum)]
pub enum Program {
    RedisServer,
    Nginx,
    Sqlite3,
    Git,
    Ninja,
    Rg,
}

#[derive(Default)]
struct Site {
    bytes: u64,
    is_wrapper: bool,
    /// The program's own functions that lie below it.
    skipped: BTreeSet<String>,
}

pub fn run(bench: &Bench, workspace: &Workspace, extent: &Extent) -> Result<()> {
    let (built, labels) =
        (workspace.target_dir.join("sites"), fixtures::path("workloads/wrappers.txt"));
    let (labels, mut scorecard) = (fs::read_to_string(labels)?, Scorecard::new());
    println!("\n## Sites");
    for program in extent.rows::<Program>()? {
        let name =
            program.to_possible_value().map(|it| it.get_name().to_owned()).unwrap_or_default();
        let mut build = Command::new(workspace.root.join("scripts/build-site-programs"));
        build.arg(&name).env("CARGO_TARGET_DIR", &workspace.target_dir).run()?;
        let lines = labels.lines().filter_map(|it| it.strip_prefix(&name)?.strip_prefix(':'));
        let wrappers = BTreeSet::from_iter(lines.flat_map(str::split_whitespace));
        let named = built.join("bin").join(&name);
        let symbols = Symbols::read(&named)?;

        for (form, strip) in [("with debug info", "--strip-dwo"), ("stripped", "--strip-all")] {
            let folder = tempfile::tempdir_in(bench.scratch.path())?;
            let (copy, profiles) = (folder.path().join(&name), folder.path().join("profiles"));
            Command::new("objcopy").arg(strip).args([&named, &copy]).run()?;
            let mut record = Command::new(bench.memprofd());
            record.args(["record", "--access-hz", "0", "-o"]).arg(&profiles).arg("--").arg(&copy);
            workloads::run(program, record, &built.join("sources"), folder.path())?;

            let mut contexts = contexts(bench, &profiles)?;
            let frames = contexts.iter_mut().flat_map(|it| &mut it.frames);
            for frame in
                frames.filter(|it| it.file.is_none() && it.module.as_deref() == copy.to_str())
            {
                frame.function = symbols.name_at(frame.offset).map(str::to_owned);
            }
            let sites = top_sites(&contexts, &wrappers);
            let mut table = Table::new(["KiB", "Site", "Fault"]);
            sites.iter().for_each(|(name, it)| {
                table.row([&(it.bytes >> 10), &format!("`{name}`"), &it.fault()])
            });
            println!("\n### {name}, {form}\n{table}");
            let count = |is_counted: fn(&Site) -> bool| {
                sites.iter().filter(|it| is_counted(&it.1)).count() as f64
            };
            let mut judge = |figure, count| {
                scorecard.judge(&format!("{name}, {form}: {figure}"), count, 0, Target::AtMost(0.0))
            };
            judge("wrappers", count(|it| it.is_wrapper));
            judge("past the program's line", count(|it| !it.skipped.is_empty()));
            anyhow::ensure!(sites.len() == TOP, "{name} has only {} sites", sites.len());
        }
    }
    println!("{scorecard}");
    Ok(())
}

fn contexts(bench: &Bench, profiles: &Path) -> Result<Vec<Context>> {
    let json = Command::new(bench.memprofd())
        .args(["report", "--format", "json"])
        .arg(profiles)
        .capture()?;
    let report: Report = serde_json::from_str(&json.stdout)?;
    Ok(report
        .processes
        .into_iter()
        .flat_map(|it| it.contexts)
        .filter(|it| it.kind == "heap")
        .collect())
}

fn top_sites(contexts: &[Context], wrappers: &BTreeSet<&str>) -> Vec<(String, Site)> {
    let mut sites = BTreeMap::<_, Site>::new();
    let is_wrapper = |it: &Frame| wrappers.contains(it.name()) || it.is_standard();
    for context in contexts {
        let Some(index) = context.site else { continue };
        let (frame, below) = (&context.frames[index], &context.frames[..index]);
        let position = frame.line.map_or(format!("{:#x}", frame.offset), |line| line.to_string());
        let site = sites.entry(format!("{}:{position}", frame.name())).or_default();
        site.bytes += context.alloc_bytes;
        // A library that allocates for itself, before the program starts, is its own site.
        site.is_wrapper |=
            is_wrapper(frame) && !context.frames[index..].iter().all(Frame::is_standard);
        site.skipped
            .extend(below.iter().filter(|it| !is_wrapper(it)).map(|it| it.name().to_owned()));
    }
    let mut sites = Vec::from_iter(sites);
    sites.sort_by_key(|(_, site)| Reverse(site.bytes));
    sites.truncate(TOP);
    sites
}

impl Frame {
    /// Without its parameters and the suffix of a compiler's copy, or else its library's name.
    fn name(&self) -> &str {
        let library = || self.module.as_deref()?.rsplit('/').next();
        let function =
            self.function.as_deref().map(|it| it.trim_start_matches("(anonymous namespace)::"));
        function.and_then(|it| it.split(['(', '.']).next()).or_else(library).unwrap_or("?")
    }

    fn is_standard(&self) -> bool {
        let has_any = |text: &Option<String>, parts: &[&str]| {
            parts.iter().any(|part| text.as_ref().is_some_and(|it| it.contains(part)))
        };
        // `nm` prints the result of a C++ template before its name.
        let name = self.name().trim_start_matches("void ").trim_start_matches('<');
        STANDARD_NAMES.iter().any(|it| name.starts_with(it))
            || has_any(&self.file, &STANDARD_FILES)
            || has_any(&self.module, &STANDARD_LIBRARIES)
    }
}

impl Site {
    fn fault(&self) -> String {
        let skipped = self.skipped.iter().map(|it| format!("skips `{it}`"));
        Vec::from_iter(self.is_wrapper.then(|| "a wrapper".to_owned()).into_iter().chain(skipped))
            .join(", ")
    }
}
