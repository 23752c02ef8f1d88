//! A module's functions, what its calls lead to, and what those callees do.

use std::cell::OnceCell;
use std::collections::VecDeque;
use std::ops::Range;

use object::{Object, RelocationFlags};
use rustc_hash::{FxHashMap, FxHashSet};

use super::library;
use crate::arch::{self, Effect, FunctionFlow, Target};
use crate::code::{Code, section, unwindable_functions};
use crate::snapshot::{Links, MAX_ROUTES, WRAPPER_CALLERS};
use crate::symbolize::elf::Elf;
use crate::symbolize::intervals::Intervals;
use crate::symbolize::symbol_table::SymbolTables;

/// Values are not followed through a larger function.
const MAX_FOLLOWED_BYTES: u64 = 4096;
/// Nothing is assumed about the result of a larger callee.
const MAX_HELPER_BYTES: u64 = 512;
/// Callers are counted in this much code.
const MAX_SCANNED_BYTES: usize = 256 << 20;
/// This much of the code that has been scanned stays resident.
const RESIDENT_BYTES: u64 = 4 << 20;

pub struct Program<'a> {
    code: Code<'a>,
    symbols: &'a SymbolTables,
    functions: Intervals<()>,
    /// Rust calls its own functions through the GOT. These are their addresses, by slot.
    local_slots: FxHashMap<u64, u64>,
    /// The slots of the functions that the loader picks for the processor.
    picked_slots: FxHashSet<u64>,
    constants: &'a [u8],
    is_rust: OnceCell<bool>,
    /// Whether the function at each address is Rust's `finish_grow`.
    pub finish_grows: FxHashMap<u64, bool>,
    effects: FxHashMap<Target, Effect>,
    tail_calls: FxHashMap<u64, Vec<(Target, Links)>>,
}

/// A function that a call leads to.
#[derive(Clone)]
pub struct Reached {
    /// `None` unless the module has its code.
    pub function: Option<u64>,
    pub name: Option<String>,
    /// From its arguments to the call's.
    pub arguments: Links,
    /// The targets of the call and of each tail call on the way.
    pub way: Vec<Target>,
}

impl<'a> Program<'a> {
    pub fn new(file: &object::File<'a>, symbols: &'a SymbolTables) -> Self {
        let (code, mut functions) = (Code::new(file), vec![]);
        let range = |start: u64, size| (start..start.saturating_add(size), ());
        unwindable_functions(file, |it| functions.push(range(it.initial_address(), it.len())));
        functions.extend(code.functions.iter().map(|(&start, it)| range(start, it.size)));
        let (local_slots, picked_slots) = local_slots(file);
        Self {
            code,
            symbols,
            functions: Intervals::new(functions),
            local_slots,
            picked_slots,
            constants: section(file, ".rodata").unwrap_or_default().1,
            is_rust: OnceCell::new(),
            finish_grows: FxHashMap::default(),
            effects: FxHashMap::default(),
            tail_calls: FxHashMap::default(),
        }
    }

    /// Stripping leaves the text of a panic that every `Vec` can raise.
    pub fn is_rust(&self) -> bool {
        let text = &self.constants[..self.constants.len().min(MAX_SCANNED_BYTES)];
        *self.is_rust.get_or_init(|| text.array_windows().any(|it| it == b"capacity overflow"))
    }

    fn direct(&self, target: Target) -> Target {
        let Target::Slot(slot) = target else { return target };
        self.local_slots.get(&slot).map_or(target, |&address| Target::Code(address))
    }

    pub fn function_around(&self, address: u64) -> Option<Range<u64>> {
        self.functions.first(address).map(|it| it.0.clone())
    }

