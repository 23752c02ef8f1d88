//! Follows a function's jumps, to find every way in which it returns.

use std::cell::Cell;
use std::collections::BTreeMap;

use iced_x86::{
    Decoder, DecoderOptions, FlowControl, Instruction, InstructionInfoFactory, Mnemonic, OpAccess,
    Register,
};
use profiler_common::probe::Signature;
use rustc_hash::{FxHashMap, FxHashSet};

use super::rows::{EXIT, EXIT_WITH_ARGUMENT};
use crate::process::MappedFile;
use profiler_profile::elf::Import;

/// For all functions of a file.
const MAX_INSTRUCTIONS: u32 = 300_000;
const MAX_EXITS: usize = 1024;

/// A function that does more than this before it calls the allocator is no mere wrapper.
const MAX_WRAPPER_INSTRUCTIONS: usize = 200;

pub(super) const MAX_INSTRUCTION: u64 = 15;

/// What is known of a function by its name.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Kind {
    Allocator,
    /// It returns its first argument, as `memset` does, to which `calloc` may jump.
    Echo,
    Other,
}

pub(super) struct Code<'a> {
    pub file: &'a MappedFile,
    pub imports: FxHashMap<u64, Import<Kind>>,
    /// By address.
    pub kinds: FxHashMap<u64, Kind>,
    pub followed: Cell<u32>,
}

/// Where a call or a jump goes, with its address if it is in this file.
type Target = (Kind, Option<u64>);

impl Code<'_> {
    fn is_tired(&self) -> bool {
        self.followed.replace(self.followed.get() + 1) > MAX_INSTRUCTIONS
    }

    fn instruction(&self, vaddr: u64) -> Instruction {
        let bytes = self.file.elf.code(vaddr, MAX_INSTRUCTION).unwrap_or_default();
        Decoder::with_ip(64, &bytes, vaddr, DecoderOptions::NONE).decode()
    }

    fn target(&self, branch: &Instruction) -> Target {
        let kind_at = |vaddr| self.kinds.get(&vaddr).copied().unwrap_or(Kind::Other);
        let through_table = |jump: &Instruction| match self
            .imports
            .get(&jump.ip_rel_memory_address())
            .filter(|_| jump.is_ip_rel_memory_operand())
        {
            Some(&Import::Named(kind, own)) => (kind, own),
            Some(&Import::Resolved(resolver)) => (kind_at(resolver), None),
            None => (Kind::Other, None),
        };
        let vaddr = branch.near_branch_target();
        if vaddr == 0 {
            return through_table(branch);
        }
        let mut first = self.instruction(vaddr);
        if first.mnemonic() == Mnemonic::Endbr64 {
            first = self.instruction(first.next_ip());
        }
        let is_stub =
            first.flow_control() == FlowControl::IndirectBranch && first.is_ip_rel_memory_operand();
        if is_stub { through_table(&first) } else { (kind_at(vaddr), Some(vaddr)) }
    }

    /// Whether the next instruction is another function's, so that the call never returns.
    fn is_last(&self, call: &Instruction) -> bool {
        self.file
            .unwind_table()
            .function(call.ip())
            .is_some_and(|function| function.end <= call.next_ip())
    }

    /// Adds the `ret` instructions by which the function at `entry` can return, also those of the
    /// functions that it jumps to. Tells whether those are surely all.
    pub fn add_exits(&self, entry: u64, exits: &mut BTreeMap<u64, Signature>) -> bool {
        let (mut waiting, mut seen, mut is_complete) = (vec![entry], FxHashSet::default(), true);
        while let Some(vaddr) = waiting.pop() {
            if exits.len() >= MAX_EXITS || self.is_tired() {
                return false;
            }
            if !seen.insert(vaddr) {
                continue;
            }
            let instruction = self.instruction(vaddr);
            let totals = instruction.flow_control();
            match totals {
                FlowControl::Return => _ = exits.insert(vaddr, EXIT),
                FlowControl::UnconditionalBranch
                | FlowControl::ConditionalBranch
                | FlowControl::IndirectBranch => {
                    match self.target(&instruction) {
                        (Kind::Echo, _) if totals == FlowControl::ConditionalBranch => {
                            is_complete = false
                        }
                        (Kind::Echo, _) => _ = exits.insert(vaddr, EXIT_WITH_ARGUMENT),
                        (_, Some(target)) => waiting.push(target),
                        // Its own probes take the result.
                        (Kind::Allocator, None) => {}
                        (Kind::Other, None) => is_complete = false,
                    }
                }
                _ => {}
            }
            // Inside a function with an unwind entry everything is code, also what only a table
            // of jumps leads to.
            let is_described = || self.file.unwind_table().function(vaddr).is_some();
            if !instruction.is_invalid()
                && !self.is_last(&instruction)
                && (falls_through(totals) || is_described())
            {
                waiting.push(instruction.next_ip());
            }
        }
        is_complete
    }

    /// Whether the function at `entry` leaves all its work to other allocator functions, and calls
    /// them itself. One that frees may also return having done nothing, as for a null pointer.
    pub fn only_forwards(&self, entry: u64, may_do_nothing: bool) -> bool {
        let own = self.file.unwind_table().function(entry);
        let (mut waiting, mut seen, mut forwards) =
            (vec![(entry, false)], FxHashSet::default(), false);
        while let Some((vaddr, mut has_worked)) = waiting.pop() {
            if !seen.insert((vaddr, has_worked)) {
                continue;
            }
            let instruction = self.instruction(vaddr);
            let totals = instruction.flow_control();
            let is_call = matches!(totals, FlowControl::Call | FlowControl::IndirectCall);
            if seen.len() > MAX_WRAPPER_INSTRUCTIONS
                || (totals == FlowControl::Return && (has_worked || !may_do_nothing))
            {
                return false;
            }
            has_worked |= is_call || stores(&instruction);
            let target = match totals {
                FlowControl::Next
                | FlowControl::Return
                | FlowControl::Exception
                | FlowControl::Interrupt => None,
                _ => Some(self.target(&instruction)),
            };
            match target {
                None => {}
                Some((kind, own)) if kind != Kind::Allocator || own == Some(entry) => match own {
                    _ if is_call => {}
                    Some(target) => waiting.push((target, has_worked)),
                    None => return false,
                },
                // Another function's frame would be the leaf.
                Some(_) if is_call && own.as_ref().is_some_and(|own| !own.contains(&vaddr)) => {
                    return false;
                }
                Some(_) => {
                    forwards = true;
                    if is_call {
                        continue;
                    }
                }
            }
            if falls_through(totals) && !self.is_last(&instruction) {
                waiting.push((instruction.next_ip(), has_worked));
            }
        }
        forwards
    }
}

fn falls_through(totals: FlowControl) -> bool {
    matches!(
        totals,
        FlowControl::Next
            | FlowControl::ConditionalBranch
            | FlowControl::Call
            | FlowControl::IndirectCall
    )
}

/// Whether it writes memory other than the stack.
fn stores(instruction: &Instruction) -> bool {
    let mut factory = InstructionInfoFactory::new();
    let mut memory = factory.info(instruction).used_memory().iter();
    memory.any(|used| {
        used.base() != Register::RSP
            && !matches!(used.access(), OpAccess::Read | OpAccess::CondRead | OpAccess::NoMemAccess)
    })
}
