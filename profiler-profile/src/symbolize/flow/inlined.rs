//! Judges the functions that were inlined at a call, which have no arguments or result to follow.
//!
//! If the module also has a copy of such a function that is not inlined, the same call in that copy
//! decides. Otherwise its declaration does.

use std::cell::OnceCell;
use std::rc::Rc;

use object::{Object, ObjectSymbol};
use rustc_hash::FxHashMap;

use super::program::Program;
use super::{Call, Function};
use crate::snapshot::{ARGUMENT_COUNT, Frame, WRAPPER_CALLERS};
use crate::symbolize::dwarf::DebugInfo;
use crate::symbolize::elf::Elf;
use crate::symbolize::signature::{Pointee, Scope, Signature};
use crate::symbolize::symbol_table::SymbolTables;

const ALL_ARGUMENTS: u8 = (1 << ARGUMENT_COUNT) - 1;

#[derive(Default)]
pub struct Candidate {
    /// The arguments of the call that come from the inlined function's.
    pub sizes: u8,
    /// How many functions it was inlined into.
    pub callers: u32,
    /// The address of its copy, which has callers of its own.
    pub copy: Option<u64>,
}

/// A function's calls: the frames of each, and its arguments that make the function a wrapper.
type Calls = Rc<[(Vec<Frame>, u8)]>;

pub struct InlinedWrappers<'a> {
    debug_info: &'a DebugInfo<'a>,
    files: &'a [&'a Elf],
    symbols: &'a SymbolTables,
    addresses: OnceCell<FxHashMap<&'a str, u64>>,
    copies: FxHashMap<u64, Calls>,
}

impl<'a> InlinedWrappers<'a> {
    pub fn new(
        debug_info: &'a DebugInfo<'a>,
        files: &'a [&'a Elf],
        symbols: &'a SymbolTables,
    ) -> Self {
        Self {
            debug_info,
            files,
            symbols,
            addresses: OnceCell::new(),
            copies: FxHashMap::default(),
        }
    }

    /// One for each of the first `frames`.
    pub(super) fn at(
        &mut self,
        program: &mut Program,
        address: u64,
        call: &Call,
        frames: &[Frame],
    ) -> Vec<Candidate> {
        // In a copy for constant arguments, the real function has lost its size too.
        let is_specialized =
            self.symbols.name_at(address).is_some_and(|it| it.contains(".constprop."));
        let count = frames.len().saturating_sub(usize::from(!is_specialized));
        if count == 0 {
            return vec![];
        }
        let mut candidates = Vec::new();
        for (index, scope) in self.debug_info.scopes_at(address).into_iter().enumerate().take(count)
        {
            let signature = scope.signature().unwrap_or_default();
            if signature.result.is_none() || !(signature.has_integer || signature.has_string) {
                candidates.push(Candidate::default());
                continue;
            }
            let copy = self.address_of(&frames[index].function);
            let in_copy =
                copy.and_then(|copy| self.sizes_in_copy(program, copy, &frames[..=index]));
            let sizes = in_copy.unwrap_or_else(|| declared_sizes(&signature, call.constants));
            let callers = if sizes == 0 { 0 } else { inlining_functions(&scope, &frames[index]) };
            let own = (index + 1 == frames.len()).then_some(call.flow.function);
            candidates.push(Candidate {
                sizes,
                callers,
                copy: own.or(copy).filter(|_| sizes != 0),
            });
        }
        candidates
    }

    fn address_of(&self, function: &str) -> Option<u64> {
        let read = || {
            let mut addresses = FxHashMap::default();
            for file in self.files.iter().filter_map(|it| it.parse().ok()) {
                let functions = file
                    .symbols()
                    .filter(|it| it.kind() == object::SymbolKind::Text && it.address() != 0);
                addresses.extend(functions.filter_map(|it| Some((it.name().ok()?, it.address()))));
            }
            addresses
        };
        self.addresses.get_or_init(read).get(function).copied()
    }

    /// `None` if the copy has no call with these frames.
    fn sizes_in_copy(&mut self, program: &mut Program, copy: u64, frames: &[Frame]) -> Option<u8> {
        let range = program.function_around(copy)?;
        let calls = self.copies.entry(copy).or_insert_with(|| {
            let function = Function::new(program, range);
            let judged = function.wrapper_flow().into_iter().flat_map(|it| it.wrapping_arguments());
            let name = self.symbols.name_at(copy);
            judged
                .filter_map(|(at, sizes)| Some((self.debug_info.frames_at(at, name)?, sizes)))
                .collect()
        });
        calls.iter().filter(|it| it.0 == frames).map(|it| it.1).reduce(|all, one| all | one)
    }
}

/// A function that returns a type of its own is a constructor. For a constant size, an integer is
/// not enough either: the constant may be the function's own.
fn declared_sizes(signature: &Signature, constants: u8) -> u8 {
    match signature.result {
        Some(Pointee::Void | Pointee::Byte) if signature.has_size => ALL_ARGUMENTS,
        Some(Pointee::Void) if signature.has_integer => ALL_ARGUMENTS & !constants,
        Some(Pointee::Byte) if signature.has_string => ALL_ARGUMENTS & !constants,
        _ => 0,
    }
}

/// The `inlined_wrappers` of a call whose code is unknown, so that any argument may be constant.
pub fn declared_wrappers(debug_info: &DebugInfo, address: u64, frames: &[Frame]) -> Vec<u8> {
    let inlined = frames.split_last().map_or(&[][..], |it| it.1);
    let judge = |(scope, frame): (Scope, &Frame)| {
        let sizes = declared_sizes(&scope.signature().unwrap_or_default(), ALL_ARGUMENTS);
        if sizes != 0 && inlining_functions(&scope, frame) >= WRAPPER_CALLERS { sizes } else { 0 }
    };
    debug_info.scopes_at(address).into_iter().zip(inlined).map(judge).collect()
}

/// Only the unit's own functions are counted, but any unit may include a header.
fn inlining_functions(scope: &Scope, frame: &Frame) -> u32 {
    let file = frame.source.as_ref().map_or("", |it| &it.file);
    let is_in_header = [".h", ".hh", ".hpp", ".hxx"].iter().any(|it| file.ends_with(it));
    if is_in_header { WRAPPER_CALLERS } else { scope.inlining_functions() }
}
