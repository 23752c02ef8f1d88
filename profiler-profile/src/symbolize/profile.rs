//! A captured snapshot that is waiting to be symbolized.

use std::fs::File;
use std::sync::Arc;

use super::{ModuleSource, Symbolizer, Unloaded, symbolize_jit_frames};
use crate::snapshot::Snapshot;

/// A snapshot that is not symbolized yet, with the files that are needed to symbolize it.
pub struct Profile {
    pub snapshot: Snapshot,
    /// One for each module that is still loaded. Those come first in the snapshot.
    pub sources: Vec<ModuleSource>,
    /// The frames of the other modules.
    pub unloaded: Vec<Arc<Unloaded>>,
    /// The process's root directory.
    pub root: Arc<File>,
}

impl Profile {
    pub fn symbolized(self, symbolizer: &mut Symbolizer) -> Snapshot {
        let Self { mut snapshot, sources, unloaded, root } = self;
        symbolizer.symbolize_first(sources.len(), &mut snapshot, &sources, false);
        unloaded.iter().for_each(|it| it.fill_in(&mut snapshot.locations, symbolizer));
        symbolize_jit_frames(&mut snapshot, &root);
        snapshot
    }
}
