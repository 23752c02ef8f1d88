//! Checks that memprofd really probed the copies. Otherwise equal results would prove nothing.

use std::collections::{BTreeMap, BTreeSet};
use std::io::BufReader;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use super::cell::Cell;
use super::gate::Gates;
use super::mode::Mode;

/// What memprofd reported, apart from its profiles.
#[derive(Default)]
pub struct Log {
    /// Only `record` reports this.
    pub events: Option<u64>,
    pub remarks: Vec<String>,
    pub gaps: Vec<String>,
}

#[derive(Deserialize)]
struct Report {
    processes: Vec<Profile>,
}

#[derive(Deserialize)]
struct Profile {
    pid: u32,
    exe: PathBuf,
    source: String,
    basis: String,
    alloc_count: u64,
    losses: BTreeMap<String, u64>,
    pages: Option<Pages>,
    safeguards: Vec<Safeguard>,
}

#[derive(Deserialize)]
struct Safeguard {
    kind: String,
}

#[derive(Deserialize)]
struct Pages {
    scans: u64,
    /// The placed blocks that were seen.
    blocks: u64,
}

#[derive(Default, Serialize, Deserialize)]
pub struct Evidence {
    /// The processes of the program's own executable that have allocations in their profile.
    pub processes: usize,
    pub allocations: u64,
    pub is_exact: bool,
    pub events: Option<u64>,
    pub remarks: Vec<String>,
    /// Any entry here fails the cell.
    pub gaps: Vec<String>,
}

impl Evidence {
    pub fn gather(cell: &Cell, gates: &Gates, log: Log) -> Result<Self> {
        let mode = cell.profiling.context("a run alone has no profiles")?.mode;
        let Log { events, mut remarks, mut gaps } = log;
        let mut profiles = match mode {
            Mode::Insert => read_insertions(cell)?,
            _ => read_profiles(cell, &cell.profiles())?,
        };
        profiles.retain(|it| it.exe == cell.program.executable && it.alloc_count > 0);
        let mut losses = BTreeMap::<&str, u64>::new();
        for (cause, count) in profiles.iter().flat_map(|it| &it.losses) {
            *losses.entry(cause).or_default() += count;
        }
        losses.retain(|_, count| *count > 0);
        remarks.extend(losses.iter().map(|(cause, count)| format!("{count} lost, as `{cause}`")));

        if mode == Mode::Pages {
            let blocks: u64 = profiles.iter().flat_map(|it| &it.pages).map(|it| it.blocks).sum();
            remarks.push(format!("{blocks} placed blocks were watched"));
        }

        if events == Some(0) || (mode == Mode::Insert && profiles.is_empty()) {
            gaps.push("no event was captured".into());
        }
        if !gates.have_met {
            gaps.push("the copies were never probed at once".into());
        }
        if gates.have_given_up {
            gaps.push("a process timed out at a gate, waiting to be probed".into());
        }
        // Insertions go into whichever processes chance picks.
        let watched = if mode == Mode::Insert { Vec::new() } else { gates.watched()? };
        for (copy, pids) in (1..).zip(watched) {
            for &pid in &pids {
                let source = mode.source();
                if !profiles.iter().any(|it| it.pid == pid && it.source == source) {
                    gaps.push(format!(
                        "process {pid} of copy {copy} has no allocation from the {source}"
                    ));
                }
            }
            let mut own = profiles.iter().filter(|it| pids.contains(&it.pid));
            // A small program may have no placed block live at the moment of a scan.
            let was_watched = |it: &Profile| {
                it.pages.as_ref().is_some_and(|it| it.scans > 0)
                    && !it.safeguards.iter().any(|it| it.kind.starts_with("pages_"))
            };
            if mode == Mode::Pages && !own.any(was_watched) {
                gaps.push(format!("copy {copy} placed no blocks, or was not scanned"));
            }
        }
        Ok(Self {
            processes: match mode {
                Mode::Insert => BTreeSet::from_iter(profiles.iter().map(|it| it.pid)).len(),
                _ => profiles.len(),
            },
            allocations: profiles.iter().map(|it| it.alloc_count).sum(),
            is_exact: profiles.iter().all(|it| it.basis == "exact"),
            events,
            remarks,
            gaps,
        })
    }
}

/// The lines of memprofd's own log, without the name that prefixes them.
pub fn own_words(log: &str) -> impl Iterator<Item = &str> {
    log.lines().filter_map(|line| line.strip_prefix("memprofd: "))
}

/// Each attach has a folder of its own, since a report has only a process's latest profile.
fn read_insertions(cell: &Cell) -> Result<Vec<Profile>> {
    let mut profiles = Vec::new();
    for attach in cell.profiles().read_dir()? {
        // One that is killed or refused writes none.
        for process in attach?.path().read_dir()? {
            let snapshot = process?.path().join("heap.snapshot");
            if snapshot.exists() {
                profiles.extend(read_profiles(cell, &snapshot)?);
            }
        }
    }
    profiles.retain(|it| it.source == Mode::Insert.source());
    Ok(profiles)
}

fn read_profiles(cell: &Cell, path: &Path) -> Result<Vec<Profile>> {
    let mut command = Command::new(&cell.memprofd);
    command.args(["report", "--format", "json"]).arg(path);
    // Parse it as a stream, since the stacks can take hundreds of megabytes.
    let mut child = command.stdout(Stdio::piped()).spawn()?;
    let output = BufReader::new(child.stdout.take().context("no pipe")?);
    let report = serde_json::from_reader::<_, Report>(output);
    let status = child.wait()?;
    ensure!(status.success(), "memprofd report: {status}");
    Ok(report?.processes)
}
