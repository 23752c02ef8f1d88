//! The calls in a build, with their frames in the form that a profile uses.

use anyhow::Result;
use profiler_memprof::Frame as LlvmFrame;
use rustc_hash::FxHashSet;

use crate::import::{MachineCall, Reader};
use crate::llvm_frames::llvm_frames;
use crate::snapshot::{Frame, is_operator_new};
use crate::symbolize::demangle;
use crate::terminal::wording::escaped;

pub struct Build {
    pub sites: Vec<CallSite>,
    /// The GUIDs of the functions that have a symbol.
    pub functions: FxHashSet<u64>,
}

pub struct CallSite {
    /// Its frames begin with the caller of `operator new`, even if the operator was inlined.
    pub call: MachineCall,
    pub is_new: bool,
    /// Empty without debug info.
    pub chain: Vec<LlvmFrame>,
}

impl Build {
    /// The calls to `operator new`, and all calls of the `allocating` functions.
    pub fn read(reader: &mut Reader, allocating: &FxHashSet<u64>) -> Result<Self> {
        let mut build = Self { sites: vec![], functions: FxHashSet::default() };
        for found in reader.calls(allocating)? {
            let positions =
                found.calls.iter().flat_map(|call| &call.frames).flat_map(|it| &it.source);
            // With only `-gmlt` there are no function declarations, so clang has no names to match.
            let is_declared = positions.clone().any(|at| at.decl_line != 0);
            build.sites.extend(
                found.calls.into_iter().filter_map(|call| CallSite::new(call, is_declared)),
            );
            build.functions.extend(found.functions);
        }
        Ok(build)
    }

    pub(crate) fn matchable_news(&self) -> impl Iterator<Item = &CallSite> {
        self.sites.iter().filter(|site| site.is_new && !site.chain.is_empty())
    }
}

impl CallSite {
    /// `None` for a call that `operator new` itself makes.
    fn new(mut call: MachineCall, is_declared: bool) -> Option<Self> {
        let operator = call.frames.iter().rposition(|frame| is_operator_new(&frame.function));
        if let Some(operator) = operator {
            call.frames.drain(..=operator);
            call.frames.first()?;
        }
        let chain = if is_declared { llvm_frames(&call.frames) } else { vec![] };
        let is_new = operator.is_some() || call.callee.as_deref().is_some_and(is_operator_new);
        Some(Self { is_new, chain, call })
    }

    /// `function at file:line`, as far as it is known.
    pub fn place(&self) -> String {
        match self.call.frames.first() {
            Some(Frame { function, source: Some(at) }) => {
                escaped(&format!("{} at {}:{}", demangle(function), at.file, at.line))
            }
            Some(frame) => escaped(&demangle(&frame.function)),
            None => "a function without a name".into(),
        }
    }
}
