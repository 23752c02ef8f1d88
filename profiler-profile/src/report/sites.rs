//! Allocation sites: contexts grouped by the frame that [`SiteFinder`] chooses.

use std::cmp::Reverse;

use indexmap::IndexMap;
use rustc_hash::FxBuildHasher;

use super::calls::Call;
use super::measure::{Amounts, Measure};
use super::site_rule::{SiteFinder, StackFrame};
use crate::snapshot::{Frame, MergedContext, View};

const USUAL_COLUMNS: [Measure; 4] =
    [Measure::Allocated, Measure::Count, Measure::Peak, Measure::Live];

#[derive(PartialEq, Eq, Hash)]
enum Key<'a> {
    Source(&'a Frame),
    Place(usize),
    Unknown,
}

#[derive(Default)]
pub struct Site {
    pub amounts: Amounts,
    /// Indices into [`View::contexts`].
    pub contexts: Vec<usize>,
}

impl Site {
    pub fn name(&self, view: &View) -> String {
        name(view, &view.contexts[self.contexts[0]])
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
    match SiteFinder::new(view).site(context) {
        Some(StackFrame { place, index, .. }) => {
            Call::new(view, &view.places[place], index).to_string()
        }
        None => super::NO_STACK.to_owned(),
    }
}

/// The names and amounts of the sites that are among the largest `count` by allocated or by live bytes.
pub fn top_sites(view: &View, count: usize) -> impl Iterator<Item = (String, Amounts)> {
    let mut sites = sites(view, Measure::Allocated);
    let first = count.min(sites.len());
    sites[first..].sort_by_key(|site| Reverse(site.amounts[Measure::Live]));
    sites.into_iter().take(2 * count).map(|site| (site.name(view).replace("  ", " "), site.amounts))
}

/// The largest first.
pub fn sites(view: &View, order: Measure) -> Vec<Site> {
    let mut sites = IndexMap::<Key, Site, FxBuildHasher>::default();
    let mut finder = SiteFinder::new(view);
    for (number, context) in view.contexts.iter().enumerate() {
        let key = match finder.site(context) {
            Some(StackFrame { place, index, .. }) if view.places[place].has_source() => {
                Key::Source(&view.places[place].frames[index])
            }
            Some(StackFrame { place, .. }) => Key::Place(place),
            None => Key::Unknown,
        };
        let site = sites.entry(key).or_default();
        site.amounts = site.amounts.plus(Amounts::of(context, view.snapshot));
        site.contexts.push(number);
    }
    let mut sites = Vec::from_iter(sites.into_values());
    sites.sort_by_key(|site| Reverse(site.amounts[order]));
    sites
}
