//! Tells from a file's symbols what its code does that probes could break.

use crate::arch;
use profiler_profile::elf::ElfFile;

/// Beginnings of the names of functions that move a program's code to huge pages: in Node.js,
/// Intel's iodlr, ClickHouse and libhugetlbfs. BOLT and HHVM mark the code that they move.
const CODE_MOVERS: [&[u8]; 6] = [
    b"_ZN4node25MapStaticCodeToLargePages",
    b"_ZN9largepage25MapStaticCodeToLargePages",
    b"MapStaticCodeToLargePages",
    b"_ZN2DB15remapExecutable",
    b"hugetlbfs_unlinked_fd",
    b"__hot_start",
];

/// What a wrapper around another allocator imports, or an allocator that walks the stack.
const CALLER_INSPECTORS: [&[u8]; 7] = [
    b"dlsym",
    b"dlvsym",
    b"__libc_malloc",
    b"backtrace",
    b"_Unwind_Backtrace",
    b"unw_backtrace",
    arch::LIBUNWIND_STEP,
];

#[derive(Clone, Copy, Debug, Default)]
pub struct Traits {
    /// It has code that copies the executable's, whichever file it is.
    pub moves_code: bool,
    /// It has the runtime of a sanitizer with an allocator.
    pub is_sanitizer: bool,
    pub checks_leaks: bool,
    names_end_of_text: bool,
    is_built_for_gprof: bool,
}

impl Traits {
    pub(super) fn note_definition(&mut self, name: &[u8]) {
        match name {
            b"__sanitizer_get_allocated_size" => self.is_sanitizer = true,
            b"__lsan_do_leak_check" => self.checks_leaks = true,
            b"etext" | b"_etext" | b"__etext" => self.names_end_of_text = true,
            b"__gmon_start__" => self.is_built_for_gprof = true,
            _ => self.moves_code |= CODE_MOVERS.iter().any(|it| name.starts_with(it)),
        }
    }

    /// For an executable with a `malloc` of its own. Stripping takes the names from a sanitizer that
    /// GCC has linked in, but not its start-up hook or its messages.
    pub(super) fn look_for_stripped_sanitizer(&mut self, elf: &ElfFile) {
        if self.is_sanitizer || elf.section(".preinit_array").is_none() {
            return;
        }
        let constants =
            elf.section(".rodata").and_then(|it| elf.bytes(it).ok()).unwrap_or_default();
        let says = |text: &[u8]| constants.windows(text.len()).any(|it| it == text);
        self.is_sanitizer = says(b"/sanitizer_common/");
        self.checks_leaks = self.is_sanitizer && says(b"LeakSanitizer");
    }

    /// For an executable. A linker defines `etext` only for a program that asks where its code
    /// ends, and apart from gprof there is little reason to ask but to copy it.
    pub fn may_copy_own_code(self) -> bool {
        self.moves_code || (self.names_end_of_text && !self.is_built_for_gprof)
    }
}

/// Whether a file's name is that of an allocator's own library.
pub fn is_allocator_library(name: &str) -> bool {
    [
        "libjemalloc",
        "libtcmalloc",
        "libmimalloc",
        "libc.so",
        "libc.musl",
        "ld-musl",
        "libmemprofd_shim",
    ]
    .iter()
    .any(|it| name.starts_with(it))
}

/// Whether a file's name is that of a Valgrind tool, QEMU's user mode, DynamoRIO or Pin. They read
/// a program's code, breakpoints and all, and run a translation. Their symbols are often stripped.
pub fn is_translator(name: &str) -> bool {
    let prefixes = [arch::QEMU_USER, "libdynamorio", "pinbin", "libpinvm"];
    name.ends_with(arch::VALGRIND_SUFFIX) || prefixes.iter().any(|it| name.starts_with(it))
}

pub(super) fn inspects_callers(import: &[u8]) -> bool {
    CALLER_INSPECTORS.contains(&import)
}

/// Whether an environment turns on the heap profiler of jemalloc or tcmalloc.
pub fn starts_heap_profiler(environment: &[u8]) -> bool {
    has_variable(environment, |name, value| match name {
        "HEAPPROFILE" | "HEAPCHECK" | "TCMALLOC_SAMPLE_PARAMETER" => !["", "0"].contains(&value),
        _ => name.ends_with("MALLOC_CONF") && value.split(',').any(|it| it == "prof:true"),
    })
}

/// Whether an environment turns LeakSanitizer off, and nowhere on again.
pub fn stops_leak_checks(environment: &[u8]) -> bool {
    let sets = |is_off: bool| {
        has_variable(environment, |name, value| {
            let mut settings =
                value.split([':', ',', ' ']).filter_map(|it| it.strip_prefix("detect_leaks="));
            ["ASAN_OPTIONS", "LSAN_OPTIONS"].contains(&name)
                && settings.any(|it| ["0", "false", "no"].contains(&it) == is_off)
        })
    };
    sets(true) && !sets(false)
}

fn has_variable(environment: &[u8], is_wanted: impl Fn(&str, &str) -> bool) -> bool {
    let text = String::from_utf8_lossy(environment);
    text.split('\0').filter_map(|it| it.split_once('=')).any(|(name, value)| is_wanted(name, value))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_profiler_that_is_turned_on_counts() {
        for on in ["A=1\0HEAPPROFILE=/tmp/x\0", "_RJEM_MALLOC_CONF=tcache:false,prof:true\0"] {
            assert!(starts_heap_profiler(on.as_bytes()), "{on}");
        }
        for off in ["", "HEAPPROFILE=\0", "MALLOC_CONF=prof:false\0", "NOTE=prof:true\0"] {
            assert!(!starts_heap_profiler(off.as_bytes()), "{off}");
        }
    }
}
