//! The text report: how a profile was taken, its totals, and its largest contexts.

use std::cmp::Reverse;
use std::io::{self, Write};

use rustc_hash::FxHashSet;

use super::calls::Call;
use super::overview::Fact;
use super::{
    Filter, Measure, Options, accesses, candidates, memory, overview, sites, suspects, totals,
};
use crate::snapshot::{ContextStats, Snapshot, Truncation, View};
use crate::terminal::palette::{AMOUNT, ASIDE, HEADING, Palette, WARNING};
use crate::terminal::wording::{bytes, counted, number, percent, shortened};

const TOP_SITES: usize = 10;
const TOP_CONTEXTS: usize = 5;
const MAX_FRAMES: usize = 24;
const MAX_STANDARD_RUN: usize = 3;

const RANKINGS: [Measure; 6] = [
    Measure::Allocated,
    Measure::Peak,
    Measure::Live,
    Measure::Count,
    Measure::ShortLived,
    Measure::Cold,
];

pub fn write(
    view: &View,
    filter: &Filter,
    options: &Options,
    out: &mut dyn Write,
) -> io::Result<()> {
    let Options { palette, sort, limit, .. } = *options;
    let title = format!("== {}", overview::title(view.snapshot));
    writeln!(out, "{}", palette.paint(HEADING, title))?;
    write_facts(options.at.map(|_| taken(view.snapshot)).as_slice(), palette, out)?;
    write_facts(&overview::facts(view, filter), palette, out)?;

    let rows = limit.unwrap_or(TOP_CONTEXTS);
    let mut report = Report { view, palette, rows, shown: FxHashSet::default(), out };
    report.memory()?;
    if sort == Some(Measure::Mapped) {
        report.mappings_with_stacks()?;
        return writeln!(out);
    }
    report.sites(sort.unwrap_or(Measure::Allocated), limit.unwrap_or(TOP_SITES))?;
    report.mappings()?;
    report.suspects()?;
    report.candidates()?;
    let known = RANKINGS.into_iter().filter(|it| it.is_in(view.snapshot));
    for measure in known.filter(|&it| sort.is_none_or(|sort| sort == it)) {
        let title = format!("Most {}", measure.noun());
        let any = report.ranking(&title, measure, |stats| measure.of(stats, view.snapshot))?;
        if !any && sort.is_some() {
            writeln!(report.out, "\nNo context has any {}", measure.noun())?;
        }
    }
    if sort.is_none_or(|sort| sort == Measure::Cold) {
        report.ranking("Most bytes that may yet prove cold", Measure::Cold, |stats| {
            let unknown = accesses::bytes_in_class(stats, &view.snapshot.capture, "unknown");
            if stats.evidence.is_measured() || stats.pages.is_some() { unknown } else { 0 }
        })?;
    }
    writeln!(out)
}

struct Report<'a> {
    view: &'a View<'a>,
    palette: Palette,
    rows: usize,
    /// The contexts whose stacks were already printed. Later rankings refer to them by number.
    shown: FxHashSet<usize>,
    out: &'a mut dyn Write,
}

