//! What a frame's name, file and library say about it.

use std::sync::LazyLock;

use rustc_hash::FxHashSet;

use crate::report::calls::Call;
use crate::snapshot::{Frame, Place, View, WrapperNames, is_operator_new};
use crate::symbolize::demangle;

/// Well-known wrappers and pools. A pool's refill does not always show in its machine code, and an
/// older snapshot has no analysis of that.
const ALLOCATORS: &str = "
    strdup __strdup strndup __strndup wcsdup reallocarray
    xmalloc xcalloc xrealloc xreallocarray xzalloc xnmalloc xnrealloc x2realloc x2nrealloc xpalloc
    xmallocz xmallocz_gently xmemdup xmemdupz xstrdup xstrndup xasprintf xvasprintf xmmap
    zmalloc zcalloc zrealloc zstrdup zmalloc_usable zcalloc_usable zrealloc_usable ztrymalloc
    zcalloc_num ztrycalloc ztryrealloc ztrymalloc_usable ztrycalloc_usable ztryrealloc_usable
    ngx_alloc ngx_calloc ngx_memalign ngx_palloc ngx_pnalloc ngx_pcalloc ngx_pmemalign
    ngx_palloc_small ngx_palloc_large ngx_palloc_block
    sqlite3_malloc sqlite3_malloc64 sqlite3_realloc sqlite3_realloc64 sqlite3Malloc sqlite3MallocZero
    sqlite3Realloc sqlite3DbMallocRaw sqlite3DbMallocRawNN sqlite3DbMallocZero sqlite3DbRealloc
    g_malloc g_malloc0 g_malloc_n g_malloc0_n g_realloc g_realloc_n g_try_malloc g_try_malloc0
    g_try_realloc g_strdup g_strndup g_memdup g_memdup2 g_slice_alloc g_slice_alloc0
    CRYPTO_malloc CRYPTO_zalloc CRYPTO_realloc CRYPTO_strdup CRYPTO_strndup CRYPTO_memdup
    apr_palloc apr_pcalloc apr_pstrdup av_malloc av_mallocz av_calloc av_realloc
    palloc palloc0 palloc_extended repalloc pstrdup MemoryContextAlloc MemoryContextAllocZero
    MemoryContextAllocZeroAligned MemoryContextAllocExtended MemoryContextStrdup
    PyMem_RawMalloc PyMem_RawCalloc PyMem_RawRealloc PyMem_Malloc PyMem_Calloc PyMem_Realloc
    PyObject_Malloc PyObject_Calloc PyObject_Realloc _PyObject_Malloc _PyObject_Calloc
    _PyObject_Realloc Perl_safesysmalloc Perl_safesyscalloc Perl_safesysrealloc
    ruby_xmalloc ruby_xmalloc2 ruby_xcalloc ruby_xrealloc ruby_xrealloc2 luaM_malloc_ luaM_realloc_
    _emalloc _ecalloc _erealloc _estrdup _estrndup _obstack_newchunk";

/// Parts of the linkage names through which C++ and Rust call a program's own allocator.
const ALLOCATOR_PARTS: [&str; 4] =
    ["__rust_alloc", "__rust_realloc", "GlobalAlloc", "St3pmr15memory_resource8allocate"];

/// What follows `_Z`, the marks of nesting and the qualifiers, in a name of C++'s library.
const CPP_NAMESPACES: [&str; 8] = ["St", "Sa", "Sb", "Ss", "Si", "So", "Sd", "9__gnu_cxx"];
const RUST_CRATES: [&str; 4] = ["alloc::", "core::", "std::", "hashbrown::"];
const STANDARD_FOLDERS: [&str; 4] = ["/include/c++/", "/rustc/", "/rustlib/src/", "/rust/deps/"];

/// How the file names of the standard libraries begin.
const STANDARD_LIBRARIES: [&str; 10] = [
    "libc.so",
    "libc-2.",
    "libpthread",
    "ld-linux",
    "ld-2.",
    "ld-musl",
    "libstdc++.so",
    "libc++.so",
    "libc++abi.so",
    "libstd-",
];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// The user wants to see it as a site.
    Exempt,
    /// It allocates for its caller, and so do the functions that it calls.
    Allocator,
    /// It allocates for its caller, but may also call back into the program.
    Library,
    Program,
}

impl Role {
    pub fn of(view: &View, place: &Place, index: usize, names: &WrapperNames) -> Self {
        let frame = place.frames.get(index);
        let shown = std::cell::LazyCell::new(|| Call::new(view, place, index).name());
        let is_among = |names: &[String]| {
            let is_linkage_name = |name: &String| frame.is_some_and(|it| it.function == *name);
            let python = frame.and_then(|it| it.source.as_ref()).filter(|it| it.is_python);
            let is_its_file =
                |name: &str| name.contains('/') && python.is_some_and(|it| matches(name, &it.file));
            names
                .iter()
                .any(|name| is_linkage_name(name) || matches(name, &shown) || is_its_file(name))
        };
        let library = view.module(place).and_then(|it| it.path.file_name()?.to_str());
        if is_among(&names.exempt) {
            Self::Exempt
        } else if is_among(&names.added) || frame.is_some_and(|it| is_allocator(&it.function)) {
            Self::Allocator
        } else if frame.map_or(place.grows_container, is_standard)
            || library.is_some_and(|name| STANDARD_LIBRARIES.iter().any(|it| name.starts_with(it)))
            || names.inferred.iter().any(|name| name == shown.as_str())
        {
            Self::Library
        } else {
            Self::Program
        }
    }
}

