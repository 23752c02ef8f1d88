//! The few lines that `record` and `attach` end with.

use std::cmp::Reverse;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use super::memory::Cause;
use super::totals::{self, Totals};
use super::{Measure, accesses, candidates, memory, overview, sites, suspects};
use crate::export::Written;
use crate::file::file_name;
use crate::snapshot::{Place, View};
use crate::terminal::wording::{self, bytes, counted, number};

const DETAILED_PROCESSES: usize = 3;
const TOP_SITES: usize = 5;

/// What the summary needs of one profile. It is small, so that the snapshot can be dropped.
#[derive(Clone, Debug)]
pub struct Digest {
    /// The lines that are printed if this is one of the largest profiles.
    details: Vec<String>,
    totals: Totals,
    lost_events: u64,
    /// How many allocations have a truncated stack.
    truncated: u64,
    folder: PathBuf,
}

impl Digest {
    pub fn new(view: &View) -> Self {
        let (snapshot, totals) = (view.snapshot, Totals::of(view.snapshot));
        let mut details =
            vec![format!("{}: {}", overview::process(snapshot), overview::heap(&totals))];
        if !view.contexts.is_empty() {
            details.extend(sites::table(view, Measure::Allocated, TOP_SITES));
        }
        details.extend(memory::brief(snapshot));
        let growth = memory::MemoryGrowth::of(snapshot)
            .filter(|it| !matches!(it.cause, Cause::None | Cause::Files));
        details.extend(growth.map(|it| it.sentence));
        details.push(overview::exactness(snapshot));
        details.extend(overview::cautions(snapshot));
        details.extend((snapshot.capture.ticks.hz > 0).then(|| accesses::overview(view)));
        if let Some(suspect) = suspects(view).first() {
            details.push(format!("leak suspect, {}: {}", suspect.rate(), suspect.site));
        }
        if let Some(candidate) = candidates(view).first() {
            details.push(format!("leak candidate, {}: {}", candidate.rate(), candidate.site));
            details.push(candidates::next_step(snapshot));
        }
        details.extend(overview::truncated_stacks(snapshot, &totals));

        let truncated = totals::sum(totals::truncated_stacks(snapshot).into_values());
        let lost_events = snapshot.losses.total();
        Self { details, totals, lost_events, truncated, folder: PathBuf::new() }
    }

    /// Adds what the files hold.
    pub fn with_files(mut self, view: &View, written: Written) -> Self {
        let names = written.files().map(file_name).join(",");
        self.details.push(format!("wrote {}/{{{names}}}", wording::path(&written.folder)));
        self.details.extend(memprof_notes(view, &written));
        Self { folder: written.folder, ..self }
    }
}

/// Explains what the two MemProf files leave out, and how to get it back.
fn memprof_notes(view: &View, written: &Written) -> Vec<String> {
    const CURE: &str = "build with -g, or install the program's debug package";
    let left_out = |file, count, lacking| {
        let contexts = counted(count, "context");
        (count > 0).then(|| format!("the .{file} leaves out {contexts} without {lacking}"))
    };
    let mut notes = Vec::from_iter(left_out("memprofraw", written.dropped_from_raw, "a stack"));
    if written.contexts > 0 && written.dropped_from_indexed == written.contexts {
        notes.push(format!("the .profdata is empty, as no frame has debug info: {CURE}"));
        return notes;
    }
    let is_main = |place: &&Place| view.module(place).is_some_and(|module| module.is_main);
    let mut in_executable = view.places.iter().filter(is_main).peekable();
    if in_executable.peek().is_some() && !in_executable.any(Place::has_source) {
        let effect = "the .profdata is empty of its frames";
        notes.push(format!("the executable has no debug info, so {effect}: {CURE}"));
    }
    notes.extend(left_out("profdata", written.dropped_from_indexed, "debug info"));
    notes
}

/// Details the largest profiles, sums up the rest, and names the command to try next.
pub fn summary(profiles: &[Digest], out: &mut dyn Write) -> io::Result<()> {
    let mut by_size: Vec<_> = profiles.iter().collect();
    by_size.sort_by_key(|profile| Reverse(profile.totals.alloc_bytes));
    let (largest, rest) = by_size.split_at(by_size.len().min(DETAILED_PROCESSES));
    let folder = match largest {
        [] => return writeln!(out, "memprofd: no process was profiled"),
        [only] => &only.folder,
        [first, ..] => first.folder.parent().unwrap_or(&first.folder),
    };
    largest.iter().try_for_each(|it| writeln!(out, "memprofd: {}", it.details.join("\n  ")))?;
    if !rest.is_empty() {
        write_rest(rest, out)?;
    }
    let folder = if folder.as_os_str().is_empty() { Path::new(".") } else { folder };
    writeln!(out, "next: memprofd report {}", wording::shell_word(folder))
}

fn write_rest(rest: &[&Digest], out: &mut dyn Write) -> io::Result<()> {
    let sum = |of: fn(&Digest) -> u64| totals::sum(rest.iter().map(|profile| of(profile)));
    writeln!(
        out,
        "memprofd: and {}: {} in {}; {} live",
        counted(rest.len() as u64, "smaller profile"),
        bytes(sum(|it| it.totals.alloc_bytes)),
        counted(sum(|it| it.totals.alloc_count), "allocation"),
        bytes(sum(|it| it.totals.live_bytes)),
    )?;
    if let lost @ 1.. = sum(|it| it.lost_events) {
        let inexact = number(sum(|it| (it.lost_events > 0).into()));
        writeln!(out, "  NOT EXACT: {} lost, in {inexact} of them", counted(lost, "event"))?;
    }
    if let count @ 1.. = sum(|it| it.truncated) {
        writeln!(out, "  cut stacks: {} of their allocations", number(count))?;
    }
    Ok(())
}
