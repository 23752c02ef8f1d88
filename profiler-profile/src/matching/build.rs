//! The calls in a build, with their frames in the form that a profile uses.

use anyhow::Result;
use profiler_memprof::Frame as LlvmFrame;
use rustc_hash::FxHashSet;

use crate::import::{MachineCall, Reader};
use crate::llvm_frames::llvm_frames;
use crate::snapshot::{Frame, is_operator_new};
use crate::symbolize::demangle;
use crate::terminal::wording::{escaped, shortened};

pub struct Build {
    pub sites: Vec<CallSite>,
    /// The GUIDs of the functions that have a symbol.
    pub functions: FxHashSet<u64>,
}

pub struct CallSite {
    /// Its frames begin with the caller of `operator new`, even if the operator was inlined.
    pub call: MachineCall,
    /// Which of the build's binaries has it.
    pub binary: usize,
    pub is_new: bool,
    /// Empty without debug info.
    pub chain: Vec<LlvmFrame>,
}

impl Build {
    /// The calls to `operator new`, and those from and to the `profiled` functions.
    pub fn read(reader: &mut Reader, profiled: &FxHashSet<u64>) -> Result<Self> {
        let mut build = Self { sites: vec![], functions: FxHashSet::default() };
        for (binary, found) in reader.calls(profiled)?.into_iter().enumerate() {
            let positions =
                found.calls.iter().flat_map(|call| &call.frames).flat_map(|it| &it.source);
            // With only `-gmlt` there are no function declarations, so clang has no names to match.
            let is_declared = positions.clone().any(|at| at.decl_line != 0);
            build.sites.extend(
                found.calls.into_iter().filter_map(|call| CallSite::new(call, binary, is_declared)),
            );
            build.functions.extend(found.functions);
        }
        Ok(build)
    }

    /// Whether any call passes a hint, as only a build with a profile does.
    pub(crate) fn has_hints(&self) -> bool {
        self.sites.iter().any(|site| site.call.takes_hint())
    }

    pub(crate) fn matchable_news(&self) -> impl Iterator<Item = &CallSite> {
        self.sites.iter().filter(|site| site.is_new && !site.chain.is_empty())
    }
}

impl CallSite {
    /// `None` for a call that `operator new` itself makes.
    fn new(mut call: MachineCall, binary: usize, is_declared: bool) -> Option<Self> {
        let operator = call.frames.iter().rposition(|frame| is_operator_new(&frame.function));
        if let Some(operator) = operator {
            call.frames.drain(..=operator);
            call.frames.first()?;
        }
        let chain = if is_declared { llvm_frames(&call.frames) } else { vec![] };
        let is_new = operator.is_some() || call.callee.as_deref().is_some_and(is_operator_new);
        Some(Self { binary, is_new, chain, call })
    }

    /// Whether it is in a copy of a function that LLVM made for some of the function's contexts.
    pub(crate) fn is_in_clone(&self) -> bool {
        self.call.caller.as_deref().is_some_and(|name| name.contains(".memprof."))
    }

    pub fn place(&self) -> String {
        self.call.frames.first().map_or_else(|| "a function without a name".into(), place)
    }
}

/// `function at file:line`, as far as it is known.
pub fn place(frame: &Frame) -> String {
    let function = shortened(&demangle(&frame.function));
    match &frame.source {
        Some(at) => escaped(&format!("{function} at {}:{}", at.file, at.line)),
        None => escaped(&function),
    }
}
