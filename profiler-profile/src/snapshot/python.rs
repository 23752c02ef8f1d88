//! A process's CPython interpreter, and the locations that stand for its frames.

use super::{Frame, Location, Place, Snapshot, SourcePosition};

/// This is also the stored form, so a tag is never reused.
#[derive(Clone, Copy, PartialEq, Eq, prost::Message, serde::Serialize, serde::Deserialize)]
pub struct Python {
    /// As `sys.hexversion`. 0 for a version before 3.11, which does not export it.
    #[prost(uint32, tag = "1")]
    pub hex_version: u32,
    /// Whether memprofd knows the layout of this build's frames.
    #[prost(bool, tag = "2")]
    pub has_frames: bool,
    /// Whether it was told to take small objects from `malloc`, and not from pools of its own.
    #[prost(bool, tag = "3")]
    pub uses_malloc: bool,
    /// Whether it is built without the GIL, and so keeps all objects in its pools.
    #[prost(bool, tag = "4")]
    pub is_free_threaded: bool,
}

impl Python {
    pub fn version(self) -> Option<String> {
        let [major, minor, micro, _] = self.hex_version.to_be_bytes();
        (major != 0).then(|| format!("{major}.{minor}.{micro}"))
    }

    /// What holds for the sum of two processes.
    pub(super) fn merged(self, other: Self) -> Self {
        let uses_malloc = self.uses_malloc && other.uses_malloc;
        let is_free_threaded = self.is_free_threaded || other.is_free_threaded;
        Self { uses_malloc, is_free_threaded, ..if self.has_frames { other } else { self } }
    }
}

impl Snapshot {
    /// Contexts may have equal stacks afterwards, which a merge or a view adds up.
    pub fn remove_python_frames(&mut self) {
        if !self.locations.iter().any(Location::is_python) {
            return;
        }
        let mut native = 0..;
        let new_index = |at: &Location| if at.is_python() { None } else { native.next() };
        let new_indices = Vec::from_iter(self.locations.iter().map(new_index));
        self.locations.retain(|at| !at.is_python());
        for context in self.contexts.iter_mut().chain(&mut self.mappings) {
            context.stack =
                context.stack.iter().filter_map(|&at| new_indices[at as usize]).collect();
        }
    }
}

impl Location {
    /// `first_line` is the line on which the function begins.
    pub fn python(function: String, file: String, line: u32, first_line: u32) -> Self {
        let source = SourcePosition {
            file,
            line,
            decl_line: first_line,
            is_python: true,
            ..SourcePosition::default()
        };
        Self { frames: vec![Frame { function, source: Some(source) }], ..Self::default() }
    }

    pub fn is_python(&self) -> bool {
        self.frames.iter().any(Frame::is_python)
    }
}

impl Place<'_> {
    pub fn is_python(&self) -> bool {
        self.frames.iter().any(Frame::is_python)
    }
}

impl Frame {
    pub fn is_python(&self) -> bool {
        self.source.as_ref().is_some_and(|it| it.is_python)
    }
}
