//! Holds on to a file from the moment that it is mapped. A plugin that has no name, or loses it, can
//! be opened only while it is mapped, and that may be for less than a millisecond.

use std::fs::File;
use std::sync::{Arc, OnceLock};

use profiler_profile::file::FileId;

use super::{Mapping, executable_mappings, map_files_path, open_path};
use crate::thread::PendingPart;

/// The file stays open, with `O_PATH`, until the last clone is dropped.
#[derive(Clone, Default)]
pub struct PinnedFile(Option<Arc<Pin>>);

struct Pin {
    pid: u32,
    mapping: Mapping,
    file: OnceLock<Option<File>>,
    _counted: PendingPart,
}

impl PinnedFile {
    pub fn new(pid: u32, mapping: Mapping, counted: PendingPart) -> Self {
        Self(Some(Arc::new(Pin { pid, mapping, file: OnceLock::new(), _counted: counted })))
    }

    /// The first call opens it.
    pub fn open(&self) -> Option<&File> {
        let Pin { pid, mapping, file, .. } = self.0.as_deref()?;
        let by_range = |range: &Mapping| open_path(&map_files_path(*pid, range)).ok();
        // The loader may have mapped the file's data over a part of the range.
        let by_inode = || {
            let mappings = executable_mappings(*pid).ok()?;
            by_range(mappings.iter().find(|it| it.inode == mapping.inode)?)
        };
        file.get_or_init(|| by_range(mapping).or_else(by_inode)).as_ref()
    }

    /// The file, unless another had taken its place before it was opened.
    pub fn checked(&self) -> Option<&File> {
        let (file, inode) = (self.open()?, self.0.as_ref()?.mapping.inode);
        let metadata = file.metadata().ok()?;
        (metadata.is_file() && FileId::of(&metadata).may_be_inode(inode)).then_some(file)
    }
}
