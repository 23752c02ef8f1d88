//! What to try when a profile may lack an allocator.

use super::totals::{self, Totals};
use crate::snapshot::{Snapshot, Source};
use crate::terminal::wording::bytes;

/// Less mapped memory than this is not worth a word.
const MANY_MAPPED_BYTES: u64 = 20 << 20;

const CURE: &str =
    "name its functions with --allocator, or for a stripped program install its debug file";

/// A sentence for each sign of calls that were not seen.
pub fn unseen_calls(snapshot: &Snapshot) -> Vec<String> {
    let (losses, mut sentences) = (&snapshot.losses, Vec::new());
    let signs = [
        (losses.unseen_allocations, "it freed blocks that no probed function had allocated"),
        (losses.uncounted_growth, "its memory grew far past all that was counted"),
    ];
    let signs = Vec::from_iter(signs.into_iter().filter(|it| it.0 > 0).map(|it| it.1));
    if !signs.is_empty() {
        sentences
            .push(format!("an allocator has no probes, since {}; {CURE}", signs.join(" and ")));
    }
    if losses.unseen_allocations > 0 && snapshot.capture.coverage.source() == Source::Allocator {
        sentences.push(
            "or a child of vfork allocated them, as in a shell; --in-process counts those".into(),
        );
    }
    if losses.bulk_releases > 0 {
        sentences.push(
            "it freed a whole heap or arena at once, so the blocks that were live then are censored".into(),
        );
    }
    // Python's pools have a sentence of their own.
    if let mapped @ 1.. = mapped_beside_heap(snapshot)
        && snapshot.capture.python.is_none_or(|it| it.uses_malloc)
    {
        sentences.push(format!(
            "the heap leaves out {} that it mapped itself; if an allocator hands that out, {CURE}",
            bytes(mapped)
        ));
    }
    sentences
}

/// The bytes that the program mapped itself, if they dwarf its heap, or else 0. Mappings are
/// counted, but nothing tells whether blocks are carved from them.
pub fn mapped_beside_heap(snapshot: &Snapshot) -> u64 {
    let (mapped, resident) = (totals::mapped_bytes(snapshot), snapshot.capture.resident_bytes);
    let many = MANY_MAPPED_BYTES.max(Totals::of(snapshot).peak_bytes.saturating_mul(2));
    if mapped.min(resident) > many { mapped } else { 0 }
}
