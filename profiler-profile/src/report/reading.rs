//! One reading of a process's heap, grouped into sites and their stacks for `top`.

use std::hash::BuildHasher;

use rustc_hash::FxBuildHasher;

use crate::report::NO_STACK;
use crate::report::calls::Calls;
use crate::report::measure::{Amounts, Measure};
use crate::report::overview::{self, Fact};
use crate::report::sites::{self, Site as ViewSite};
use crate::snapshot::{Snapshot, Truncation, View};

pub struct Heap {
    pub title: String,
    /// The totals, followed by any warnings about them.
    pub facts: Vec<Fact>,
    pub measures: Vec<Measure>,
    pub calls: Calls,
    pub sites: Vec<Site>,
}

/// What a row of sites or of stacks shows.
pub struct Entry {
    /// Identifies the row across readings.
    pub id: u64,
    pub amounts: Amounts,
    /// The growth of its leak suspects, in bytes per second.
    pub growth: Option<f64>,
}

pub struct Site {
    pub entry: Entry,
    pub name: String,
    pub stacks: Vec<Stack>,
}

pub struct Stack {
    pub entry: Entry,
    pub blocks: String,
    /// Indices into [`Heap::calls`], leaf first.
    pub calls: Vec<u32>,
    pub truncation: Option<Truncation>,
}

impl Heap {
    pub fn of(snapshot: &Snapshot) -> Self {
        let view = View::with_mappings(snapshot);
        let mut calls = Calls::default();
        let mut stacks = calls.stacks(&view);
        let call_ids: Vec<u64> =
            calls.all.iter().map(|call| FxBuildHasher.hash_one(call)).collect();

        let mut stack = |&index: &usize| {
            let (context, calls) = (&view.contexts[index], std::mem::take(&mut stacks[index]));
            let (stats, truncation) = (context.stats(), context.truncation());
            let ids = Vec::from_iter(calls.iter().map(|&call| call_ids[call as usize]));
            let entry = Entry {
                id: FxBuildHasher.hash_one((ids, truncation, context.is_mapping)),
                amounts: Amounts::of(context, snapshot),
                growth: stats.growth(&snapshot.capture).map(|it| it.bytes_per_second),
            };
            Stack { entry, blocks: overview::contents(context, snapshot), calls, truncation }
        };
        let site = |site: ViewSite| {
            let stacks = Vec::from_iter(site.contexts.iter().map(&mut stack));
            let call = calls.site(&stacks[0].calls);
            let entry = Entry {
                id: call.map_or(0, |call| call_ids[call as usize]),
                amounts: site.amounts,
                growth: stacks.iter().filter_map(|it| it.entry.growth).reduce(|a, b| a + b),
            };
            Site {
                entry,
                name: call.map_or(NO_STACK.to_owned(), |it| calls.get(it).brief()),
                stacks,
            }
        };
        let sites = sites::sites(&view, Measure::Allocated).into_iter().map(site).collect();
        let has_measure = |it: &Measure| {
            it.is_in(snapshot) && (*it != Measure::Mapped || !snapshot.mappings.is_empty())
        };

        Self {
            title: overview::title(snapshot),
            facts: overview::brief_facts(snapshot),
            measures: Measure::ALL.into_iter().filter(has_measure).collect(),
            calls,
            sites,
        }
    }
}
