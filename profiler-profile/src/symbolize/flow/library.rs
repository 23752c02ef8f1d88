//! What the functions of the C library and the allocators do, by their names.

use crate::arch::{Effect, Value};
use crate::snapshot::{RESULT, is_operator_new};

const ALLOCATOR_PREFIXES: [&str; 8] = ["__libc_", "__", "je_", "_rjem_", "tc_", "mi_", "ztry", "z"];

/// The masks of the arguments that hold an allocator function's size, and of how it gives the block.
pub fn allocator(name: &str) -> Option<(u8, u8)> {
    let plain = ALLOCATOR_PREFIXES.iter().find_map(|it| name.strip_prefix(it)).unwrap_or(name);
    let sizes = match plain.strip_suffix("_usable").unwrap_or(plain) {
        "malloc" | "mallocx" | "valloc" | "pvalloc" | "zalloc" | "strdup" | "strndup" => 0b1,
        "calloc" => 0b11,
        "realloc" | "reallocf" | "rallocx" | "aligned_alloc" | "memalign" | "mmap" | "mmap64" => {
            0b10
        }
        "reallocarray" => 0b110,
        "mremap" => 0b100,
        "posix_memalign" => return Some((0b100, 0b1)),
        _ if is_operator_new(name) => 0b1,
        _ => return None,
    };
    Some((sizes, RESULT))
}

/// Inside glibc, a call to `strlen`, `memcpy` or the like has no name, and may be any of them.
pub fn string_function() -> Effect {
    Effect { result: Value { length: 0b1, ..Value::argument(0) }, ..Effect::default() }
}

pub fn effect(name: &str) -> Option<Effect> {
    let returning = |result| Some(Effect { result, ..Effect::default() });
    let length_of = |length| returning(Value { length, ..Value::default() });
    match name.trim_start_matches('_').trim_end_matches("_chk") {
        "memcpy" | "memmove" | "memset" | "strcpy" | "strncpy" | "strcat" | "strncat"
        | "wcscpy" | "wmemcpy" | "wmemset" => returning(Value::argument(0)),
        "strlen" | "wcslen" | "strspn" | "strcspn" | "memchr" | "strchr" | "strchrnul" => {
            length_of(0b1)
        }
        "strnlen" | "wcsnlen" => length_of(0b11),
        // The fortified form has two more arguments before its format.
        "vsnprintf" => length_of(if name.ends_with("_chk") { 0b1_0000 } else { 0b100 }),
        "abort"
        | "exit"
        | "Exit"
        | "assert_fail"
        | "stack_chk_fail"
        | "cxa_throw"
        | "cxa_rethrow"
        | "cxa_throw_bad_array_new_length"
        | "Unwind_Resume"
        | "longjmp"
        | "siglongjmp"
        | "err"
        | "errx" => Some(Effect { never_returns: true, ..Effect::default() }),
        _ if name.starts_with("_ZSt") && name.contains("__throw_") => effect("abort"),
        _ => None,
    }
}
