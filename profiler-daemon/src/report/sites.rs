//! Allocation sites: contexts grouped by their innermost frame outside the standard library.

use std::cmp::Reverse;

use rustc_hash::FxHashMap;

use super::totals::Totals;
use super::wording::{self, bytes, number};
use crate::snapshot::{Frame, MergedContext, View};

const CPP_PREFIXES: [&str; 4] = ["_ZNSt", "_ZNKSt", "_ZSt", "_ZN9__gnu_cxx"];
const RUST_PREFIXES: [&str; 3] = ["_ZN5alloc", "_ZN4core", "_ZN3std"];
const STANDARD_FOLDERS: [&str; 4] = ["/include/c++/", "/rustc/", "/rustlib/src/", "/rust/deps/"];

/// A place, and one of its frames.
type FrameIndex = (usize, usize);

#[derive(PartialEq, Eq, Hash)]
enum Site<'a> {
    Source(&'a Frame),
    Place(usize),
    Unknown,
}

/// The lines of a table of the sites that allocated the most bytes.
pub fn table(view: &View, rows: usize) -> Vec<String> {
    let row = |cells: [String; 5]| {
        let [allocated, calls, peak, live, site] = cells;
        format!("{allocated:>10} {calls:>12} {peak:>10} {live:>10}  {site}")
    };
    let sites = sites(view).into_iter().take(rows).map(|(frame, totals)| {
        let site = describe(view, frame);
        let Totals { alloc_bytes, alloc_count, peak_bytes, live_bytes, .. } = totals;
        [bytes(alloc_bytes), number(alloc_count), bytes(peak_bytes), bytes(live_bytes), site]
    });
    let heading = ["allocated", "calls", "at peak", "live", "site"].map(String::from);
    [heading].into_iter().chain(sites).map(row).collect()
}

/// The site of one context.
pub fn name(view: &View, context: &MergedContext) -> String {
    describe(view, site_frame(view, context))
}

pub struct SiteTotals {
    pub name: String,
    pub alloc_bytes: u64,
    pub live_bytes: u64,
}

/// The sites that are among the largest `count` by allocated or by live bytes.
pub fn top_sites(view: &View, count: usize) -> impl Iterator<Item = SiteTotals> {
    let mut sites = sites(view);
    let first = count.min(sites.len());
    sites[first..].sort_by_key(|(_, totals)| Reverse(totals.live_bytes));
    sites.into_iter().take(2 * count).map(|(frame, Totals { alloc_bytes, live_bytes, .. })| {
        SiteTotals { name: describe(view, frame).replace("  ", " "), alloc_bytes, live_bytes }
    })
}

fn describe(view: &View, frame: Option<FrameIndex>) -> String {
    match frame {
        Some((place, index)) => wording::frame(view, &view.places[place], index),
        None => "(no stack)".to_owned(),
    }
}

/// The leaf stands in where the whole stack is in the standard library.
fn site_frame(view: &View, context: &MergedContext) -> Option<FrameIndex> {
    let own = view.stack(context).find_map(|place| match view.places[place].frames {
        [] => Some((place, 0)),
        frames => Some((place, frames.iter().position(|frame| !is_standard(frame))?)),
    });
    own.or_else(|| Some((view.stack(context).next()?, 0)))
}

/// Most bytes first.
fn sites(view: &View) -> Vec<(Option<FrameIndex>, Totals)> {
    let mut indices = FxHashMap::default();
    let mut sites = Vec::new();
    for context in &view.contexts {
        let frame = site_frame(view, context);
        let site = match frame {
            Some((place, index)) if view.places[place].has_source() => {
                Site::Source(&view.places[place].frames[index])
            }
            Some((place, _)) => Site::Place(place),
            None => Site::Unknown,
        };
        let index = *indices.entry(site).or_insert_with(|| {
            sites.push((frame, Totals::default()));
            sites.len() - 1
        });
        sites[index].1.add(context.stats());
    }
    sites.sort_by_key(|(_, totals)| Reverse(totals.alloc_bytes));
    sites
}

/// Whether a frame is in C++'s or Rust's standard library, which allocates for its callers.
fn is_standard(frame: &Frame) -> bool {
    let file = frame.source.as_ref().map_or("", |source| &source.file);
    // Only its hash tells a Rust name from one in a C++ namespace called `core`.
    let prefixes = if frame.function.contains("17h") { &RUST_PREFIXES[..] } else { &CPP_PREFIXES };
    prefixes.iter().any(|prefix| frame.function.starts_with(prefix))
        || STANDARD_FOLDERS.iter().any(|folder| file.contains(folder))
        || ["__rust_", "__rdl_"].iter().any(|shim| frame.function.contains(shim))
}
