//! The few lines that `record` and `attach` end with.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::io::{self, Write};
use std::path::Path;

use super::totals::{self, Totals};
use super::{Measure, accesses, overview, sites};
use crate::export::Written;
use crate::snapshot::{Snapshot, Truncation, View};
use crate::terminal::wording::{self, bytes, counted, number};

const DETAILED_PROCESSES: usize = 3;
const TOP_SITES: usize = 5;

/// What the summary says of one profile: a few hundred bytes, so that its snapshot can go.
#[derive(Clone, Debug)]
pub struct Digest {
    process: String,
    totals: Totals,
    exactness: String,
    safeguards: Vec<String>,
    classes: Option<String>,
    suspect: Option<String>,
    lost_events: u64,
    cuts: BTreeMap<Truncation, u64>,
    sites: Vec<String>,
    /// Whether the executable is in the stacks, and none of its frames has a source position.
    executable_lacks_debug_info: bool,
    written: Written,
}

impl Digest {
    pub fn new(snapshot: &Snapshot, written: Written) -> Self {
        let view = View::new(snapshot);
        let mut in_executable = (view.places.iter())
            .filter(|place| view.module(place).is_some_and(|module| module.is_main))
            .peekable();
        Self {
            process: overview::process(snapshot),
            totals: Totals::of(snapshot),
            exactness: overview::exactness(snapshot),
            safeguards: overview::safeguards(snapshot).collect(),
            classes: (snapshot.capture.ticks.hz > 0).then(|| accesses::overview(&view)),
            suspect: super::suspects(&view)
                .first()
                .map(|it| format!("leak suspect, {}: {}", it.rate(), it.site)),
            lost_events: snapshot.losses.total(),
            cuts: totals::cut_stacks(snapshot),
            sites: if view.contexts.is_empty() {
                vec![]
            } else {
                sites::table(&view, Measure::Allocated, TOP_SITES)
            },
            executable_lacks_debug_info: in_executable.peek().is_some()
                && !in_executable.any(|place| place.has_source()),
            written,
        }
    }

    fn write(&self, out: &mut dyn Write) -> io::Result<()> {
        writeln!(out, "memprofd: {}: {}", self.process, overview::heap(&self.totals))?;
        self.sites.iter().try_for_each(|line| writeln!(out, "  {line}"))?;
        writeln!(out, "  {}", self.exactness)?;
        let mut notes = self.safeguards.iter().chain(&self.classes).chain(&self.suspect);
        notes.try_for_each(|line| writeln!(out, "  {line}"))?;
        if let Some(cuts) = overview::cut_stacks(&self.cuts, self.totals.alloc_count) {
            writeln!(out, "  {cuts}")?;
        }
        let names = self.written.files().map(|file| file.file_name().unwrap_or_default());
        let names = names.map(|name| name.to_string_lossy()).join(",");
        writeln!(out, "  wrote {}/{{{names}}}", wording::path(&self.written.folder))?;
        self.write_memprof_notes(out)
    }

    fn write_memprof_notes(&self, out: &mut dyn Write) -> io::Result<()> {
        const CURE: &str = "build with -g, or install the program's debug package";
        let Written { contexts, dropped_from_raw, dropped_from_indexed, .. } = self.written;
        let some = |count| counted(count, "context");
        if dropped_from_raw > 0 {
            writeln!(
                out,
                "  the .memprofraw leaves out {} without a stack",
                some(dropped_from_raw)
            )?;
        }
        if contexts > 0 && dropped_from_indexed == contexts {
            return writeln!(out, "  the .profdata is empty, as no frame has debug info: {CURE}");
        }
        if self.executable_lacks_debug_info {
            writeln!(
                out,
                "  the executable has no debug info, so the .profdata is empty of its frames: {CURE}"
            )?;
        }
        if dropped_from_indexed > 0 {
            writeln!(
                out,
                "  the .profdata leaves out {} without debug info",
                some(dropped_from_indexed)
            )?;
        }
        Ok(())
    }
}

/// Details the largest profiles, sums up the rest, and names the command to try next.
pub fn summary(profiles: &[Digest], out: &mut dyn Write) -> io::Result<()> {
    let mut by_size: Vec<_> = profiles.iter().collect();
    by_size.sort_by_key(|profile| Reverse(profile.totals.alloc_bytes));
    let (largest, rest) = by_size.split_at(by_size.len().min(DETAILED_PROCESSES));
    let folder = match largest {
        [] => return writeln!(out, "memprofd: no process was profiled"),
        [only] => &only.written.folder,
        [first, ..] => first.written.folder.parent().unwrap_or(&first.written.folder),
    };
    largest.iter().try_for_each(|profile| profile.write(out))?;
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
    if let cut @ 1.. = sum(|it| totals::sum(it.cuts.values().copied())) {
        writeln!(out, "  cut stacks: {} of their allocations", number(cut))?;
    }
    Ok(())
}
