//! memprofd's profile of an uninstrumented run.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Result, bail, ensure};
use serde_json::Value;
use tempfile::TempDir;

use super::json::Members;
use super::stack::{Call, Stack};
use crate::command::CommandExt;
use crate::fixtures;

pub const EMULATED_SECONDS: f64 = 250.0;

#[derive(Clone, Copy)]
pub enum Clock {
    /// The program does not sleep, and the thresholds are scaled as if it had.
    Stretched,
    /// The program sleeps this many seconds in all.
    True { sleep: u32 },
}

impl Clock {
    pub fn sleep(self) -> u32 {
        match self {
            Self::Stretched => 0,
            Self::True { sleep } => sleep,
        }
    }
}

/// A cold context lives at least `lifetime` seconds, and stays below `density`.
#[derive(Clone, Copy)]
pub struct Thresholds {
    pub lifetime: f64,
    pub density: f64,
}

impl Thresholds {
    pub const LLVM: Self = Self { lifetime: 200.0, density: 0.05 };

    fn stretched(stretch: f64) -> Self {
        // Rounded to whole milliseconds, because it is passed to memprofd in that unit.
        let lifetime = (Self::LLVM.lifetime / stretch * 1e3).round() / 1e3;
        Self { lifetime, density: Self::LLVM.density * stretch }
    }
}

pub struct Profile {
    pub checksum: u64,
    pub seconds: f64,
    pub hz: u32,
    pub thresholds: Thresholds,
    pub contexts: Vec<Reported>,
}

pub struct Reported {
    /// Empty for a block that libc allocated for itself.
    pub stack: Stack,
    pub count: f64,
    pub bytes: f64,
    /// The mean lifetime, in seconds.
    pub lifetime: f64,
    pub accesses: f64,
    pub class: String,
    /// The context's JSON, without its frames.
    pub json: Value,
}

impl Reported {
    fn new(context: &Value, exe: &str) -> Result<Self> {
        let own_frames = context.list("frames")?.iter().take_while(|frame| frame["module"] == exe);
        let call = |frame| Call::from_json(frame, ["function", "line", "column"]);
        let mut json = context.clone();
        json.as_object_mut().and_then(|members| members.remove("frames"));
        Ok(Self {
            stack: own_frames.map(call).collect(),
            count: context.number("alloc_count")?,
            bytes: context.number("alloc_bytes")?,
            lifetime: context.number("mean_lifetime_ms")? / 1e3,
            accesses: context.number("accesses")?,
            class: context.text("class")?.to_owned(),
            json,
        })
    }

    pub fn is_cold(&self) -> bool {
        self.class == "cold"
    }
}

pub struct Memprofd {
    binary: PathBuf,
}

impl Memprofd {
    pub fn new(binary: PathBuf) -> Self {
        Self { binary }
    }

    pub fn profile(&self, program: &Path, clock: Clock, hz: u32) -> Result<Profile> {
        let (folder, output) = self.record(program, clock.sleep(), hz)?;
        let mut process = self.report(folder.path(), &[])?;
        let seconds = process.number("duration_ms")? / 1e3;
        let mut thresholds = Thresholds::LLVM;
        if let Clock::Stretched = clock {
            thresholds = Thresholds::stretched(EMULATED_SECONDS / seconds);
            let options = [
                format!("--cold-lifetime={:.0}ms", thresholds.lifetime * 1e3),
                format!("--cold-density={}", thresholds.density),
            ];
            process = self.report(folder.path(), &options)?;
        }
        ensure!(process["exact"] == true, "memprofd lost events: {}", process["losses"]);
        let exe = process.text("exe")?;
        let contexts = process.list("contexts")?.iter().map(|context| Reported::new(context, exe));
        let contexts = contexts.collect::<Result<_>>()?;
        let checksum = fixtures::figure(&output, "checksum")?;
        Ok(Profile { checksum, seconds, hz, thresholds, contexts })
    }

    /// How long the program's rounds take under memprofd, by its own clock.
    pub fn seconds_of_work(&self, program: &Path, hz: u32) -> Result<f64> {
        fixtures::figure(&self.record(program, 0, hz)?.1, "seconds")
    }

    /// Returns the folder of the profile, and what the program printed.
    fn record(&self, program: &Path, sleep: u32, hz: u32) -> Result<(TempDir, String)> {
        let folder = TempDir::with_prefix("memprofd-accuracy-")?;
        let mut record = Command::new(&self.binary);
        record.args(["record", &format!("--access-hz={hz}"), "-o"]).arg(folder.path());
        let printed = record.arg("--").arg(program).arg(sleep.to_string()).capture()?;
        Ok((folder, printed.stdout))
    }

    fn report(&self, folder: &Path, options: &[String]) -> Result<Value> {
        let mut report = Command::new(&self.binary);
        report.args(["report", "--format", "json"]).args(options).arg(folder);
        let report: Value = serde_json::from_str(&report.capture()?.stdout)?;
        match report.list("processes")? {
            [process] => Ok(process.clone()),
            processes => bail!("the report has {} processes instead of one", processes.len()),
        }
    }
}
