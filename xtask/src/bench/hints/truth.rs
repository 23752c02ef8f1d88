//! LLVM's own profile of each program under the paced load, and the contexts that clang matches.

use std::collections::{HashMap, HashSet};
use std::process::Command;
use std::time::Duration;
use std::{fs, thread};

use anyhow::{Context, Result, ensure};

use super::profile::{self, PROFDATA, Profile};
use super::program::{Build, Program};
use super::service::{Pace, Service};
use crate::command::CommandExt;

pub struct Truth {
    pub profile: Profile,
    /// The ids of the contexts that clang matched to a `new` that it compiled.
    pub hintable: HashSet<u64>,
    /// Linkage names by GUID.
    pub names: HashMap<u64, String>,
}

pub fn run(programs: &[Program], length: Duration) -> Result<()> {
    let mut services = Vec::new();
    for program in programs {
        // The runtime would keep only 30 frames.
        let options = format!("malloc_context_size=255:log_path={}", program.path("raw").display());
        let binary = program.binary(Build::Instrumented)?;
        services.push(Service::start(
            program,
            &binary,
            Pace::Paced,
            &[("MEMPROF_OPTIONS", &options)],
        )?);
    }
    services.iter_mut().try_for_each(Service::await_serving)?;
    thread::sleep(length);
    let pids = Vec::from_iter(services.iter().map(Service::pid));
    services.into_iter().try_for_each(Service::finish)?;

    for (program, pid) in programs.iter().zip(pids) {
        let raw = program.path("truth.memprofraw");
        fs::rename(program.path(&format!("raw.{pid}")), &raw)
            .with_context(|| format!("{} wrote no profile", program.name))?;
        let mut merge = Command::new(PROFDATA);
        merge
            .arg("merge")
            .arg(&raw)
            .arg("--profiled-binary")
            .arg(program.binary(Build::Instrumented)?);
        merge.arg("-o").arg(program.path("truth.profdata")).capture()?;
    }
    programs.iter().try_for_each(|it| it.make(Build::Llvm))
}

impl Truth {
    pub fn read(program: &Program) -> Result<Self> {
        let profile = profile::read(&program.llvm_profile()?)?;
        program.make(Build::Llvm)?;
        let mut hintable = HashSet::new();
        for entry in fs::read_dir(program.build_folder(Build::Llvm).join("objects"))? {
            let path = entry?.path();
            if path.extension().is_some_and(|it| it == "log") {
                hintable.extend(fs::read_to_string(path)?.lines().filter_map(matched_id));
            }
        }
        let unknown = hintable.iter().find(|id| !profile.contains_key(id));
        ensure!(
            unknown.is_none(),
            "clang matched context {unknown:?}, which is not in the profile"
        );
        Ok(Self { profile, hintable, names: names(program)? })
    }
}

/// Reads a line of `-memprof-print-match-info`.
fn matched_id(line: &str) -> Option<u64> {
    let (_, rest) = line.strip_prefix("MemProf ")?.split_once(" context with id ")?;
    rest.split(' ').next()?.parse().ok()
}

fn names(program: &Program) -> Result<HashMap<u64, String>> {
    let mut show = Command::new(PROFDATA);
    show.args(["show", "--memory"]).arg(program.path("truth.memprofraw"));
    let text =
        show.arg("--profiled-binary").arg(program.binary(Build::Instrumented)?).capture()?.stdout;
    let name = |(first, second): (&str, &str)| {
        let guid = first.trim().strip_prefix("Function: ")?.parse().ok()?;
        Some((guid, second.trim().strip_prefix("SymbolName: ")?.to_owned()))
    };
    Ok(text.lines().zip(text.lines().skip(1)).filter_map(name).collect())
}
