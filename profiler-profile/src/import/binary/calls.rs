//! The calls in a binary's code, with their callees and their inline chains.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use memmap2::Mmap;
use object::{Object, ObjectSection, ObjectSymbol, ObjectSymbolTable, RelocationTarget};
use profiler_memprof::hash;
use rustc_hash::{FxHashMap, FxHashSet};

use super::Binary;
use crate::arch::{self, Target};
use crate::snapshot::{Frame, is_operator_new};
use crate::symbolize::Symbolizer;

#[derive(Clone, Debug)]
pub struct MachineCall {
    /// The symbol of the function that contains the call.
    pub caller: Option<String>,
    /// `None` for a call through a pointer.
    pub callee: Option<String>,
    /// A tail call is a jump, so it leaves no frame on the stack.
    pub is_tail_call: bool,
    /// The last argument of an `operator new` that takes a hint, where it is a constant.
    pub hint: Option<u8>,
    /// Inlined callees first, the real function last.
    pub frames: Vec<Frame>,
}

pub struct MachineCalls {
    /// In the order of their addresses.
    pub calls: Vec<MachineCall>,
    /// The GUIDs of all the functions that have a symbol.
    pub functions: FxHashSet<u64>,
}

/// A function and all of its symbols.
#[derive(Default)]
struct Function<'a> {
    size: u64,
    names: Vec<&'a str>,
}

impl MachineCall {
    pub(crate) fn takes_hint(&self) -> bool {
        self.callee.as_deref().and_then(hint_position).is_some()
    }
}

impl Binary {
    /// The calls to `operator new`, and all calls of the functions with wanted GUIDs.
    pub(in crate::import) fn calls(
        &self,
        wanted: &FxHashSet<u64>,
        symbolizer: &mut Symbolizer,
    ) -> Result<MachineCalls> {
        let cannot_read = || format!("cannot read --binary {:?}", self.module.path);
        // SAFETY: the mapping is only read, by a parser that checks every bound. If the file is
        // truncated meanwhile, SIGBUS ends only the command that was given it.
        let bytes = unsafe { Mmap::map(&*self.elf.file) }.with_context(cannot_read)?;
        let code = Code::new(object::File::parse(&bytes[..]).with_context(cannot_read)?);

        let (mut offsets, mut calls, mut functions) = (vec![], vec![], FxHashSet::default());
        let mut callees = FxHashMap::default();
        for (start, function) in code.pieces() {
            let guids: Vec<u64> = function.names.iter().flat_map(|name| guids(name)).collect();
            let takes_all = guids.is_empty() || guids.iter().any(|guid| wanted.contains(guid));
            functions.extend(guids);
            let body = code.bytes(start, function.size);
            let mut hints = None;
            for call in arch::outgoing_calls(body, start) {
                let callee = *callees.entry(call.target).or_insert_with(|| code.name(call.target));
                let Some(offset) = self.elf.offset_of(call.last_byte) else { continue };
                if !takes_all && !callee.is_some_and(is_operator_new) {
                    continue;
                }
                let hint = callee.and_then(hint_position).and_then(|position| {
                    let known = hints.get_or_insert_with(|| arch::constant_arguments(body, start));
                    known.get(&call.last_byte)?[position]
                });
                offsets.push(offset);
                calls.push(MachineCall {
                    caller: function.name().map(str::to_owned),
                    callee: callee.map(str::to_owned),
                    is_tail_call: call.is_jump,
                    hint,
                    frames: vec![],
                });
            }
        }
        let names = self.frames_at(offsets.into_iter(), symbolizer);
        calls.iter_mut().zip(names).for_each(|(call, frames)| call.frames = frames);
        Ok(MachineCalls { calls, functions })
    }
}

/// The GUIDs of a symbol with and without its clone suffix, such as `.cold` or `.isra.0`.
fn guids(symbol: &str) -> impl Iterator<Item = u64> {
    let uncloned = symbol.split_once('.').map(|(name, _)| name);
    uncloned.into_iter().chain([symbol]).map(hash::guid)
}

/// Which argument of an `operator new` is the hint, from 0.
fn hint_position(callee: &str) -> Option<usize> {
    let before = ["St11align_val_t", "St9nothrow_t"].iter().filter(|it| callee.contains(**it));
    (callee.contains("12__hot_cold_t") && is_operator_new(callee)).then(|| 1 + before.count())
}

impl<'a> Function<'a> {
    fn name(&self) -> Option<&'a str> {
        self.names.iter().find(|name| is_operator_new(name)).or(self.names.first()).copied()
    }
}

struct Code<'a> {
    /// The executable sections, by address.
    sections: BTreeMap<u64, &'a [u8]>,
    functions: BTreeMap<u64, Function<'a>>,
    is_stripped: bool,
    /// The symbols that the loader puts into the slots of the GOT.
    imports: FxHashMap<u64, &'a str>,
}

impl<'a> Code<'a> {
    fn new(file: object::File<'a>) -> Self {
        let text = file.sections().filter(|section| section.kind() == object::SectionKind::Text);
        let sections = text.filter_map(|it| Some((it.address(), it.data().ok()?))).collect();

        let mut functions = BTreeMap::<u64, Function>::new();
        for symbol in file.symbols().chain(file.dynamic_symbols()) {
            let is_code = symbol.kind() == object::SymbolKind::Text && symbol.is_definition();
            if let (true, Ok(name)) = (is_code, symbol.name()) {
                let function = functions.entry(symbol.address()).or_default();
                function.size = function.size.max(symbol.size());
                function.names.push(name);
            }
        }

        let import = |(slot, relocation): (u64, object::Relocation)| {
            let RelocationTarget::Symbol(index) = relocation.target() else { return None };
            Some((slot, file.dynamic_symbol_table()?.symbol_by_index(index).ok()?.name().ok()?))
        };
        let imports = file.dynamic_relocations().into_iter().flatten().filter_map(import).collect();
        Self { sections, functions, is_stripped: file.symbol_table().is_none(), imports }
    }

    /// The ranges to disassemble: each function, or each whole section if the binary is stripped.
    fn pieces(&self) -> Vec<(u64, Function<'a>)> {
        if self.is_stripped {
            let whole = |code: &[u8]| Function { size: code.len() as u64, names: vec![] };
            return self.sections.iter().map(|(&start, code)| (start, whole(code))).collect();
        }
        let ends = self.functions.keys().skip(1).copied().chain([u64::MAX]);
        let pieces = self.functions.iter().zip(ends).map(|((&start, function), end)| {
            let size = function.size.min(end - start);
            (start, Function { size, names: function.names.clone() })
        });
        pieces.collect()
    }

    /// Up to `size` bytes of code at `address`.
    fn bytes(&self, address: u64, size: u64) -> &'a [u8] {
        let section = self.sections.range(..=address).next_back();
        let rest = section.and_then(|(start, code)| code.get((address - start) as usize..));
        rest.map_or(&[], |rest| &rest[..rest.len().min(size as usize)])
    }

    fn name(&self, target: Target) -> Option<&'a str> {
        let slot = match target {
            Target::Code(address) => match self.functions.get(&address) {
                Some(function) => return function.name(),
                None => arch::slot_of_stub(self.bytes(address, u64::MAX), address)?,
            },
            Target::Slot(slot) => slot,
            Target::Unknown => return None,
        };
        self.imports.get(&slot).copied()
    }
}