    pub fn bytes(&self, range: &Range<u64>) -> &'a [u8] {
        self.code.bytes(range.start, range.end - range.start)
    }

    pub fn reads_result(&self, call: u64) -> bool {
        arch::reads_result(|at| self.code.bytes(at, u64::MAX), call.wrapping_add(1))
    }

    /// `None` if the function is too large.
    pub fn flow(&mut self, function: &Range<u64>) -> Option<FunctionFlow> {
        let code = Some(self.bytes(function)).filter(|it| it.len() as u64 <= MAX_FOLLOWED_BYTES)?;
        Some(FunctionFlow::new(code, function.start, |target| self.effect(target)))
    }

    /// The callee's code, if the module has it, and its name.
    fn callee(&self, target: Target) -> (Option<Range<u64>>, Option<&str>) {
        let target = self.direct(target);
        let callee = self.code.callee(target);
        let start = match target {
            Target::Code(address) if callee.name.is_none() => Some(address),
            _ => callee.address,
        };
        let code = start.and_then(|at| self.function_around(at).filter(|it| it.start == at));
        (code, callee.name.or_else(|| self.symbols.name_at(start?)))
    }

    /// A helper's own callees are known only by their names, so the order of questions is irrelevant.
    fn effect(&mut self, target: Target) -> Effect {
        if let Some(&known) = self.effects.get(&target) {
            return known;
        }
        let is_picked = |target| matches!(self.identity(target), Target::Slot(slot) if self.picked_slots.contains(&slot));
        let by_name = |target| {
            if is_picked(target) {
                return library::string_function();
            }
            let (code, name) = self.callee(target);
            name.and_then(library::effect).unwrap_or(match target {
                Target::Slot(_) if name.is_none() && code.is_none() => Effect::of_unknown(),
                _ => Effect { is_local: code.is_some(), ..Effect::default() },
            })
        };
        let effect = match self.callee(target) {
            _ if is_picked(target) => by_name(target),
            (Some(code), name)
                if code.end - code.start <= MAX_HELPER_BYTES
                    && name.and_then(library::effect).is_none() =>
            {
                FunctionFlow::new(self.bytes(&code), code.start, by_name).effect()
            }
            _ => by_name(target),
        };
        *self.effects.entry(target).or_insert(effect)
    }

    /// The callee first, and then what it reaches through tail calls.
    pub fn reached(&mut self, target: Target) -> Vec<Reached> {
        let (mut all, mut due) = (Vec::new(), VecDeque::from([(vec![target], Links::SAME)]));
        while let Some((way, arguments)) = due.pop_front().filter(|_| all.len() < MAX_ROUTES) {
            let (code, name) = self.callee(way[way.len() - 1]);
            let (function, name) = (code.as_ref().map(|it| it.start), name.map(str::to_owned));
            for (next, links) in code.map(|it| self.tail_calls(&it)).unwrap_or_default() {
                if next == Target::Unknown || !way.contains(&next) {
                    due.push_back(([&way[..], &[next]].concat(), links.then(arguments)));
                }
            }
            all.push(Reached { function, name, arguments, way });
        }
        all
    }

    fn tail_calls(&mut self, function: &Range<u64>) -> Vec<(Target, Links)> {
        if !self.tail_calls.contains_key(&function.start) {
            let mut calls = Vec::new();
            for call in self.flow(function).iter().flat_map(FunctionFlow::tail_calls) {
                calls.extend((!calls.contains(&call)).then_some(call));
            }
            self.tail_calls.insert(function.start, calls);
        }
        self.tail_calls[&function.start].clone()
    }

    /// One name for all the ways to call a function: directly, through a stub or through a slot.
    pub fn identity(&self, target: Target) -> Target {
        let slot = match target {
            Target::Code(address) => {
                arch::slot_of_stub(self.code.bytes(address, u64::MAX), address)
            }
            _ => None,
        };
        let target = self.direct(slot.map_or(target, Target::Slot));
        self.code.callee(target).address.map_or(target, Target::Code)
    }

    /// How many functions call each of these identities, up to what a wrapper needs.
    pub fn callers(&self, own: &Elf, wanted: &FxHashSet<Target>) -> FxHashMap<Target, u32> {
        // Calls through the PLT lead to stubs, which are themselves jumps through the slots.
        let mut identities = FxHashMap::from_iter(wanted.iter().map(|&it| (it, it)));
        let slots = self.code.import_slots().chain(self.local_slots.keys().copied());
        for alias in slots.map(Target::Slot).chain(self.code.stubs().map(Target::Code)) {
            identities
                .extend(Some((alias, self.identity(alias))).filter(|it| wanted.contains(&it.1)));
        }
        let mut callers = FxHashMap::<Target, Vec<u64>>::default();
        let mut left = if wanted.is_empty() { 0 } else { MAX_SCANNED_BYTES };
        for (address, code) in self.code.sections() {
            let code = &code[..code.len().min(left)];
            left -= code.len();
            let mut released_at = address;
            for (from, target) in arch::references(code, address) {
                if from.abs_diff(released_at) > RESIDENT_BYTES {
                    own.release_pages();
                    released_at = from;
                }
                let Some(&identity) = identities.get(&target) else { continue };
                let known = callers.entry(identity).or_default();
                if known.len() < WRAPPER_CALLERS as usize
                    && !self.code.is_in_stub(from)
                    && let Some(Range { start, .. }) = self.function_around(from)
                    && !known.contains(&start)
                    && identity != Target::Code(start)
                {
                    known.push(start);
                }
            }
        }
        callers.into_iter().map(|(target, known)| (target, known.len() as u32)).collect()
    }
}

fn local_slots(file: &object::File) -> (FxHashMap<u64, u64>, FxHashSet<u64>) {
    let mut picked = FxHashSet::default();
    let (start, table) = section(file, ".got").unwrap_or_default();
    let slots = (start..=u64::MAX).step_by(8).zip(table.as_chunks().0);
    let mut slots = FxHashMap::from_iter(slots.map(|(at, &bytes)| (at, u64::from_le_bytes(bytes))));
    // A linker may leave the address out of a slot that the loader fills anyway.
    for (slot, relocation) in file.dynamic_relocations().into_iter().flatten() {
        if relocation.flags() != (RelocationFlags::Elf { r_type: arch::RELOC_RELATIVE }) {
            slots.remove(&slot);
            let is_picked =
                relocation.flags() == RelocationFlags::Elf { r_type: arch::RELOC_IRELATIVE };
            picked.extend(is_picked.then_some(slot));
        } else if let Some(address) = slots.get_mut(&slot) {
            *address = relocation.addend() as u64;
        }
    }
    (slots, picked)
}
