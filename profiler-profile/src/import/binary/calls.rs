//! The calls in a binary's code, with their callees and their inline chains.

use anyhow::{Context, Result};
use memmap2::Mmap;
use profiler_memprof::hash;
use rustc_hash::{FxHashMap, FxHashSet};

use super::Binary;
use super::exceptions::ExceptionTables;
use crate::arch;
use crate::code::{Code, Function};
use crate::snapshot::{Frame, is_operator_new};
use crate::symbolize::Symbolizer;

#[derive(Clone, Debug)]
pub struct MachineCall {
    /// The symbol of the function that contains the call.
    pub caller: Option<String>,
    /// Where that function begins.
    pub caller_address: u64,
    /// `None` for a call through a pointer.
    pub callee: Option<String>,
    /// Where the callee begins, if it is in the same binary.
    pub callee_address: Option<u64>,
    /// A tail call is a jump, so it leaves no frame on the stack.
    pub is_tail_call: bool,
    /// An exception from the callee runs code in the caller. LLVM calls this an `invoke`.
    pub has_landing_pad: bool,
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

impl MachineCall {
    pub(crate) fn takes_hint(&self) -> bool {
        self.callee.as_deref().and_then(hint_position).is_some()
    }
}

impl Binary {
    /// The calls to `operator new`, and the calls from and to the functions with wanted GUIDs.
    /// Tail calls may lie between those functions, so they are taken too.
    pub(in crate::import) fn calls(
        &self,
        wanted: &FxHashSet<u64>,
        symbolizer: &mut Symbolizer,
    ) -> Result<MachineCalls> {
        let cannot_read = || format!("cannot read --binary {:?}", self.module.path);
        // SAFETY: the mapping is only read, by a parser that checks every bound. If the file is
        // truncated meanwhile, SIGBUS ends only the command that was given it.
        let bytes = unsafe { Mmap::map(&*self.elf.file) }.with_context(cannot_read)?;
        let file = object::File::parse(&bytes[..]).with_context(cannot_read)?;
        let (mut code, exceptions) = (Code::new(&file), ExceptionTables::read(&file));
        if code.is_stripped {
            self.add_stripped_functions(&mut code, &exceptions, symbolizer);
        }
        let (mut functions, mut wanted_addresses) = (FxHashSet::default(), FxHashSet::default());
        for (&start, function) in &code.functions {
            for guid in function.names.iter().flat_map(|name| guids(name)) {
                functions.insert(guid);
                wanted_addresses.extend(wanted.contains(&guid).then_some(start));
            }
        }

        let (mut offsets, mut calls, mut callees) = (vec![], vec![], FxHashMap::default());
        for (start, body) in code.pieces() {
            let mut hints = None;
            for call in arch::outgoing_calls(body, start) {
                let callee =
                    *callees.entry(call.target).or_insert_with(|| code.callee(call.target));
                let Some(offset) = self.elf.offset_of(call.last_byte) else { continue };
                let (caller_address, caller) =
                    code.function_at(call.last_byte).unwrap_or((start, None));
                let may_lead_to_wanted = |address| {
                    wanted_addresses.contains(&address) || (call.is_jump && !wanted.is_empty())
                };
                let is_taken = caller.is_none()
                    || wanted_addresses.contains(&caller_address)
                    || callee.address.is_some_and(may_lead_to_wanted)
                    || callee.name.is_some_and(is_operator_new);
                if !is_taken {
                    continue;
                }
                let hint = callee.name.and_then(hint_position).and_then(|position| {
                    let known = hints.get_or_insert_with(|| arch::constant_arguments(body, start));
                    known.get(&call.last_byte)?[position]
                });
                offsets.push(offset);
                calls.push(MachineCall {
                    caller: caller.map(str::to_owned),
                    caller_address,
                    callee: callee.name.map(str::to_owned),
                    callee_address: callee.address,
                    is_tail_call: call.is_jump,
                    has_landing_pad: exceptions.has_landing_pad(call.last_byte),
                    hint,
                    frames: vec![],
                });
            }
        }
        let names = self.frames_at(offsets.into_iter(), symbolizer);
        calls.iter_mut().zip(names).for_each(|(call, frames)| call.frames = frames);
        Ok(MachineCalls { calls, functions })
    }

    /// Takes the functions' bounds from the exception tables, and their names from the debug file.
    fn add_stripped_functions(
        &self,
        code: &mut Code,
        exceptions: &ExceptionTables,
        symbolizer: &mut Symbolizer,
    ) {
        let in_file = |&(start, size)| Some((self.elf.offset_of(start)?, (start, size)));
        let (offsets, bounds): (Vec<_>, Vec<_>) =
            exceptions.functions.iter().filter_map(in_file).unzip();
        let names = self.frames_at(offsets.into_iter(), symbolizer);
        for ((start, size), mut frames) in bounds.into_iter().zip(names) {
            let names = Vec::from_iter(frames.pop().map(|real| real.function.into()));
            code.functions.entry(start).or_insert(Function { size, names });
        }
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
