//! From program counters to source frames.

use super::RawProfile;
use crate::{Frame, indexed};

impl RawProfile {
    /// Converts the contexts to source frames. Histograms are dropped: indexed files have none.
    ///
    /// `frames_at` is asked once for each distinct PC. It gives the inlined callees first and the
    /// real function last, or nothing for a PC without debug info. Contexts that come out alike are
    /// merged; those that come out empty add to [`indexed::Profile::dropped`], which starts at
    /// [`Self::dropped`].
    pub fn symbolize(&self, frames_at: impl FnMut(u64) -> Vec<Frame>) -> indexed::Profile {
        let groups: Vec<_> = self.pcs.iter().copied().map(frames_at).collect();
        let mut profile = indexed::Profile::default();
        profile.dropped = self.dropped;
        for context in self.contexts() {
            let frames = context.stack.iter().flat_map(|&pc| &groups[pc as usize]);
            profile.add_context(frames.copied(), context.mib);
        }
        profile
    }
}