impl Report<'_> {
    fn heading(&mut self, text: &str) -> io::Result<()> {
        writeln!(self.out, "\n{}", self.palette.paint(HEADING, text))
    }

    /// Ends a list that has this many entries in all.
    fn note_rest(&mut self, entries: usize) -> io::Result<()> {
        let rest @ 1.. = entries.saturating_sub(self.rows) else { return Ok(()) };
        let note = format!("… and {} more; -n shows them", number(rest as u64));
        writeln!(self.out, "  {}", self.palette.paint(ASIDE, note))
    }

    fn sites(&mut self, order: Measure, rows: usize) -> io::Result<()> {
        let contexts = self.view.contexts.len() as u64;
        if contexts == 0 {
            return Ok(());
        }
        self.heading(&format!("Top sites, of {}", counted(contexts, "context")))?;
        let table = sites::table(self.view, order, rows);
        writeln!(self.out, "  {}", self.palette.paint(ASIDE, &table[0]))?;
        table[1..].iter().try_for_each(|line| writeln!(self.out, "  {line}"))
    }

    fn memory(&mut self) -> io::Result<()> {
        let Some((heading, lines)) = memory::table(self.view.snapshot) else { return Ok(()) };
        self.heading(&heading)?;
        lines.iter().try_for_each(|line| writeln!(self.out, "  {line}"))
    }

    fn mappings_with_stacks(&mut self) -> io::Result<()> {
        let view = View::of_mappings(self.view.snapshot);
        let mut contexts =
            Vec::from_iter(view.contexts.iter().filter(|it| it.stats().live_bytes > 0));
        if contexts.is_empty() {
            return writeln!(self.out, "\nNo context has any {}", Measure::Mapped.noun());
        }
        contexts.sort_by_key(|context| Reverse(context.stats().live_bytes));
        let count = counted(contexts.len() as u64, "context");
        self.heading(&format!("Most bytes still mapped, which need not be resident, of {count}"))?;
        contexts.into_iter().take(self.rows).try_for_each(|context| {
            writeln!(self.out, "  {}", overview::contents(context, view.snapshot))?;
            write_stack(Call::stack(&view, context), context.truncation(), self.palette, self.out)
        })
    }

    fn mappings(&mut self) -> io::Result<()> {
        if self.view.snapshot.mappings.is_empty() {
            return Ok(());
        }
        self.heading(
            "Anonymous memory that the program mapped itself, which need not be resident",
        )?;
        let view = View::of_mappings(self.view.snapshot);
        let mut contexts = Vec::from_iter(&view.contexts);
        contexts.sort_by_key(|context| Reverse(context.stats().live_bytes));
        contexts.iter().take(self.rows).try_for_each(|context| {
            let ContextStats { live_bytes, mib, .. } = context.stats();
            let (live, calls) = (bytes(*live_bytes), counted(mib.alloc_count, "call"));
            let site = sites::name(&view, context);
            let all = bytes(mib.total_size);
            writeln!(self.out, "  {live:>10} still mapped, of {all} in {calls}  {site}")
        })?;
        self.note_rest(contexts.len())
    }

    fn suspects(&mut self) -> io::Result<()> {
        let suspects = suspects(self.view);
        if !suspects.is_empty() {
            self.heading("Leak suspects: their live bytes grow steadily")?;
        }
        suspects.iter().take(self.rows).try_for_each(|suspect| {
            let stats = self.view.contexts[suspect.context].stats();
            let held = match (bytes(stats.live_bytes), stats.uncertainty().censored_bytes) {
                (live, 0) => format!("{live} live"),
                (live, censored) => format!("{live} live and {} censored", bytes(censored)),
            };
            let (rate, context) =
                (self.palette.paint(WARNING, suspect.rate()), suspect.context + 1);
            writeln!(self.out, "  {rate}, {held}  context #{context}: {}", suspect.site)
        })?;
        self.note_rest(suspects.len())
    }

    fn candidates(&mut self) -> io::Result<()> {
        let all = candidates(self.view);
        if all.is_empty() {
            return Ok(());
        }
        self.heading(
            "Leak candidates: their blocks outlive the windows, which is evidence and no measure",
        )?;
        for candidate in all.iter().take(self.rows) {
            let rate = self.palette.paint(WARNING, candidate.rate());
            writeln!(self.out, "  {rate}  context #{}", candidate.context + 1)?;
            let context = &self.view.contexts[candidate.context];
            write_stack(
                Call::stack(self.view, context),
                context.truncation(),
                self.palette,
                self.out,
            )?;
        }
        self.note_rest(all.len())?;
        writeln!(self.out, "  {}", candidates::next_step(self.view.snapshot))
    }

    /// Returns whether any context has a value.
    fn ranking(
        &mut self,
        title: &str,
        unit: Measure,
        value: impl Fn(&ContextStats) -> u64,
    ) -> io::Result<bool> {
        let values = self.view.contexts.iter().map(|context| value(context.stats()));
        let mut ranked: Vec<_> = values.enumerate().filter(|&(_, value)| value > 0).collect();
        let whole = totals::sum(ranked.iter().map(|&(_, value)| value));
        ranked.sort_by_key(|&(_, value)| Reverse(value));
        if !ranked.is_empty() {
            self.heading(title)?;
        }
        for &(index, value) in ranked.iter().take(self.rows) {
            let amount = self.palette.paint(AMOUNT, unit.amount(value));
            write!(self.out, "  {amount} ({})  context #{}", percent(value, whole), index + 1)?;
            self.context(index)?;
        }
        Ok(!ranked.is_empty())
    }

    fn context(&mut self, index: usize) -> io::Result<()> {
        let (context, capture) = (&self.view.contexts[index], &self.view.snapshot.capture);
        if !self.shown.insert(index) {
            return writeln!(self.out, ", shown above: {}", sites::name(self.view, context));
        }
        writeln!(self.out, ": {}", overview::blocks(context.stats(), self.view.snapshot))?;
        for line in accesses::lines(context.stats(), capture) {
            writeln!(self.out, "    {line}")?;
        }
        write_stack(Call::stack(self.view, context), context.truncation(), self.palette, self.out)
    }
}

