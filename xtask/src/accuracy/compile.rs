//! Builds each program twice from the same sources: plain, and instrumented to get the true counts.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};

use super::cache::Cache;
use super::programs::Program;
use crate::command::CommandExt;
use crate::fixtures;
use crate::workspace::Workspace;

const CLANG: &str = "clang-22";

/// Tail calls and merged calls would give the two builds different stacks.
const COMMON: [&str; 6] =
    ["-O2", "-g", "-pthread", "-fno-optimize-sibling-calls", "-mllvm", "-enable-tail-merge=false"];
const FRAME_POINTERS: &str = "-fno-omit-frame-pointer";
const INSTRUMENT: [&str; 4] =
    [FRAME_POINTERS, "-fmemory-profile", "-mllvm", "-memprof-use-callbacks"];
const WARNINGS: [&str; 2] = ["-Wall", "-Werror"];

#[derive(Clone, Copy, PartialEq)]
pub enum Build {
    Plain,
    Instrumented,
}

pub struct Compiler<'a> {
    workspace: &'a Workspace,
    cache: &'a Cache,
    version: String,
}

impl<'a> Compiler<'a> {
    pub fn new(workspace: &'a Workspace, cache: &'a Cache) -> Result<Self> {
        let version = Command::new(CLANG).arg("--version").capture();
        let version = version.context("`scripts/install-test-tools` installs clang")?.stdout;
        Ok(Self { workspace, cache, version })
    }

    pub fn build(&self, program: &Program, build: Build) -> Result<PathBuf> {
        let flags: &[&str] = if build == Build::Instrumented { &INSTRUMENT } else { &[] };
        let mut objects = Vec::new();
        let mut includes = vec![fixture("support")];
        let mut sources = vec![fixture("support/rounds.c")];
        if let Some(library) = program.library {
            let fetched = library.fetch(self.workspace, self.cache)?;
            for source in &fetched.sources {
                objects.push(self.object(source, &[], &[flags, library.defines].concat())?);
            }
            includes.push(fetched.folder);
            sources.push(fixture(&format!("real/{}.c", program.name)));
        } else {
            sources.push(fixture("support/structures.c"));
            sources.push(fixture(&format!("synthetic/{}.c", program.name)));
        }
        for source in &sources {
            objects.push(self.object(source, &includes, &[flags, &WARNINGS].concat())?);
        }

        let mut link_flags = vec!["-pthread".to_owned(), "-lm".to_owned()];
        if build == Build::Instrumented {
            let flags = [&[FRAME_POINTERS], &WARNINGS[..]].concat();
            for source in ["truth/blocks.c", "truth/libc.c"] {
                objects.push(self.object(&fixture(source), &[fixture("support")], &flags)?);
            }
            let wrappers = fs::read_to_string(fixture("truth/libc.c"))?;
            link_flags.extend(wrapped_names(&wrappers).map(|name| format!("-Wl,--wrap={name}")));
        }
        self.link(program.name, &objects, &link_flags)
    }

    fn object(&self, source: &Path, includes: &[PathBuf], flags: &[&str]) -> Result<PathBuf> {
        let flags = [&COMMON, flags].concat();
        let clang = || {
            let mut clang = Command::new(CLANG);
            for folder in includes {
                clang.arg("-I").arg(folder);
            }
            clang.args(&flags).arg(source);
            clang
        };
        // The key covers the headers too, and the source text, because moved lines change the debug
        // info.
        let expanded = clang().args(["-E", "-P"]).capture()?.stdout;
        let (text, words) = (fs::read(source)?, flags.join(" "));
        let inputs = [self.version.as_bytes(), words.as_bytes(), &text, expanded.as_bytes()];
        let name = source.with_extension("o");
        let name = name.file_name().context("a source has no name")?.to_string_lossy();
        self.cache.get(&name, &inputs, |object| clang().args(["-c", "-o"]).arg(object).run())
    }

    fn link(&self, name: &str, objects: &[PathBuf], flags: &[String]) -> Result<PathBuf> {
        let contents = objects.iter().map(fs::read).collect::<Result<Vec<_>, _>>()?.concat();
        self.cache.get(name, &[&contents, flags.join(" ").as_bytes()], |binary| {
            // As a PIE, the runtime's offsets from the start of the image are addresses in the file.
            Command::new(CLANG).arg("-pie").args(objects).args(flags).arg("-o").arg(binary).run()
        })
    }
}

fn fixture(relative: &str) -> PathBuf {
    fixtures::path("accuracy").join(relative)
}

/// The NAME of each line `WRAP(RESULT, NAME, ...`.
fn wrapped_names(source: &str) -> impl Iterator<Item = &str> {
    source.lines().filter_map(|line| line.strip_prefix("WRAP(")?.split(", ").nth(1))
}
