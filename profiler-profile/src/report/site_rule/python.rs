//! In a stack with Python frames, the interpreter and the installed extensions allocate for a line
//! of Python.

use std::path::Path;

use super::names::Role;
use super::{SiteFinder, StackFrame, frames};
use crate::snapshot::{Frame, MergedContext};

const INSTALLED_FOLDERS: [&str; 3] = ["site-packages", "dist-packages", "lib-dynload"];
const SYSTEM_FOLDERS: [&str; 4] = ["/lib", "/lib64", "/usr/lib", "/usr/lib64"];

impl SiteFinder<'_> {
    /// The innermost Python frame, or a line of the user's own extension inside it. `None` leaves the
    /// site at `native`.
    pub(super) fn python_site(
        &mut self,
        context: &MergedContext,
        native: StackFrame,
    ) -> Option<StackFrame> {
        let view = self.view;
        view.snapshot.capture.python?;
        let (all, place) = (frames(view, context), |frame: StackFrame| &view.places[frame.place]);
        let path = |frame| view.module(place(frame)).map(|it| &*it.path);
        let mut python = all.clone().filter(|&it| place(it).is_python());
        let innermost = python.clone().next()?;
        // Only an interpreter with debug info could pass for the user's code, and that has names.
        let evaluates = |it: &Frame| it.function.starts_with("_PyEval_EvalFrame");
        let interpreter = all.clone().find(|&it| place(it).frames.iter().any(evaluates));
        let interpreter = interpreter.and_then(path);

        let own =
            all.take(innermost.depth).skip(native.depth).find(|&frame| match self.role(frame) {
                Role::Exempt => true,
                Role::Program => {
                    place(frame).has_source()
                        && path(frame).is_some_and(|it| !is_installed(it, interpreter))
                }
                Role::Allocator | Role::Library => false,
            });
        own.or_else(|| python.find(|&it| self.role(it) != Role::Allocator)).or(Some(innermost))
    }
}

/// conda keeps its libraries in the `lib` beside the interpreter's `bin`.
fn is_installed(library: &Path, interpreter: Option<&Path>) -> bool {
    let prefix = interpreter.and_then(|it| it.parent()?.parent());
    // A stack that is cut in code of the JIT compiler may not reach the interpreter's loop.
    let name = library.file_name().unwrap_or_default().as_encoded_bytes();
    Some(library) == interpreter
        || [&b"python3"[..], b"libpython3"].iter().any(|it| name.starts_with(it))
        || prefix.is_some_and(|it| library.starts_with(it.join("lib")))
        || SYSTEM_FOLDERS.iter().any(|it| library.starts_with(it))
        || library.iter().any(|part| INSTALLED_FOLDERS.iter().any(|it| part == *it))
}
