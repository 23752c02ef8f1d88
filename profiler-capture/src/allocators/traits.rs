//! Recognizes programs that probes could break, from their symbols, file names and environment.

use crate::arch;
use crate::process::PYTHON_SYMBOL;
use profiler_profile::elf::ElfFile;

/// Prefixes of the functions that move a program's code to huge pages in Node.js, Intel's iodlr,
/// ClickHouse and libhugetlbfs. The last is how BOLT and HHVM mark the code that they move.
const CODE_MOVERS: [&[u8]; 6] = [
    b"_ZN4node25MapStaticCodeToLargePages",
    b"_ZN9largepage25MapStaticCodeToLargePages",
    b"MapStaticCodeToLargePages",
    b"_ZN2DB15remapExecutable",
    b"hugetlbfs_unlinked_fd",
    b"__hot_start",
];

/// Functions that are imported by a wrapper around another allocator, or by one that walks the
/// stack.
const CALLER_INSPECTORS: [&[u8]; 7] = [
    b"dlsym",
    b"dlvsym",
    b"__libc_malloc",
    b"backtrace",
    b"_Unwind_Backtrace",
    b"unw_backtrace",
    arch::LIBUNWIND_STEP,
];

/// Text that jemalloc, gperftools and mimalloc leave in a program that is linked with them.
const ALLOCATOR_TEXTS: [&str; 3] =
    ["<jemalloc>: Error in ", "TCMALLOC_RELEASE_RATE", "mimalloc: error: "];

#[derive(Clone, Copy, Debug, Default)]
pub struct Traits {
    /// The file, which may be a library, has code that copies the executable's code.
    pub moves_code: bool,
    /// The file contains the runtime of a sanitizer that has its own allocator.
    pub is_sanitizer: bool,
    pub checks_leaks: bool,
    /// The file is an executable with a known allocator, whose symbols are nowhere to be found.
    pub has_stripped_allocator: bool,
    pub(super) has_python: bool,
    names_end_of_text: bool,
    is_built_for_gprof: bool,
}

impl Traits {
    pub(super) fn note_definition(&mut self, name: &[u8]) {
        match name {
            b"__sanitizer_get_allocated_size" => self.is_sanitizer = true,
            b"__lsan_do_leak_check" => self.checks_leaks = true,
            PYTHON_SYMBOL => self.has_python = true,
            b"etext" | b"_etext" | b"__etext" => self.names_end_of_text = true,
            b"__gmon_start__" => self.is_built_for_gprof = true,
            _ => self.moves_code |= CODE_MOVERS.iter().any(|it| name.starts_with(it)),
        }
    }

    /// Call this for an executable that has its own `malloc`. Stripping removes the symbols of a
    /// sanitizer that GCC has linked in, but not its start-up hook or its messages.
    pub(super) fn look_for_stripped_sanitizer(&mut self, elf: &ElfFile) {
        if self.is_sanitizer || elf.section(".preinit_array").is_none() {
            return;
        }
        let constants = constants(elf);
        self.is_sanitizer = contains(&constants, "/sanitizer_common/");
        self.checks_leaks = self.is_sanitizer && contains(&constants, "LeakSanitizer");
    }

    /// Call this for a file in which no allocator was found, and that has no debug file.
    pub(super) fn look_for_stripped_allocator(&mut self, elf: &ElfFile) {
        let is_stripped_program =
            elf.section(".interp").is_some() && elf.section(".symtab").is_none();
        // CPython contains mimalloc from 3.13 on, and uses it only when asked to.
        if is_stripped_program && !elf.exports_any(|name| name == b"PyMem_Malloc") {
            let constants = constants(elf);
            self.has_stripped_allocator = ALLOCATOR_TEXTS.iter().any(|it| contains(&constants, it));
        }
    }

    /// This applies to executables. A linker defines `etext` only for a program that asks where its
    /// code ends. Apart from gprof, the usual reason to ask is to copy the code.
    pub fn may_copy_own_code(self) -> bool {
        self.moves_code || (self.names_end_of_text && !self.is_built_for_gprof)
    }
}

fn constants(elf: &ElfFile) -> Vec<u8> {
    elf.section(".rodata").and_then(|it| elf.bytes(it).ok()).unwrap_or_default()
}

fn contains(bytes: &[u8], text: &str) -> bool {
    memchr::memmem::find(bytes, text.as_bytes()).is_some()
}

/// Whether this is the file name of a C library or of an allocator library.
pub fn is_allocator_library(name: &str) -> bool {
    let allocators = ["libjemalloc", "libtcmalloc", "libmimalloc", "libmemprofd_shim"];
    let c_libraries = ["libc.so", "libc.musl", "ld-musl"];
    allocators
        .iter()
        .chain(&c_libraries)
        .chain(&["memfd:memprofd-sampler"])
        .any(|it| name.starts_with(it))
}

/// Whether this is the file name of a binary translator: a Valgrind tool, QEMU's user mode,
/// DynamoRIO or Pin. They would translate our breakpoints along with the program's code. They are
/// recognized by name because their symbols are often stripped.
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
