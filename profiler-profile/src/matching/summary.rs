//! Reports the share of the bytes that matched, and why the rest did not.

use std::io::{self, Write};

use rustc_hash::FxHashSet;

use super::mismatch::{Mismatch, SiteIndex};
use super::records::{RecordIndex, leaf_call};
use super::tally::{Share, Tally};
use crate::terminal::wording::number;

/// `matched` holds FullStackIds. Returns the share of the bytes that matched.
pub fn write(
    index: &RecordIndex,
    matched: &FxHashSet<u64>,
    dropped_bytes: u64,
    sites: &SiteIndex,
    out: &mut impl Write,
) -> io::Result<f64> {
    let (mut share, mut mismatches) = (Share::default(), Tally::default());
    if dropped_bytes > 0 {
        share.add(dropped_bytes, false);
        mismatches.add(Mismatch::NoFrames.cause_and_cure(), dropped_bytes, None);
    }
    for context in index.profile.contexts() {
        let (size, is_matched) =
            (context.mib.total_size, matched.contains(&context.full_stack_id()));
        share.add(size, is_matched);
        if !is_matched {
            let (mismatch, site) = sites.mismatch(&Vec::from_iter(leaf_call(context.frames())));
            mismatches.add(mismatch.cause_and_cure(), size, site);
        }
    }

    let [found, contexts] =
        [matched.len(), index.profile.contexts().len()].map(|it| number(it as u64));
    writeln!(out, "\nMatched {}, in {found} of {contexts} contexts.", share.words("bytes"))?;
    mismatches.write("Not matched", share.whole, out)?;
    Ok(share.fraction())
}
