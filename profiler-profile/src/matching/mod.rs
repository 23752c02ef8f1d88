//! Compares a profile with a build: which contexts clang matches, and which get the cold hint.

mod arrival;
mod build;
mod fate;
mod hints;
mod mismatch;
mod records;
mod routes;
mod summary;
mod tally;

use std::io::{self, Write};

use anyhow::Result;
use rustc_hash::FxHashSet;

use self::arrival::Arrival;
pub use self::arrival::ColdVerdict;
pub use self::build::{Build, CallSite};
use self::fate::{Judge, NotCold};
pub use self::hints::ColdHint;
use self::mismatch::SiteIndex;
pub use self::records::RecordIndex;
use self::routes::Routes;
use crate::import::Reader;

pub struct Verdict {
    /// The share of all bytes that matched.
    pub matched: f64,
    pub cold: ColdVerdict,
}

/// Writes each match, the hints in the reader's binaries, a summary, and the fate of the cold bytes.
///
/// `dropped_bytes` were left out of the profile, and count as unmatched.
pub fn run(
    index: &RecordIndex,
    dropped_bytes: u64,
    cold_hint: ColdHint,
    reader: &mut Reader,
    out: &mut impl Write,
) -> Result<Verdict> {
    let build = Build::read(reader, &index.functions())?;
    let mut matched = write_matches(index, &build, out)?;
    hints::write(&build, cold_hint, out)?;

    let (graph, sites) = (Routes::new(&build), SiteIndex::new(&build));
    let contexts = || index.profile.contexts();
    let routes = Vec::from_iter(contexts().map(|it| graph.follow(&Vec::from_iter(it.frames()))));
    // The link inlines a call into functions whose records do not list it. Its hint shows that
    // clang had matched it before.
    for (context, route) in contexts().zip(&routes) {
        if route.news.iter().any(|site| site.call.takes_hint()) {
            matched.insert(context.full_stack_id());
        }
    }
    let share = summary::write(index, &matched, dropped_bytes, &sites, out)?;

    let (is_rebuilt, not_cold) = (build.has_hints(), NotCold::new(index));
    let judge = Judge { sites: &sites, is_rebuilt, cold_hint, not_cold };
    let arrival = Arrival::new(index, &routes, &matched, &judge);
    arrival.write(out)?;
    Ok(Verdict { matched: share, cold: arrival.verdict() })
}

/// Writes the lines of clang's `-memprof-print-match-info`, and returns their FullStackIds.
fn write_matches(
    index: &RecordIndex,
    build: &Build,
    out: &mut impl Write,
) -> io::Result<FxHashSet<u64>> {
    let mut printed = FxHashSet::default();
    for site in build.matchable_news() {
        let (frames, matches) = index.matches(&site.chain);
        for found in matches.filter(|found| printed.insert((found.id, frames))) {
            writeln!(
                out,
                "MemProf {} context with id {} has total profiled size {} is matched with {frames} frames",
                found.class.name(),
                found.id,
                found.bytes,
            )?;
        }
    }
    Ok(printed.into_iter().map(|(id, _)| id).collect())
}
