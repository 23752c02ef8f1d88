//! Finds in a module's machine code what a report needs to recognize allocator wrappers.
//!
//! What is found for a call depends only on the module's files, never on the other calls of the
//! request. So it can be cached, and a stack keeps its site for as long as the build runs.

mod containers;
mod inlined;
mod library;
mod program;

use std::collections::BTreeMap;
use std::ops::Range;
use std::time::{Duration, Instant};

use rustc_hash::{FxHashMap, FxHashSet};

use super::dwarf::DebugInfo;
use super::elf::Elf;
use super::symbol_table::SymbolTables;
use crate::arch::{self, FunctionFlow, Target};
use crate::snapshot::{CallFlow, Links, Location, Module, RESULT, Route, Segment, WRAPPER_CALLERS};
use inlined::InlinedWrappers;
use program::{Program, Reached};

/// Names matter more than sites, so the analysis gives up long before the worker's timeout.
const MAX_TIME: Duration = Duration::from_secs(10);
/// A larger function does too much else to be a wrapper.
const MAX_WRAPPER_BYTES: u64 = 1536;
/// The calls of a larger function are not decoded.
const MAX_FUNCTION_BYTES: usize = 1 << 20;

/// Fills in [`Location::flow`]. `files` are the module's own file and then its debug file.
pub fn analyze(
    module: &Module,
    files: &[&Elf],
    symbols: &SymbolTables,
    debug_info: Option<&DebugInfo>,
    locations: &mut [Location],
) {
    let Some(Ok(file)) = files.first().map(|it| it.parse()) else { return };
    let (mut program, deadline) = (Program::new(&file, symbols), Instant::now() + MAX_TIME);
    let mut inlined = debug_info.map(|it| InlinedWrappers::new(it, files, symbols));
    let mut by_function = BTreeMap::<_, Vec<_>>::new();
    for location in locations {
        let Some(address) = Segment::vaddr_of(&module.segments, location.offset) else { continue };
        let Range { start, end } = program.function_around(address).unwrap_or(0..0);
        by_function.entry((start, end)).or_default().push((address, location));
    }

    let mut found = Vec::new();
    for ((start, end), locations) in by_function {
        let function = Function::new(&mut program, start..end);
        for (address, location) in locations {
            if Instant::now() > deadline {
                break;
            }
            let mut call = function.call(&mut program, address);
            call.flow.grows_container = location.frames.is_empty()
                && containers::grows_container(&mut program, &function, address, &call);
            let wrappers =
                inlined.as_mut().map(|it| it.at(&mut program, address, &call, &location.frames));
            found.push((location, call, wrappers.unwrap_or_default()));
        }
    }

    let mut wanted = FxHashSet::default();
    for (_, call, wrappers) in &found {
        let on_the_way = call.reached.iter().flat_map(|it| it.way.last().copied());
        let own = call.passes().then_some(Target::Code(call.flow.function));
        let copies = wrappers.iter().filter_map(|it| it.copy.map(Target::Code));
        wanted.extend(on_the_way.chain(own).chain(copies).map(|it| program.identity(it)));
    }
    let counts = program.callers(files[0], &wanted);
    // The callers through a pointer cannot be counted. Such a function that passes on a size and a
    // block is an allocator's hook.
    let callers = |target| match program.identity(target) {
        Target::Unknown => WRAPPER_CALLERS,
        identity => counts.get(&identity).copied().unwrap_or(0),
    };
    for (location, call, wrappers) in found {
        let mut flow = call.finish(callers);
        flow.inlined_wrappers = Vec::from_iter(wrappers.iter().map(|it| {
            let others = it.copy.map_or(0, |at| callers(Target::Code(at)));
            if it.callers + others >= WRAPPER_CALLERS { it.sizes } else { 0 }
        }));
        while flow.inlined_wrappers.pop_if(|sizes| *sizes == 0).is_some() {}
        location.flow = Some(flow.into());
    }
}

/// Finds only the inlined wrappers, by their declarations.
pub fn analyze_without_code(module: &Module, debug_info: &DebugInfo, locations: &mut [Location]) {
    for location in locations {
        let Some(address) = Segment::vaddr_of(&module.segments, location.offset) else { continue };
        let inlined_wrappers = inlined::declared_wrappers(debug_info, address, &location.frames);
        location.flow =
            Some(CallFlow { inlined_wrappers, lacks_code: true, ..CallFlow::default() }.into());
    }
}

