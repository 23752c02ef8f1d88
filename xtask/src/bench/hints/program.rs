//! The programs, their builds, and where each stage keeps its results.

use std::num::NonZero;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{fmt, fs, thread};

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;

use crate::command::CommandExt;
use crate::fixtures;

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Name {
    Orders,
    Ninja,
    Leveldb,
    Jsoncpp,
    YamlCpp,
    NinjaScan,
    Re2,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Build {
    Plain,
    Instrumented,
    /// ThinLTO and the hinted allocator, but no hints. It tells the hints' gain from theirs.
    Unhinted,
    /// Hinted with LLVM's profile.
    Llvm,
    /// Hinted with the daemon's profile of the first run.
    Ours,
}

pub struct Program {
    pub name: Name,
    sources: PathBuf,
    folder: PathBuf,
}

impl Program {
    pub fn new(name: Name, sources: &Path, results: &Path) -> Self {
        Self { name, sources: sources.to_owned(), folder: results.join(name.to_string()) }
    }

    pub fn path(&self, relative: &str) -> PathBuf {
        self.folder.join(relative)
    }

    pub fn build_folder(&self, build: Build) -> PathBuf {
        self.path(match build {
            Build::Plain => "plain",
            Build::Instrumented => "instrumented",
            Build::Unhinted | Build::Llvm => "llvm",
            Build::Ours => "ours",
        })
    }

    pub fn binary(&self, build: Build) -> Result<PathBuf> {
        let file = if build == Build::Unhinted { "unhinted".into() } else { self.name.to_string() };
        let stage = match build {
            Build::Plain | Build::Instrumented => "build",
            Build::Unhinted | Build::Llvm => "truth",
            Build::Ours => "gain",
        };
        left_by(stage, self.build_folder(build).join(file))
    }

    /// Copies the plain build into `folder`, where a daemon can select it and nothing else.
    pub fn copy_into(&self, folder: &Path) -> Result<PathBuf> {
        let copy = folder.join(self.name.to_string());
        fs::copy(self.binary(Build::Plain)?, &copy)?;
        Ok(copy)
    }

    pub fn llvm_profile(&self) -> Result<PathBuf> {
        left_by("truth", self.path("truth.profdata"))
    }

    /// The copy of the daemon's state directory from a run, counted from 1.
    pub fn store(&self, run: usize) -> PathBuf {
        self.path(&format!("store-{run}"))
    }

    pub fn our_profile(&self, run: usize) -> Result<PathBuf> {
        let mut readelf = Command::new("llvm-readelf-22");
        let notes = readelf.arg("--notes").arg(self.binary(Build::Plain)?).capture()?.stdout;
        let build_id: String = fixtures::figure(&notes, "Build ID:")?;
        left_by("found", self.store(run).join("builds").join(build_id).join("merged.profdata"))
    }

    /// The evidence of all runs together, as that of several hosts.
    pub fn merged_profile(&self) -> PathBuf {
        self.path("merged.profdata")
    }

    /// Brings a build up to date.
    pub fn make(&self, build: Build) -> Result<()> {
        let (kind, profile) = match build {
            Build::Plain => ("plain", PathBuf::new()),
            Build::Instrumented => ("instrumented", PathBuf::new()),
            Build::Unhinted | Build::Llvm => ("hinted", self.llvm_profile()?),
            Build::Ours => ("hinted", left_by("score", self.merged_profile())?),
        };
        let mut make = Command::new("make");
        make.args(["--silent", "--file"]).arg(fixtures::path("hints/Makefile")).args([
            format!("--jobs={}", thread::available_parallelism().map_or(1, NonZero::get)),
            format!("PROGRAM={}", self.name),
            format!("SOURCES={}", self.sources.display()),
            format!("OUT={}", self.build_folder(build).display()),
            format!("BUILD={kind}"),
            format!("PROFILE={}", profile.display()),
        ]);
        make.run().with_context(|| format!("cannot build {}", self.name))
    }
}

impl Name {
    pub fn reads_ninja_project(self) -> bool {
        matches!(self, Self::Ninja | Self::NinjaScan)
    }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(self.to_possible_value().ok_or(fmt::Error)?.get_name())
    }
}

fn left_by(stage: &str, file: PathBuf) -> Result<PathBuf> {
    ensure!(file.exists(), "{} is missing: the {stage} stage makes it", file.display());
    Ok(file)
}
