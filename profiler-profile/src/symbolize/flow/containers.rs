//! Recognizes the functions that grow a standard container, in code that has no names.
//!
//! They are templates, so they lie in the program's own file. Each has a shape that a program's
//! function hardly has: it puts the new block into its first argument, and calls only what that takes.

use std::ops::Range;

use super::program::Program;
use super::{Call, Function};
use crate::arch::{self, Target};

/// The limit on a function that does nothing but grow a string or a `Vec`.
const MAX_SMALL_BYTES: u64 = 384;

/// In a mask of the words of a structure.
const FIRST_WORD: u8 = 0b1;
const SECOND_WORD: u8 = 0b10;

const STRING_CREATE: &str = "9_M_createERmm";
const LIBSTDCXX_ERRORS: [&str; 3] =
    ["__throw_length_error", "__throw_bad_alloc", "__throw_bad_array"];

pub fn grows_container(
    program: &mut Program,
    function: &Function,
    address: u64,
    call: &Call,
) -> bool {
    let Some(flow) = &function.flow else { return false };
    let is_small = function.range.end - function.range.start <= MAX_SMALL_BYTES;
    let callee = call.reached.first();
    if let Some(callee) = callee.and_then(|it| program.function_around(it.function?))
        && is_small
        && is_finish_grow(program, callee)
    {
        // This is `grow_one` or `reserve`, whose one or two other callees report the failure.
        return distinct_callees(function) <= 3;
    }

    let fills = |word| flow.filled_words(address) & word != 0;
    let name = callee.and_then(|it| it.name.as_deref()).unwrap_or_default();
    if name == "_Znwm" {
        // It may also copy elements, which allocates.
        let names = callee_names(program, function);
        let calls = |part: &&str| names.iter().any(|it| it.contains(*part));
        calls(&"_ZdlPv")
            && LIBSTDCXX_ERRORS.iter().any(calls)
            && function.targets.keys().any(|&any| {
                flow.filled_words(any) & FIRST_WORD != 0 && is_new(program, function.targets[&any])
            })
    } else if name.ends_with(STRING_CREATE) {
        let is_part = |name: &String| {
            [STRING_CREATE, "memcpy", "strlen", "__throw_", "__stack_chk_fail"]
                .iter()
                .any(|it| name.contains(it))
        };
        let names = callee_names(program, function);
        is_small
            && names.len() >= distinct_callees(function)
            && names.iter().all(is_part)
            && fills(FIRST_WORD)
    } else if call.is_allocator {
        // A hash table marks each new bucket as empty with this byte.
        let is_hash_table = || {
            function.constants.values().any(|it| it[1] == Some(0xff))
                && arch::tests_byte_groups(program.bytes(&function.range))
                && fills(FIRST_WORD)
                && program.is_rust()
        };
        is_hash_table() || (is_small && is_finish_grow(program, function.range.clone()))
    } else {
        false
    }
}

/// Rust's `finish_grow` allocates or reallocates, and returns a `Result` with the block in it.
fn is_finish_grow(program: &mut Program, range: Range<u64>) -> bool {
    if range.end - range.start > MAX_SMALL_BYTES {
        return false;
    }
    if let Some(&known) = program.finish_grows.get(&range.start) {
        return known;
    }
    let function = Function::new(program, range);
    let names = callee_names(program, &function);
    let fills =
        |&call: &u64| function.flow.as_ref().is_some_and(|it| it.filled_words(call) == SECOND_WORD);
    let is_it =
        ["malloc", "realloc"].iter().all(|wanted| names.iter().any(|it| it.ends_with(wanted)))
            && function.targets.keys().any(fills)
            && program.is_rust();
    *program.finish_grows.entry(function.range.start).or_insert(is_it)
}

fn is_new(program: &mut Program, target: Target) -> bool {
    program.reached(target).first().is_some_and(|it| it.name.as_deref() == Some("_Znwm"))
}

fn targets(function: &Function) -> rustc_hash::FxHashSet<Target> {
    function.targets.values().copied().collect()
}

fn distinct_callees(function: &Function) -> usize {
    targets(function).len()
}

/// The names of all that the function's calls lead to.
fn callee_names(program: &mut Program, function: &Function) -> Vec<String> {
    let reached = targets(function).into_iter().flat_map(|it| program.reached(it));
    reached.filter_map(|it| it.name).collect()
}
