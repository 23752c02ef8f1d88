//! Frames prepared for display: demangled, escaped, and comparable across processes.

use std::fmt;
use std::path::Path;

use rustc_hash::FxHashMap;

use super::site_rule::{SiteFinder, is_standard};
use crate::IndexSet;
use crate::snapshot::{MergedContext, Place, View};
use crate::symbolize::demangle;
use crate::terminal::wording;

/// One frame, inlined or real. Its text is safe to print.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Call {
    pub function: Option<String>,
    pub position: Position,
    pub is_inline: bool,
    pub is_python: bool,
    /// Whether it is in C++'s or Rust's standard library, which allocates for its callers.
    pub is_standard: bool,
    /// Whether it is the site of the stack that it is in. The frames below that allocate for it.
    pub is_site: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Position {
    Source {
        file: String,
        line: u32,
        column: u32,
        function_line: u32,
    },
    /// `module` is a file name without its directory.
    Code {
        module: Option<String>,
        is_main: bool,
        offset: u64,
    },
    /// Somewhere in this source file or module.
    Within(Option<String>),
}

impl Position {
    /// Without its line or offset.
    pub(crate) fn without_line(&self) -> Self {
        match self {
            Self::Source { file, .. } => Self::Within(Some(file.clone())),
            Self::Code { module: file, .. } | Self::Within(file) => Self::Within(file.clone()),
        }
    }
}

impl Call {
    /// A place that is not symbolized has one call, at index 0.
    pub(crate) fn new(view: &View, place: &Place, index: usize) -> Self {
        let frame = place.frames.get(index);
        let position = match frame.and_then(|frame| frame.source.as_ref()) {
            Some(source) if source.line != 0 => Position::Source {
                file: wording::file(&source.file),
                line: source.line,
                column: source.column,
                function_line: source.decl_line,
            },
            // An indexed file has no addresses.
            _ if (place.module, place.offset) == (None, 0) => Position::Within(None),
            _ => {
                let module = view.module(place);
                let name = |path: &Path| wording::path(path.file_name().map_or(path, Path::new));
                Position::Code {
                    module: module.map(|module| name(&module.path)),
                    is_main: module.is_some_and(|module| module.is_main),
                    offset: place.offset,
                }
            }
        };
        Self {
            function: frame.map(|frame| wording::escaped(&demangle(&frame.function))),
            position,
            is_inline: place.is_inline(index),
            is_python: place.is_python(),
            is_standard: frame.is_some_and(is_standard),
            is_site: false,
        }
    }

    /// Inlined callees first.
    pub(crate) fn all_at(view: &View, place: &Place) -> impl Iterator<Item = Self> {
        place.frame_indices().map(move |index| Self::new(view, place, index))
    }

    /// Leaf first.
    pub(crate) fn stack(view: &View, context: &MergedContext) -> impl Iterator<Item = Self> {
        let site = SiteFinder::new(view).site(context).map(|site| site.depth);
        let calls = view.stack(context).flat_map(|place| Self::all_at(view, &view.places[place]));
        calls.enumerate().map(move |(depth, call)| Self { is_site: site == Some(depth), ..call })
    }

    /// Omits directories and puts the position first, so that a narrow screen clips only the name.
    pub fn brief(&self) -> String {
        let position = self.position.to_string();
        let position = position.rsplit('/').next().unwrap_or_default();
        let function = self.function.as_deref().map(wording::shortened).unwrap_or_default();
        format!("{position}  {function}").trim_end().to_owned()
    }

    /// The function, or the position where that is all that is known.
    pub fn name(&self) -> String {
        self.function.clone().unwrap_or_else(|| self.position.to_string())
    }
}

/// `function  file:line`, or as much of that as is known.
impl fmt::Display for Call {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        if let Some(function) = &self.function {
            write!(f, "{}  ", wording::shortened(function))?;
        }
        self.position.fmt(f)
    }
}

impl fmt::Display for Position {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Source { file, line, .. } => write!(f, "{file}:{line}"),
            Self::Code { module: Some(module), offset, .. } => write!(f, "{module}+{offset:#x}"),
            Self::Code { module: None, offset, .. } => write!(f, "{offset:#x}"),
            Self::Within(file) => f.write_str(file.as_deref().unwrap_or("(no file)")),
        }
    }
}

/// Interns the calls of any number of views.
#[derive(Default)]
pub struct Calls {
    pub all: IndexSet<Call>,
}

impl Calls {
    /// For each of the view's contexts, indices into [`Self::all`], leaf first.
    pub(crate) fn stacks(&mut self, view: &View) -> Vec<Vec<u32>> {
        // Places are converted on first use, because a filter may have left few of them in use.
        let mut by_place = vec![Vec::new(); view.places.len()];
        let (mut finder, mut as_site) = (SiteFinder::new(view), FxHashMap::default());
        let stack = |context: &MergedContext| {
            let mut stack = Vec::new();
            for place in view.stack(context) {
                if by_place[place].is_empty() {
                    let calls = Call::all_at(view, &view.places[place]);
                    by_place[place] = calls.map(|call| self.intern(call)).collect();
                }
                stack.extend(&by_place[place]);
            }
            if let Some(site) = finder.site(context) {
                let call = stack[site.depth];
                let marked = || self.intern(Call { is_site: true, ..self.get(call).clone() });
                stack[site.depth] = *as_site.entry(call).or_insert_with(marked);
            }
            stack
        };
        view.contexts.iter().map(stack).collect()
    }

    pub(crate) fn intern(&mut self, call: Call) -> u32 {
        self.all.insert_full(call).0 as u32
    }

    pub fn get(&self, index: u32) -> &Call {
        &self.all[index as usize]
    }

    /// The call that is the site of a stack, which is given leaf first.
    pub fn site(&self, stack: &[u32]) -> Option<u32> {
        self.site_depth(stack).map(|depth| stack[depth])
    }

    /// The position of the site in its stack.
    pub fn site_depth(&self, stack: &[u32]) -> Option<usize> {
        stack.iter().position(|&call| self.get(call).is_site)
    }
}
