//! What the engine hands over for naming.

use std::fs::File;
use std::sync::Arc;

use super::{ModuleSource, Symbolizer, name_jit_frames};
use crate::snapshot::Snapshot;

/// A snapshot whose frames have no names yet, with the files that will give them.
pub struct Profile {
    pub snapshot: Snapshot,
    /// One for each of the snapshot's modules.
    pub sources: Vec<ModuleSource>,
    /// The process's root directory.
    pub root: Arc<File>,
}

impl Profile {
    pub fn named(self, symbolizer: &mut Symbolizer) -> Snapshot {
        let Self { mut snapshot, sources, root } = self;
        symbolizer.symbolize(&mut snapshot, &sources);
        let inner_pid = snapshot.process.inner_pid;
        name_jit_frames(&mut snapshot, &root, inner_pid);
        snapshot
    }
}
