//! Follows a function's arguments to its calls, and a call's block to the function's returns.
//!
//! A value counts as coming from an argument if it does so on any path. Nothing is followed through
//! memory, except through the function's own stack.

mod state;
mod value;

use std::collections::{BTreeMap, BTreeSet};

use iced_x86::{FlowControl, Instruction, InstructionInfoFactory, Mnemonic, OpAccess, Register};
use rustc_hash::FxHashMap;

use super::calls::{instructions, last_byte};
use super::{Target, outgoing_calls};
use crate::snapshot::{ARGUMENT_COUNT, Links, RESULT};
use state::{Accesses, State};
pub use value::Value;

/// A walk takes each instruction at most this often on average.
const MAX_VISITS: usize = 16;

/// A result is read within this many instructions of its call.
const MAX_LOOKAHEAD: usize = 48;

/// What a callee does, as far as its caller needs to know.
#[derive(Clone, Copy, Default)]
pub struct Effect {
    /// In terms of the callee's arguments.
    pub result: Value,
    pub never_returns: bool,
    /// Whether the compiler may have known which registers it changes.
    pub is_local: bool,
}

impl Effect {
    /// A function that is called through a pointer may round a size, as SQLite's allocator does.
    pub fn of_unknown() -> Self {
        Self { result: Value { computed: 1, ..Value::default() }, ..Self::default() }
    }
}

/// The instructions of one function.
struct Body {
    instructions: Vec<Instruction>,
    /// By the index of each call, and of each jump that leaves the function.
    callees: FxHashMap<usize, (Target, Effect)>,
    is_jumped_to: Vec<bool>,
    /// The code that only a jump table can lead to.
    cases: Vec<usize>,
}

/// What one walk through a function has met.
#[derive(Default)]
struct Walk {
    /// The state before each call and tail call, by its index.
    calls: BTreeMap<usize, State>,
    returned: Option<Value>,
    accesses: Accesses,
}

pub struct FunctionFlow {
    body: Body,
    from_entry: Walk,
}

impl FunctionFlow {
    pub fn new(code: &[u8], address: u64, mut effect: impl FnMut(Target) -> Effect) -> Self {
        let body = Body::new(code, address, &mut effect);
        Self { from_entry: body.walk(0, State::at_entry(), |_| true), body }
    }

    pub fn effect(&self) -> Effect {
        let returned = self.from_entry.returned;
        let result = returned.map(|it| self.without_pointers(it)).unwrap_or_default();
        Effect { result, never_returns: returned.is_none(), is_local: true }
    }

    /// Each tail call, with the links from its arguments to the function's.
    pub fn tail_calls(&self) -> impl Iterator<Item = (Target, Links)> {
        let calls = self.from_entry.calls.iter();
        let jumps =
            calls.filter(|(index, _)| self.body.instructions[**index].mnemonic() != Mnemonic::Call);
        jumps.map(|(index, state)| (self.body.callee(*index).0, self.sources(state)))
    }

    /// Each call and tail call by its last byte, with its arguments that make the function pass on
    /// a size and a block.
    pub fn wrapping_arguments(&self) -> impl Iterator<Item = (u64, u8)> {
        self.from_entry.calls.iter().map(|(&index, state)| {
            let it = &self.body.instructions[index];
            let sizes = match it.mnemonic() {
                Mnemonic::Call => self
                    .through_call(last_byte(it), u8::MAX)
                    .filter(|it| it.1.follow(RESULT) != 0)
                    .map(|it| it.0),
                _ => Some(self.sources(state)),
            };
            let sizes = (0..).zip(sizes.unwrap_or_default().0).filter(|it| it.1 != 0);
            (last_byte(it), sizes.map(|(argument, _)| 1 << argument).sum())
        })
    }

    /// The `sizes` and the `blocks` of a [`CallFlow`](crate::snapshot::CallFlow), for the call that
    /// ends at this byte. `constants` are its arguments that never vary.
    pub fn through_call(&self, call: u64, constants: u8) -> Option<(Links, Links)> {
        let (state, Walk { returned, accesses, .. }) = self.walk_from(call)?;
        let (mut sizes, mut blocks) = (self.sources(state), Links::default());
        blocks.0[..ARGUMENT_COUNT].copy_from_slice(&state.arguments().map(|it| it.copy));
        let Accesses { pointers, structures, .. } = self.from_entry.accesses;
        for (way, passed) in blocks.0.iter_mut().enumerate().take(ARGUMENT_COUNT + 1) {
            let is_returned = returned.is_some_and(|it| it.block >> way & 1 != 0);
            *passed = (*passed | accesses.stored_blocks[way]) & !structures;
            *passed |= if is_returned { RESULT } else { 0 };
        }
        // A pool asks for a size of its own, and hands out the start of that block. A constructor
        // may point into its own block too, but has a fixed size.
        for (argument, sources) in sizes.0.iter_mut().enumerate().take(ARGUMENT_COUNT) {
            let inside = if constants >> argument & 1 == 0 { accesses.advanced_inside } else { 0 };
            if *sources == 0 {
                *sources = (inside | accesses.advanced_elsewhere) & !pointers;
            }
        }
        Some((sizes, blocks))
    }