/// A name also matches its overloads, its instances and the compiler's copies of it.
fn matches(name: &str, shown: &str) -> bool {
    match name.strip_suffix('*') {
        Some(start) => shown.starts_with(start),
        None => shown.strip_prefix(name).is_some_and(|rest| {
            rest.is_empty()
                || rest.starts_with(['(', '<', '[', '.', ' '])
                || rest.starts_with("::<")
        }),
    }
}

fn is_allocator(function: &str) -> bool {
    static LISTED: LazyLock<FxHashSet<&str>> =
        LazyLock::new(|| ALLOCATORS.split_whitespace().collect());
    // Compilers append `.part.0` and the like.
    let plain = function.split('.').next().unwrap_or(function);
    let is_class_new =
        plain.starts_with("_ZN") && (plain.ends_with("nwEm") || plain.ends_with("naEm"));
    LISTED.contains(plain)
        || is_operator_new(function)
        || is_class_new
        || (function.starts_with("_ZNSt")
            && function.contains("16allocator_traits")
            && function.contains("8allocateE"))
        || ALLOCATOR_PARTS.iter().any(|part| function.contains(part))
}

/// Whether a frame is in C++'s or Rust's standard library.
pub fn is_standard(frame: &Frame) -> bool {
    let (function, file) = (&frame.function, frame.source.as_ref().map_or("", |it| &it.file));
    // Only the hash suffix distinguishes an older Rust name from a C++ name.
    let is_rust =
        function.starts_with("_R") || (function.starts_with("_ZN") && function.contains("17h"));
    STANDARD_FOLDERS.iter().any(|folder| file.contains(folder))
        || ["__rust_", "__rdl_"].iter().any(|shim| function.contains(shim))
        || is_standard_cpp(function)
        || (is_rust && is_standard_rust(&demangle(function)))
}

fn is_standard_cpp(function: &str) -> bool {
    let name =
        function.strip_prefix("_Z").map(|it| it.trim_start_matches(['Z', 'N', 'K', 'R', 'O']));
    name.is_some_and(|name| CPP_NAMESPACES.iter().any(|it| name.starts_with(it)))
}

/// In `<Type as Trait>::method`, the code is the program's if either of the two is.
fn is_standard_rust(name: &str) -> bool {
    let is_standard = |path: &str| RUST_CRATES.iter().any(|it| path.starts_with(it));
    let Some(inside) = name.strip_prefix('<') else { return is_standard(name) };
    let (own_type, implemented) = inside.split_once(" as ").unzip();
    let own_type = own_type.unwrap_or(inside).trim_start_matches('&').trim_start_matches("mut ");
    // A slice, a primitive type or a type parameter has no crate.
    let has_crate = own_type.split(['<', '>', '[', '(']).next().is_some_and(|it| it.contains("::"));
    (!has_crate || is_standard(own_type)) && implemented.is_none_or(is_standard)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_matches_its_overloads_and_copies_but_no_longer_name() {
        for shown in ["get", "get(unsigned long)", "get<int>(int)", "get.part.0", "get::<u8>"] {
            assert!(matches("get", shown), "{shown}");
        }
        for shown in ["get_all", "Pool::get(int)", "get::inner"] {
            assert!(!matches("get", shown), "{shown}");
        }
        assert!(matches("Pool::*", "Pool::get(int)"));
    }

    #[test]
    fn a_rust_method_is_the_programs_if_its_type_or_its_trait_is() {
        for name in [
            "hashbrown::raw::RawTable<T,A>::reserve_rehash",
            "<alloc::vec::Vec<app::Item> as core::clone::Clone>::clone",
            "<T as alloc::string::ToString>::to_string",
            "<alloc::raw_vec::RawVec<app::Item>>::grow_one",
            "<[app::Item] as alloc::borrow::ToOwned>::to_owned",
        ] {
            assert!(is_standard_rust(name), "{name}");
        }
        for name in [
            "app::alloc::grow",
            "<app::Item as core::clone::Clone>::clone",
            "<&mut app::Item as core::fmt::Write>::write_str",
            "<alloc::vec::Vec<u8> as app::Encode>::encode",
            "<app::Item>::new",
        ] {
            assert!(!is_standard_rust(name), "{name}");
        }
    }

    #[test]
    fn cpp_names_are_standard_by_their_namespace() {
        for name in ["_ZNSs4_Rep9_S_createEmmRKSaIcE", "_ZNKSt6vectorIiE4sizeEv", "_ZZNSt3fooEvE1x"]
        {
            assert!(is_standard_cpp(name), "{name}");
        }
        for name in ["_Z4growRSt6vectorIiE", "_ZN4core4growEv", "_ZN5State3addEv", "Stop"] {
            assert!(!is_standard_cpp(name), "{name}");
        }
    }
}
