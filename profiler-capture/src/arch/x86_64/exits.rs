//! Follows a function's control flow, to find its exits and to tell whether it is only a wrapper.

use std::collections::BTreeMap;
use std::ops::Range;

use iced_x86::{
    Decoder, DecoderOptions, FlowControl, Instruction, InstructionInfoFactory, Mnemonic, Register,
};
use profiler_common::probe::{NO_ARGUMENT, Signature, role};
use rustc_hash::{FxHashMap, FxHashSet};

use super::{MAX_INSTRUCTION_BYTES, is_call, is_write};
use profiler_profile::elf::{ElfFile, Import};

/// These limits apply to all the functions of a file together.
const MAX_INSTRUCTIONS: u32 = 300_000;
const MAX_EXITS: usize = 1024;

/// A function with more instructions than this before it calls the allocator is not a wrapper.
const MAX_WRAPPER_INSTRUCTIONS: usize = 200;

/// A `ret`, at which the result is in the return register.
const EXIT: Signature =
    Signature { role: role::EXIT, size: NO_ARGUMENT, count: NO_ARGUMENT, pointer: NO_ARGUMENT };

/// A tail call whose first argument will be the result.
const EXIT_WITH_ARGUMENT: Signature = Signature { pointer: 0, ..EXIT };

/// What a function's name tells about it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Allocator,
    /// It returns its first argument. `memset` does, and `calloc` may end with a tail call to it.
    ReturnsArgument,
    Other,
}

/// How a wrapper may leave its work to other allocator functions.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Forwarding {
    /// It calls one or jumps to one.
    Calls,
    /// It jumps to one in its own file. With `may_work`, it may first store, or call other code.
    Jumps { may_work: bool },
    /// As `Calls`, but it may also return without any effect, as `free` does for a null pointer.
    /// With `keeps_address`, it must pass its first argument on as the first.
    Frees { keeps_address: bool },
}

pub struct Code<'a> {
    pub elf: &'a ElfFile,
    /// Gives the bounds of the function around an address, if the unwind table has them.
    pub function_at: &'a dyn Fn(u64) -> Option<Range<u64>>,
    pub imports: FxHashMap<u64, Import<Kind>>,
    /// The kinds of this file's own functions, by address.
    pub kinds: FxHashMap<u64, Kind>,
    /// How many instructions the searches for exits have visited so far.
    pub visited: u32,
}

/// The kind of function that a call or a jump leads to, and its address if it is in this file.
type Target = (Kind, Option<u64>);

