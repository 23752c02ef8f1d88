//! A running program, and what can be measured of it from outside.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use tempfile::TempDir;

use super::program::{Name, Program};
use crate::prometheus::background::{Background, eventually};

/// The address space that `hinted_new.cc` reserves, which no other mapping comes near.
const COLD_HEAP_KIB: f64 = (256 << 20) as f64;

#[derive(Clone, Copy, PartialEq)]
pub enum Pace {
    Paced,
    Flat,
}

pub struct Service {
    name: Name,
    process: Background,
    /// The program's current folder.
    _folder: TempDir,
}

/// For ninja a request is an edge, and the time is its own, without its commands'.
#[derive(Clone, Copy, Default)]
pub struct Progress {
    requests: f64,
    cpu_seconds: f64,
}

/// In MB.
#[derive(Debug, Default, PartialEq)]
pub struct Memory {
    pub resident: f64,
    /// Only what no file backs, since other processes touch a file's pages too.
    pub touched: f64,
    pub cold_heap: f64,
}

impl Progress {
    pub fn requests_per_cpu_second_since(self, start: Self) -> f64 {
        (self.requests - start.requests) / (self.cpu_seconds - start.cpu_seconds)
    }
}

impl Service {
    pub fn start(
        program: &Program,
        binary: &Path,
        pace: Pace,
        env: &[(&str, &str)],
    ) -> Result<Self> {
        let folder = TempDir::with_prefix("memprofd-hints-")?;
        let mut command = Command::new(binary);
        command.current_dir(&folder).envs(env.iter().copied());
        if program.name.reads_ninja_project() {
            symlink(program.path("project"), folder.path().join("project"))?;
        }
        if program.name == Name::Ninja {
            command.args(["-j1", "-f", "project/build.ninja"]).env("NINJA_STATUS", "served %f ");
            command.env("STEP", if pace == Pace::Paced { "sleep 0.1" } else { ":" });
        } else {
            command.arg(if pace == Pace::Paced { "paced" } else { "flat" });
        }
        let process = Background::start(&mut command, &folder.path().join("log"))?;
        Ok(Self { name: program.name, process, _folder: folder })
    }

    pub fn pid(&self) -> u32 {
        self.process.pid()
    }

    /// Returns once the data is loaded and the first request is served.
    pub fn await_serving(&mut self) -> Result<()> {
        self.process.await_line("served ").map(drop).context(self.name)
    }

    pub fn signal(&mut self, signal: i32) -> Result<()> {
        self.process.signal(signal)
    }

    /// Has the program call `exit`, where LLVM's runtime writes its profile.
    pub fn finish(mut self) -> Result<()> {
        self.ensure_running()?;
        self.signal(libc::SIGINT)?;
        eventually(|| {
            ensure!(!self.process.is_running()?, "SIGINT did not end {}", self.name);
            Ok(())
        })
    }

    fn ensure_running(&mut self) -> Result<()> {
        let running = self.process.is_running()?;
        ensure!(running, "{} ended early: {:?}", self.name, self.process.output()?.lines().last());
        Ok(())
    }

    pub fn progress(&mut self) -> Result<Progress> {
        self.ensure_running()?;
        let cpu_seconds = self.process.cpu_seconds().context(self.name)?;
        let output = self.process.output()?;
        let requests =
            last_count(&output).with_context(|| format!("{} served nothing", self.name))?;
        Ok(Progress { requests, cpu_seconds })
    }

    pub fn forget_touches(&self) -> Result<()> {
        // 1 clears the accessed bits. Only 4 flushes the TLB, without which they would not come back.
        for request in ["1", "4"] {
            fs::write(format!("/proc/{}/clear_refs", self.pid()), request)?;
        }
        Ok(())
    }

    pub fn memory(&mut self) -> Result<Memory> {
        self.ensure_running()?;
        parse_smaps(&fs::read_to_string(format!("/proc/{}/smaps", self.pid()))?)
    }
}

fn last_count(output: &str) -> Option<f64> {
    let (whole_lines, _) = output.rsplit_once('\n')?;
    whole_lines
        .lines()
        .rev()
        .find_map(|it| it.strip_prefix("served ")?.split(' ').next()?.parse().ok())
}

fn parse_smaps(smaps: &str) -> Result<Memory> {
    let mut memory = Memory::default();
    let (mut is_anonymous, mut is_cold_heap) = (false, false);
    for line in smaps.lines() {
        let words = Vec::from_iter(line.split_whitespace());
        let megabytes = |kib: &str| kib.parse::<f64>().map(|it| it * 1024.0 / 1e6);
        match words[..] {
            [range, _, _, _, inode, ..] if !range.ends_with(':') => is_anonymous = inode == "0",
            ["Size:", kib, _] => is_cold_heap = kib.parse::<f64>()? >= COLD_HEAP_KIB,
            ["Rss:", kib, _] => {
                memory.resident += megabytes(kib)?;
                memory.cold_heap += if is_cold_heap { megabytes(kib)? } else { 0.0 };
            }
            ["Referenced:", kib, _] if is_anonymous => memory.touched += megabytes(kib)?,
            _ => {}
        }
    }
    Ok(memory)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_half_written_line_is_not_counted() {
        assert_eq!(last_count("served 100\nserved 200 Building a.o\nserved 3"), Some(200.0));
    }

    #[test]
    fn touched_memory_leaves_files_out() {
        let smaps = "\
            1-2 r-xp 0 fe:00 77 /bin/a\nSize: 1000 kB\nRss: 1000 kB\nReferenced: 1000 kB\n\
            3-4 rw-p 0 00:00 0 [heap]\nSize: 4000 kB\nRss: 2000 kB\nReferenced: 1000 kB\n\
            VmFlags: rd wr mr mw me\n\
            5-6 rw-p 0 00:00 0\nSize: 268435456 kB\nRss: 1000 kB\nReferenced: 0 kB\n";
        let expected = Memory { resident: 4.096, touched: 1.024, cold_heap: 1.024 };
        assert_eq!(parse_smaps(smaps).unwrap(), expected);
    }
}