/// One function, decoded once for all of its calls.
struct Function {
    range: Range<u64>,
    flow: Option<FunctionFlow>,
    /// These two are keyed by the last byte of a call.
    targets: FxHashMap<u64, Target>,
    constants: FxHashMap<u64, arch::Constants>,
}

/// A call's flow, which still lacks the counts of callers.
struct Call {
    flow: CallFlow,
    /// The mask of the arguments that never vary.
    constants: u8,
    reached: Vec<Reached>,
    /// Whether it leads to an allocator function that is known by name.
    is_allocator: bool,
}

impl Function {
    fn new(program: &mut Program, range: Range<u64>) -> Self {
        let code = Some(program.bytes(&range)).filter(|it| it.len() <= MAX_FUNCTION_BYTES);
        let (code, start) = (code.unwrap_or_default(), range.start);
        Self {
            flow: program.flow(&range),
            targets: arch::outgoing_calls(code, start)
                .map(|it| (it.last_byte, it.target))
                .collect(),
            constants: arch::constant_arguments(code, start),
            range,
        }
    }

    fn wrapper_flow(&self) -> Option<&FunctionFlow> {
        self.flow.as_ref().filter(|_| self.range.end - self.range.start <= MAX_WRAPPER_BYTES)
    }

    fn links(&self, address: u64) -> (Links, Links) {
        let links = |it: &FunctionFlow| it.through_call(address, self.constants(address, 0));
        self.wrapper_flow().and_then(links).unwrap_or_default()
    }

    /// The mask of a call's constant arguments whose low byte is at least `least`.
    fn constants(&self, address: u64, least: u8) -> u8 {
        let known = self.constants.get(&address).copied().unwrap_or_default();
        (0..).zip(known).filter(|it| it.1 >= Some(least)).map(|(index, _)| 1 << index).sum()
    }

    fn call(&self, program: &mut Program, address: u64) -> Call {
        let (sizes, blocks) = self.links(address);
        let reached = self.targets.get(&address).map(|&it| program.reached(it)).unwrap_or_default();
        let known = reached.iter().filter_map(|it| {
            let (sizes, blocks) = library::allocator(it.name.as_ref()?)?;
            Some((it.arguments.follow(sizes), it.arguments.follow(blocks) | blocks & RESULT))
        });
        let allocator = known.reduce(|all, one| (all.0 | one.0, all.1 | one.1));
        let (allocator_sizes, allocator_blocks) =
            allocator.unwrap_or_else(|| (guessed_sizes(sizes, self.constants(address, 2)), RESULT));
        let flow = CallFlow {
            sizes: sizes.into(),
            blocks: blocks.into(),
            reads_result: program.reads_result(address),
            function: self.range.start,
            allocator_sizes: allocator_sizes.into(),
            allocator_blocks: allocator_blocks.into(),
            ..CallFlow::default()
        };
        Call {
            flow,
            constants: self.constants(address, 0),
            reached,
            is_allocator: allocator.is_some(),
        }
    }
}

/// The size's arguments for an allocator that has no known name. A constant is taken for the size.
/// Otherwise the first argument is, and any that the function has put in place itself.
fn guessed_sizes(sources: Links, constants: u8) -> u8 {
    let moved = (1..4).filter(|&it| ![0, 1 << it].contains(&sources.0[it])).map(|it| 1 << it);
    if constants != 0 { constants } else { 1 + moved.sum::<u8>() }
}

impl Call {
    fn passes(&self) -> bool {
        self.flow.sizes != 0 && self.flow.blocks != 0
    }

    fn finish(self, callers: impl Fn(Target) -> u32) -> CallFlow {
        let route = |it: &Reached| Route {
            function: it.function,
            arguments: it.arguments.into(),
            callers: it.way.iter().map(|&target| callers(target)).max().unwrap_or(0),
        };
        let mut routes = Vec::from_iter(self.reached.iter().map(route));
        routes.dedup();
        match self.passes() {
            true => {
                CallFlow { callers: callers(Target::Code(self.flow.function)), routes, ..self.flow }
            }
            false => CallFlow { sizes: 0, blocks: 0, function: 0, routes, ..self.flow },
        }
    }
}