pub fn taken(snapshot: &Snapshot) -> Fact {
    Fact::plain(format!("the snapshot of {}", snapshot.capture.time()))
}

pub fn write_facts(facts: &[Fact], palette: Palette, out: &mut dyn Write) -> io::Result<()> {
    facts.iter().try_for_each(|Fact { text, warns }| match warns {
        true => writeln!(out, "  {}", palette.paint(WARNING, text)),
        false => writeln!(out, "  {text}"),
    })
}

/// Collapses a long run of standard library frames to the one that the program called, and the native
/// frames outside a Python frame to their count. An arrow marks a site that is not the first frame.
pub fn write_stack(
    calls: impl Iterator<Item = Call>,
    truncation: Option<Truncation>,
    palette: Palette,
    out: &mut dyn Write,
) -> io::Result<()> {
    let calls = Vec::from_iter(calls);
    let (native, mixed) =
        calls.split_at(calls.iter().position(|it| it.is_python).unwrap_or(calls.len()));
    let standard = native
        .chunk_by(|callee, caller| callee.is_standard && caller.is_standard && !caller.is_site);
    let interpreter = mixed.chunk_by(|callee, caller| !callee.is_python && !caller.is_python);
    let mut runs =
        standard.map(|run| (run, false)).chain(interpreter.map(|run| (run, !run[0].is_python)));
    for (mut run, is_hidden) in runs.by_ref().take(MAX_FRAMES) {
        if is_hidden {
            let hidden = format!("… {}", counted(run.len() as u64, "native frame"));
            writeln!(out, "      {}", palette.paint(ASIDE, hidden))?;
            continue;
        }
        if run.len() > MAX_STANDARD_RUN {
            let hidden = format!("… {} frames of the standard library", run.len() - 1);
            writeln!(out, "      {}", palette.paint(ASIDE, hidden))?;
            run = &run[run.len() - 1..];
        }
        for call in run {
            let mark = if call.is_site && !calls[0].is_site { '>' } else { ' ' };
            writeln!(out, "    {mark} {}", frame(call, palette))?;
        }
    }
    if let more @ 1.. = runs.map(|it| it.0.len()).sum::<usize>() {
        writeln!(out, "      … {}", counted(more as u64, "more frame"))?;
    }
    truncation.map_or(Ok(()), |it| writeln!(out, "      … {}", overview::truncation_note(it)))
}

fn frame(call: &Call, palette: Palette) -> String {
    let inlined = if call.is_inline { " (inlined)" } else { "" };
    match &call.function {
        Some(function) if !call.is_standard => {
            let position = format!("{}{inlined}", call.position);
            format!("{}  {}", shortened(function), palette.paint(ASIDE, position))
        }
        _ => palette.paint(ASIDE, format!("{call}{inlined}")),
    }
}