    /// The mask of the words of the first argument's structure that get a call's result.
    pub fn filled_words(&self, call: u64) -> u8 {
        self.walk_from(call).map_or(0, |(_, walk)| walk.accesses.filled_words)
    }

    /// The state before a call, and the walk that follows its block.
    fn walk_from(&self, call: u64) -> Option<(&State, Walk)> {
        let index = self.body.instructions.binary_search_by_key(&call, last_byte).ok()?;
        let before = self.from_entry.calls.get(&index)?;
        let mut state = before.clone();
        for (way, argument) in before.arguments().into_iter().enumerate() {
            if let Some(at) = argument.stack {
                state.set_slot(at, Value { block: 1 << way, ..state.slot(at) });
            }
        }
        let result = Value { block: RESULT, ..Value::default() };
        state.return_from_call(result, self.body.callee(index).1.is_local);
        Some((before, self.body.walk(index + 1, state, State::has_block)))
    }

    fn sources(&self, state: &State) -> Links {
        let mut links = Links::default();
        for (sources, value) in links.0.iter_mut().zip(state.arguments()) {
            *sources = self.without_pointers(value).arguments();
        }
        links
    }

    /// A number that is computed from a pointer is no size that the caller chose.
    fn without_pointers(&self, value: Value) -> Value {
        Value { computed: value.computed & !self.from_entry.accesses.pointers, ..value }
    }
}

impl Body {
    fn new(code: &[u8], address: u64, effect: &mut dyn FnMut(Target) -> Effect) -> Self {
        let instructions = Vec::from_iter(instructions(code, address));
        let callees = outgoing_calls(code, address).filter_map(|call| {
            let index = instructions.binary_search_by_key(&call.last_byte, last_byte).ok()?;
            Some((index, (call.target, effect(call.target))))
        });
        let (callees, is_jumped_to) = (callees.collect(), vec![false; instructions.len()]);
        let mut body = Self { instructions, callees, is_jumped_to, cases: vec![] };
        for index in 0..body.instructions.len() {
            if let Some(to) = body.jump_target(index) {
                body.is_jumped_to[to] = true;
            }
        }
        let mut is_reached = true;
        for (index, it) in body.instructions.iter().enumerate() {
            is_reached |= body.is_jumped_to[index];
            if !matches!(it.mnemonic(), Mnemonic::Nop | Mnemonic::Int3 | Mnemonic::Xchg) {
                body.cases.extend((!is_reached).then_some(index));
                is_reached = !matches!(it.mnemonic(), Mnemonic::Jmp | Mnemonic::Ret)
                    && !body.callee(index).1.never_returns;
            }
        }
        body.cases.iter().for_each(|&index| body.is_jumped_to[index] = true);
        body
    }

    fn callee(&self, index: usize) -> (Target, Effect) {
        let unknown = (Target::Unknown, Effect::of_unknown());
        self.callees.get(&index).copied().filter(|it| it.0 != Target::Unknown).unwrap_or(unknown)
    }

    fn jump_target(&self, index: usize) -> Option<usize> {
        let it = &self.instructions[index];
        let is_jump = it.is_jcc_short_or_near() || it.is_jmp_short_or_near();
        let address = is_jump.then(|| it.near_branch_target())?;
        self.instructions.binary_search_by_key(&address, Instruction::ip).ok()
    }

