//! Saves a process's events to a file, and replays them without root or a kernel.
//!
//! The file holds copies of the program's stacks and of the files that it mapped. It is a tool for
//! developers, which the daemon never writes, and its format changes freely.
//!
//! It is a sequence of frames: a tag byte, a time, the length of the payload, and the payload.

use std::fs::File;
use std::io::{self, BufRead, BufWriter, Read, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use nix::sys::memfd::{MFdFlags, memfd_create};
use profiler_profile::file::{FileId, reopen};
use profiler_profile::snapshot::{Ending, Snapshot};
use rustc_hash::{FxHashMap, FxHashSet};
use serde::Serialize;

use crate::aggregate::Aggregator;
use crate::event::{Event, Hit, Role, Start};
use crate::process::MappedFile;

const MAGIC: &[u8; 16] = b"memprofd events\n";

/// A [`Start`] in JSON.
const START: u8 = b'S';
/// A record as the ring held it.
const HIT: u8 = b'H';
/// Any other [`Event`], in JSON.
const EVENT: u8 = b'E';
/// The identity of the file that the next event maps, in JSON.
const FILE_ID: u8 = b'I';
/// The bytes of that file, the first time that it is mapped.
const FILE: u8 = b'F';
/// The role and the ending of a snapshot, in JSON.
const SNAPSHOT: u8 = b'P';

/// The heap's history takes time for each step that passes, so a wild time would stall it.
const MAX_SPAN_NS: u64 = 30 * 86_400 * 1_000_000_000;

pub struct EventLog {
    /// `None` after an error.
    out: Option<BufWriter<File>>,
    saved_files: FxHashSet<FileId>,
}

impl EventLog {
    /// Only its owner can read the file.
    pub fn create(path: &Path, time_ns: u64, start: &Start) -> Result<Self> {
        let file = File::options().write(true).create_new(true).mode(0o600).open(path);
        let mut out = BufWriter::new(file.with_context(|| format!("cannot create {path:?}"))?);
        out.write_all(MAGIC)?;
        write_json(&mut out, START, time_ns, start)?;
        Ok(Self { out: Some(out), saved_files: FxHashSet::default() })
    }

    #[cold]
    pub fn event(&mut self, time_ns: u64, event: &Event) {
        let file = if let Event::Mapped { file, .. } = event { file.as_ref() } else { None };
        let is_new = file.is_some_and(|file| self.saved_files.insert(file.id));
        self.write(|out| {
            if let Event::Hit(hit) = event {
                return write_frame(out, HIT, time_ns, hit.bytes);
            }
            if let Some(file) = file {
                write_json(out, FILE_ID, time_ns, &file.id)?;
                if is_new {
                    let mut bytes = Vec::new();
                    reopen(&file.elf.file)?.read_to_end(&mut bytes)?;
                    write_frame(out, FILE, time_ns, &bytes)?;
                }
            }
            write_json(out, EVENT, time_ns, event)
        });
    }

    pub fn snapshot(&mut self, time_ns: u64, role: Role, ending: Ending) {
        self.write(|out| write_json(out, SNAPSHOT, time_ns, &(role, ending)).and(out.flush()));
    }

    fn write(&mut self, write: impl FnOnce(&mut BufWriter<File>) -> io::Result<()>) {
        if let Some(Err(error)) = self.out.as_mut().map(write) {
            log::error!("events are no longer saved: {error}");
            self.out = None;
        }
    }
}

fn write_json(
    out: &mut impl Write,
    tag: u8,
    time_ns: u64,
    value: &impl Serialize,
) -> io::Result<()> {
    write_frame(out, tag, time_ns, &serde_json::to_vec(value)?)
}

fn write_frame(out: &mut impl Write, tag: u8, time_ns: u64, payload: &[u8]) -> io::Result<()> {
    let (time, len) = (time_ns.to_le_bytes(), (payload.len() as u64).to_le_bytes());
    [&[tag][..], &time, &len, payload].into_iter().try_for_each(|part| out.write_all(part))
}

/// Gives `None` at the end of the file.
fn read_frame(input: &mut impl BufRead) -> Result<Option<(u8, u64, Vec<u8>)>> {
    const TRUNCATED: &str = "it ends in the middle of an event";
    if input.fill_buf()?.is_empty() {
        return Ok(None);
    }
    let (mut head, mut payload) = ([0; 17], Vec::new());
    input.read_exact(&mut head).context(TRUNCATED)?;
    let [time_ns, len] = bytemuck::pod_read_unaligned::<[u64; 2]>(&head[1..]).map(u64::from_le);
    ensure!(input.take(len).read_to_end(&mut payload)? as u64 == len, TRUNCATED);
    Ok(Some((head[0], time_ns, payload)))
}

/// Gives every snapshot that the saved run took, in order and not yet symbolized.
pub fn replay(mut input: impl BufRead) -> Result<Vec<Snapshot>> {
    let mut magic = [0; MAGIC.len()];
    ensure!(input.read_exact(&mut magic).is_ok() && magic == *MAGIC, "it holds no saved events");
    let Some((START, started_ns, start)) = read_frame(&mut input)? else {
        bail!("it does not begin with its process");
    };
    let mut aggregator = Aggregator::new(serde_json::from_slice(&start)?);
    let (mut files, mut next_file, mut snapshots) = (FxHashMap::default(), None, Vec::new());
    while let Some((tag, time_ns, payload)) = read_frame(&mut input)? {
        let is_in_range = time_ns.abs_diff(started_ns) <= MAX_SPAN_NS && time_ns < 1 << 63;
        ensure!(is_in_range, "an event is more than 30 days from its start");
        match tag {
            HIT => {
                let words: Vec<u64> = bytemuck::pod_collect_to_vec(&payload);
                let hit = Hit::check(&bytemuck::cast_slice(&words)[..payload.len()]);
                aggregator.apply(
                    time_ns,
                    &Event::Hit(&hit.context("a hit names no source")?),
                    true,
                );
            }
            EVENT => {
                let mut event = serde_json::from_slice(&payload)?;
                if let Event::Mapped { file, .. } = &mut event {
                    *file = next_file.take().and_then(|id| files.get(&id).cloned());
                }
                aggregator.apply(time_ns, &event, true);
            }
            FILE_ID => next_file = Some(serde_json::from_slice::<FileId>(&payload)?),
            FILE => {
                let mut copy = File::from(memfd_create(c"memprofd-replay", MFdFlags::MFD_CLOEXEC)?);
                copy.write_all(&payload)?;
                let mut file = MappedFile::read(copy)?;
                file.id = next_file.context("a file has no identity")?;
                files.insert(file.id, Arc::new(file));
            }
            SNAPSHOT => {
                let (role, ending) = serde_json::from_slice(&payload)?;
                snapshots.extend(aggregator.snapshot(role, time_ns, ending, drop));
                if role == Role::Primary && ending != Ending::Running {
                    break;
                }
            }
            _ => bail!("it has a frame of the unknown kind {tag}"),
        }
    }
    Ok(snapshots)
}
