//! Reports of snapshots, for people and for scripts.

mod accesses;
mod advice;
mod calls;
mod candidates;
pub mod diff;
mod filter;
mod folded;
mod html;
mod json;
mod json_stream;
mod margins;
mod measure;
mod memory;
mod overview;
mod profiles;
mod python;
pub mod reading;
mod reasons;
mod site_rule;
mod sites;
mod summary;
mod suspects;
mod text;
mod totals;

use std::io::Write;
use std::path::Path;

use anyhow::{Result, bail};
pub use candidates::candidates;
pub use filter::Filter;
pub use margins::Margins;
pub use measure::Measure;
pub use overview::truncation_note;
pub use profiles::Selection;
pub use sites::top_sites;
pub use summary::{Digest, summary};
pub use suspects::suspects;

use crate::export::PprofWriter;
use crate::history::{Recording, Time};
use crate::snapshot::View;
use crate::terminal::palette::Palette;
use overview::Fact;
use profiles::Profiles;

const NO_STACK: &str = "(no stack)";

/// Replaces the missing callers in a flame graph, so that a truncated stack does not look complete.
const TRUNCATED_ROOT: &str = "(stack is cut)";

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum Format {
    /// Totals and the largest contexts, for reading
    #[default]
    Text,
    /// Every context with every frame, for scripts
    Json,
    /// One self-contained page with a flame graph, tables and charts
    Html,
    /// A line for each stack, for flamegraph.pl, inferno or speedscope
    Folded,
    /// One gzipped pprof profile of all the processes
    Pprof,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Options {
    pub format: Format,
    /// If `None`, the text report has one ranking for each measure.
    pub sort: Option<Measure>,
    /// How many rows each list in the text report has, and how many contexts JSON lists.
    pub limit: Option<usize>,
    pub palette: Palette,
    /// Report the snapshots of this time instead of the latest.
    pub at: Option<Time>,
}

/// Reports the latest snapshot of each process image at or under `path`, largest first.
pub fn run(
    path: &Path,
    selection: &Selection,
    options: &Options,
    out: &mut dyn Write,
) -> Result<()> {
    let (filter, order) = (&selection.filter, options.sort.unwrap_or(Measure::Allocated));
    let profiles = match options.at {
        Some(time) => Profiles::find_at(path, time, selection, order)?,
        None => Profiles::find(path, selection, order)?,
    };
    if let Some(why) = profiles.unavailable.get(&order) {
        bail!("{why}");
    }
    let skipped = profiles.skipped.clone();
    let mut notes = Vec::from_iter(skipped.iter().map(|it| Fact::warning(it.sentence())));
    let time_note = profiles.time_note();
    notes.extend(time_note.clone().map(Fact::plain));
    match options.format {
        Format::Text => {
            text::write_facts(&notes, options.palette, out)?;
            profiles.for_each(|view| text::write(&view, filter, options, out))?;
        }
        Format::Folded => {
            time_note.inspect(|note| log::info!("{note}"));
            profiles.for_each(|view| folded::write(&view, order, out))?;
        }
        Format::Json => {
            let mut writer = json::JsonWriter::new(out, filter, &skipped, order, options.limit)?;
            profiles.for_each(|view| writer.add(view))?;
            writer.finish()?;
        }
        Format::Html => {
            let mut page = html::Page::new(out)?;
            let mut timelines = html::Timelines::new(selection, profiles.count());
            profiles.for_each_snapshot(|snapshot, source| {
                let mut data = html::PageData::of(&View::new(snapshot), filter, options.sort);
                data.facts.extend(options.at.map(|_| text::taken(snapshot)));
                data.facts.extend_from_slice(&notes);
                timelines.add(&mut data, &Recording::of(source, snapshot), snapshot)?;
                Ok(page.add(&data)?)
            })?;
            page.finish()?;
        }
        Format::Pprof => {
            let has_live = !profiles.unavailable.contains_key(&Measure::Live);
            let mut writer = PprofWriter::with_live(out, has_live);
            notes.iter().for_each(|note| writer.add_comment(&note.text));
            profiles.for_each(|view| writer.add(&view))?;
            writer.finish()?;
        }
    }
    Ok(())
}