    /// Takes every path from an instruction, for as long as its state is of interest.
    fn walk(&self, start: usize, state: State, is_of_interest: fn(&State) -> bool) -> Walk {
        let (mut walk, mut info) = (Walk::default(), InstructionInfoFactory::new());
        let mut paths = Paths::default();
        paths.add(start, &state);
        let mut steps = MAX_VISITS * self.instructions.len();
        while let Some((first, mut state)) = paths.take() {
            if !is_of_interest(&state) {
                continue;
            }
            for (index, it) in self.instructions.iter().enumerate().skip(first) {
                if index > first && self.is_jumped_to[index] {
                    paths.add(index, &state);
                    break;
                }
                let Some(fewer) = steps.checked_sub(1) else { return walk };
                steps = fewer;
                match it.flow_control() {
                    FlowControl::Call | FlowControl::IndirectCall
                        if it.mnemonic() == Mnemonic::Call =>
                    {
                        let Some(result) = self.call(index, &state, &mut walk) else { break };
                        state.return_from_call(result, self.callee(index).1.is_local);
                    }
                    FlowControl::ConditionalBranch => {
                        let (mut taken, is_test) = (state.clone(), state.has_tested_block);
                        match it.mnemonic() {
                            Mnemonic::Je if is_test => taken.forget_result(),
                            Mnemonic::Jne if is_test => state.forget_result(),
                            _ => {}
                        }
                        self.jump(index, &taken, &mut paths, &mut walk);
                    }
                    FlowControl::UnconditionalBranch | FlowControl::IndirectBranch => {
                        self.jump(index, &state, &mut paths, &mut walk);
                        break;
                    }
                    FlowControl::Return => {
                        walk.note_return(state[Register::RAX]);
                        break;
                    }
                    FlowControl::Exception | FlowControl::Interrupt => break,
                    _ => state.step(it, &mut walk.accesses, &mut info),
                }
            }
        }
        walk
    }

    /// The call's result, or `None` if it does not return.
    fn call(&self, index: usize, state: &State, walk: &mut Walk) -> Option<Value> {
        walk.calls.insert(index, state.clone());
        let (_, effect) = self.callee(index);
        let result = effect.result.given(&state.arguments());
        (!effect.never_returns).then(|| {
            if effect.is_local || effect.result.copy != 0 { result } else { result.number() }
        })
    }

    fn jump(&self, index: usize, state: &State, paths: &mut Paths, walk: &mut Walk) {
        if let Some(to) = self.jump_target(index) {
            return paths.add(to, state);
        }
        if !self.callees.contains_key(&index) {
            self.cases.iter().for_each(|&to| paths.add(to, state));
        }
        // With its frame still there, the function only goes to its cold part, or through a table.
        if state.stack_pointer() == Some(0)
            && let Some(result) = self.call(index, state, walk)
        {
            walk.note_return(result);
        }
    }
}

impl Walk {
    fn note_return(&mut self, value: Value) {
        self.returned = Some(self.returned.map_or(value, |known| known.or(value)));
    }
}

/// The state at each instruction that a jump leads to, and which of them are still to be walked.
#[derive(Default)]
struct Paths {
    states: FxHashMap<usize, State>,
    due: BTreeSet<usize>,
}

impl Paths {
    fn add(&mut self, index: usize, state: &State) {
        let is_new = match self.states.get_mut(&index) {
            // Such a path does not exist: it comes from a call that never returns.
            Some(known) if known.stack_pointer() != state.stack_pointer() => false,
            Some(known) => known.join(state),
            None => self.states.insert(index, state.clone()).is_none(),
        };
        self.due.extend(is_new.then_some(index));
    }

    fn take(&mut self) -> Option<(usize, State)> {
        self.due.pop_first().map(|index| (index, self.states[&index].clone()))
    }
}

/// Whether the code tests sixteen bytes at once, as a hash table does with its buckets' marks.
pub fn tests_byte_groups(code: &[u8]) -> bool {
    instructions(code, 0)
        .any(|it| matches!(it.mnemonic(), Mnemonic::Pmovmskb | Mnemonic::Vpmovmskb))
}

/// Whether the code at a return address reads the result before it is lost or returned.
pub fn reads_result<'a>(code_at: impl Fn(u64) -> &'a [u8], return_address: u64) -> bool {
    let (mut info, mut paths) = (InstructionInfoFactory::new(), vec![return_address]);
    for _ in 0..MAX_LOOKAHEAD {
        let Some(address) = paths.pop() else { break };
        let Some(it) = instructions(code_at(address), address).next() else { continue };
        let used = info.info(&it).used_registers().iter();
        let mut used = used.filter(|used| used.register().full_register() == Register::RAX);
        let is_read = |access| !matches!(access, OpAccess::Write | OpAccess::CondWrite);
        if used.clone().any(|used| is_read(used.access()) && used.register() == Register::RAX) {
            return true;
        }
        match it.flow_control() {
            _ if used.next().is_some() => {}
            FlowControl::Next => paths.push(it.next_ip()),
            FlowControl::UnconditionalBranch => paths.push(it.near_branch_target()),
            FlowControl::ConditionalBranch => paths.extend([it.near_branch_target(), it.next_ip()]),
            _ => {}
        }
    }
    false
}
