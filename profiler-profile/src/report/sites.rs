//! Allocation sites: contexts grouped by the frame that [`find_site`] chooses.

use std::cmp::Reverse;

use rustc_hash::FxHashMap;

use super::calls::{Call, find_site, is_standard};
use super::measure::{Amounts, Measure};
use crate::snapshot::{Frame, MergedContext, View};

const USUAL_COLUMNS: [Measure; 4] =
    [Measure::Allocated, Measure::Count, Measure::Peak, Measure::Live];

/// A place, and one of its frames.
type FrameIndex = (usize, usize);

#[derive(PartialEq, Eq, Hash)]
enum Key<'a> {
    Source(&'a Frame),
    Place(usize),
    Unknown,
}

pub struct Site {
    frame: Option<FrameIndex>,
    pub amounts: Amounts,
    /// Indices into [`View::contexts`].
    pub contexts: Vec<usize>,
}

impl Site {
    pub fn name(&self, view: &View) -> String {
        describe(view, self.frame)
    }
}

/// The lines of a table of the largest sites.
pub fn table(view: &View, order: Measure, rows: usize) -> Vec<String> {
    let mut columns = USUAL_COLUMNS.to_vec();
    columns.extend(Some(order).filter(|it| !USUAL_COLUMNS.contains(it)));
    columns.retain(|column| column.is_in(view.snapshot));
    let row = |cell: &dyn Fn(Measure) -> String, site: &str| {
        let cells = columns.iter().map(|&it| format!("{:>1$} ", cell(it), it.column_width()));
        format!("{} {site}", String::from_iter(cells))
    };
    let sites = sites(view, order).into_iter().take(rows);
    let sites = sites.map(|site| row(&|it| it.cell(site.amounts[it]), &site.name(view)));
    [row(&|it| it.heading().to_owned(), "site")].into_iter().chain(sites).collect()
}

/// The site of one context.
pub fn name(view: &View, context: &MergedContext) -> String {
    describe(view, site_frame(view, context))
}

/// The names and amounts of the sites that are among the largest `count` by allocated or by live bytes.
pub fn top_sites(view: &View, count: usize) -> impl Iterator<Item = (String, Amounts)> {
    let mut sites = sites(view, Measure::Allocated);
    let first = count.min(sites.len());
    sites[first..].sort_by_key(|site| Reverse(site.amounts[Measure::Live]));
    sites.into_iter().take(2 * count).map(|site| (site.name(view).replace("  ", " "), site.amounts))
}

fn describe(view: &View, frame: Option<FrameIndex>) -> String {
    match frame {
        Some((place, index)) => Call::new(view, &view.places[place], index).to_string(),
        None => super::NO_STACK.to_owned(),
    }
}

fn site_frame(view: &View, context: &MergedContext) -> Option<FrameIndex> {
    let frames_at = |place: usize| view.places[place].frame_indices().map(move |it| (place, it));
    find_site(view.stack(context).flat_map(frames_at), |&(place, index)| {
        view.places[place].frames.get(index).is_some_and(is_standard)
    })
}

/// The largest first.
pub fn sites(view: &View, order: Measure) -> Vec<Site> {
    let mut indices = FxHashMap::default();
    let mut sites = Vec::new();
    for (number, context) in view.contexts.iter().enumerate() {
        let frame = site_frame(view, context);
        let key = match frame {
            Some((place, index)) if view.places[place].has_source() => {
                Key::Source(&view.places[place].frames[index])
            }
            Some((place, _)) => Key::Place(place),
            None => Key::Unknown,
        };
        let index = *indices.entry(key).or_insert_with(|| {
            sites.push(Site { frame, amounts: Amounts::default(), contexts: Vec::new() });
            sites.len() - 1
        });
        let site = &mut sites[index];
        site.amounts = site.amounts.plus(Amounts::of(context.stats(), view.snapshot));
        site.contexts.push(number);
    }
    sites.sort_by_key(|site| Reverse(site.amounts[order]));
    sites
}
