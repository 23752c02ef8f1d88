//! Finds wrappers by their stacks alone, in a profile whose machine code was never analyzed.

use std::collections::{BTreeMap, BTreeSet};

use rustc_hash::FxHashMap;

use super::{SiteFinder, StackFrame, frames};
use crate::report::calls::Call;
use crate::snapshot::{Snapshot, View, WRAPPER_CALLERS, WrapperNames};
use crate::symbolize::demangle;

const MAX_CHAIN: usize = 4;

/// The least and the most size that each calling function has asked for.
type Sizes = FxHashMap<String, (u64, u64)>;

pub fn infer_wrappers(snapshot: &mut Snapshot) {
    if snapshot.origin.lacks_size_range || snapshot.locations.iter().any(|it| it.flow.is_some()) {
        return;
    }
    let (view, mut names) = (View::new(snapshot), snapshot.capture.wrappers.clone());
    for _ in 0..MAX_CHAIN {
        let found = wrappers_among_sites(&view, &names);
        if found.is_empty() {
            break;
        }
        names.inferred.extend(found);
    }
    snapshot.capture.wrappers = names;
}

fn wrappers_among_sites(view: &View, names: &WrapperNames) -> Vec<String> {
    let mut finder = SiteFinder { names, ..SiteFinder::new(view) };
    let mut by_call = FxHashMap::<_, (u64, u64)>::default();
    let mut suggestions = FxHashMap::default();
    for context in &view.contexts {
        let Some(site) = finder.site(context) else { continue };
        // A wrapper's helper has the wrapper's callers.
        let mut callers = frames(view, context).skip(site.depth + 1);
        let mut is_helped = |&StackFrame { place, index, .. }: &StackFrame| {
            let name = view.places[place].frames.get(index).map_or("", |it| &it.function);
            *suggestions.entry((place, index)).or_insert_with(|| suggests_wrapper(&demangle(name)))
        };
        let Some(caller) = callers.find(|it| !is_helped(it)) else { continue };
        let (mib, key) = (&context.stats().mib, |it: StackFrame| (it.place, it.index));
        let range = by_call.entry((key(site), key(caller))).or_insert((u64::MAX, 0));
        *range = widened(*range, (mib.min_size, mib.max_size));
    }

    let call = |(place, index): (usize, usize)| Call::new(view, &view.places[place], index);
    let mut by_site = BTreeMap::<_, Sizes>::new();
    for ((site, caller), range) in by_call {
        let known = by_site.entry(site).or_default().entry(call(caller).name()).or_insert(range);
        *known = widened(*known, range);
    }
    let sites = by_site.into_iter().map(|(site, sizes)| (call(site), sizes));
    let wrappers = sites.filter(|(site, sizes)| is_wrapper(site, sizes)).map(|it| it.0.name());
    wrappers.filter(|name| !names.inferred.contains(name)).collect()
}

fn widened(one: (u64, u64), other: (u64, u64)) -> (u64, u64) {
    (one.0.min(other.0), one.1.max(other.1))
}

/// Stacks do not show who gets the block, so the name must suggest a wrapper too. Without a name,
/// several callers must each have a size of their own.
fn is_wrapper(site: &Call, sizes: &Sizes) -> bool {
    let enough = WRAPPER_CALLERS as usize;
    match &site.function {
        Some(name) => {
            let (least, most) = sizes.values().copied().fold((u64::MAX, 0), widened);
            sizes.len() >= enough && least < most && suggests_wrapper(name)
        }
        None => {
            let fixed = sizes.values().filter(|(least, most)| least == most);
            BTreeSet::from_iter(fixed).len() >= enough
        }
    }
}

fn suggests_wrapper(name: &str) -> bool {
    let name = name.split(['(', '<']).next().unwrap_or(name).to_lowercase();
    name.contains("alloc") || name.ends_with("dup")
}