impl Code<'_> {
    fn instruction(&self, vaddr: u64) -> Instruction {
        let bytes = self.elf.code(vaddr, MAX_INSTRUCTION_BYTES).unwrap_or_default();
        Decoder::with_ip(64, &bytes, vaddr, DecoderOptions::NONE).decode()
    }

    fn target(&self, branch: &Instruction) -> Target {
        let kind_at = |vaddr| self.kinds.get(&vaddr).copied().unwrap_or(Kind::Other);
        let through_table = |jump: &Instruction| {
            let slot = jump.is_ip_rel_memory_operand().then(|| jump.ip_rel_memory_address());
            match slot.and_then(|slot| self.imports.get(&slot)) {
                Some(&Import::Named(kind, own)) => (kind, own),
                Some(&Import::Resolved(resolver)) => (kind_at(resolver), None),
                None => (Kind::Other, None),
            }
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

    /// Whether the instruction is the last of its function. A call in that position never returns.
    fn is_last(&self, call: &Instruction) -> bool {
        (self.function_at)(call.ip()).is_some_and(|function| function.end <= call.next_ip())
    }

    /// Adds the instructions by which the function at `entry` can return, including those of the
    /// functions that it tail-calls. Returns whether the list is known to be complete.
    pub fn add_exits(&mut self, entry: u64, exits: &mut BTreeMap<u64, Signature>) -> bool {
        let (mut pending, mut seen, mut is_complete) = (vec![entry], FxHashSet::default(), true);
        while let Some(vaddr) = pending.pop() {
            self.visited += 1;
            if exits.len() >= MAX_EXITS || self.visited > MAX_INSTRUCTIONS {
                return false;
            }
            if !seen.insert(vaddr) {
                continue;
            }
            let instruction = self.instruction(vaddr);
            let flow = instruction.flow_control();
            if flow == FlowControl::Return {
                exits.insert(vaddr, EXIT);
            } else if is_jump(flow) {
                match self.target(&instruction) {
                    (Kind::ReturnsArgument, _) if falls_through(flow) => is_complete = false,
                    (Kind::ReturnsArgument, _) => _ = exits.insert(vaddr, EXIT_WITH_ARGUMENT),
                    (_, Some(target)) => pending.push(target),
                    // That allocator function has its own probes, which take the result.
                    (Kind::Allocator, None) => {}
                    (Kind::Other, None) => is_complete = false,
                }
            }
            // A function that has an unwind entry contains only code. So the search continues past
            // a jump there, and finds the code that only a jump table leads to.
            let is_described = || (self.function_at)(vaddr).is_some();
            if !instruction.is_invalid()
                && !self.is_last(&instruction)
                && (falls_through(flow) || is_described())
            {
                pending.push(instruction.next_ip());
            }
        }
        is_complete
    }

    /// Whether the function at `entry` is a wrapper that leaves all its work to other allocator
    /// functions, and reaches them directly.
    pub fn only_forwards(&self, entry: u64, how: Forwarding) -> bool {
        let own = (self.function_at)(entry);
        let (mut pending, mut seen, mut forwards) =
            (vec![(entry, false, bit(Register::RDI))], FxHashSet::default(), false);
        while let Some(state @ (vaddr, mut has_worked, mut copies)) = pending.pop() {
            if !seen.insert(state) {
                continue;
            }
            let instruction = self.instruction(vaddr);
            let flow = instruction.flow_control();
            let is_call = is_call(&instruction);
            let may_return = matches!(how, Forwarding::Frees { .. }) && !has_worked;
            if seen.len() > MAX_WRAPPER_INSTRUCTIONS || (flow == FlowControl::Return && !may_return)
            {
                return false;
            }
            has_worked |= is_call || stores(&instruction);
            // The start of a hardware transaction branches too, to its fallback.
            if is_call || is_jump(flow) || flow == FlowControl::XbeginXabortXend {
                let (kind, target) = self.target(&instruction);
                if kind == Kind::Allocator && target != Some(entry) {
                    let is_allowed = match how {
                        Forwarding::Jumps { may_work } => {
                            !is_call && target.is_some() && (may_work || !has_worked)
                        }
                        Forwarding::Frees { keeps_address: true } => {
                            copies & bit(Register::RDI) != 0
                        }
                        _ => true,
                    };
                    // After a jump into another function, that one's frame would be the leaf.
                    if !is_allowed
                        || (is_call && own.as_ref().is_some_and(|own| !own.contains(&vaddr)))
                    {
                        return false;
                    }
                    forwards = true;
                    if is_call {
                        continue;
                    }
                } else if !is_call {
                    let Some(target) = target else { return false };
                    pending.push((target, has_worked, copies));
                }
            }
            if how == (Forwarding::Frees { keeps_address: true }) {
                copies = copies_after(&instruction, copies);
            }
            if falls_through(flow) && !self.is_last(&instruction) {
                pending.push((instruction.next_ip(), has_worked, copies));
            }
        }
        forwards
    }
}

fn bit(register: Register) -> u16 {
    if register.is_gpr() { 1 << register.full_register().number() } else { 0 }
}

/// Which registers hold some value after an instruction, given the bits of those that do before it.
fn copies_after(instruction: &Instruction, copies: u16) -> u16 {
    use Register::{R12, R13, R14, R15, RBP, RBX};
    if is_call(instruction) {
        return copies & [RBX, RBP, R12, R13, R14, R15].map(bit).into_iter().sum::<u16>();
    }
    let (to, from) = (instruction.op0_register(), instruction.op1_register());
    if instruction.mnemonic() == Mnemonic::Mov && to.is_gpr64() && copies & bit(from) != 0 {
        return copies | bit(to);
    }
    let mut factory = InstructionInfoFactory::new();
    let written =
        factory.info(instruction).used_registers().iter().filter(|it| is_write(it.access()));
    written.fold(copies, |copies, it| copies & !bit(it.register()))
}

fn is_jump(flow: FlowControl) -> bool {
    use FlowControl::{ConditionalBranch, IndirectBranch, UnconditionalBranch};
    matches!(flow, UnconditionalBranch | ConditionalBranch | IndirectBranch)
}

fn falls_through(flow: FlowControl) -> bool {
    use FlowControl::{Call, ConditionalBranch, IndirectCall, Next};
    matches!(flow, Next | ConditionalBranch | Call | IndirectCall)
}

/// Whether the instruction writes to memory other than the stack.
fn stores(instruction: &Instruction) -> bool {
    let mut factory = InstructionInfoFactory::new();
    let mut memory = factory.info(instruction).used_memory().iter();
    memory.any(|used| used.base() != Register::RSP && is_write(used.access()))
}
