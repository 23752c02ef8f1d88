//! Function specs: the names of allocator functions, and the meanings of their arguments.

use std::str::FromStr;
use std::sync::LazyLock;

use profiler_common::probe::{NO_ARGUMENT, Signature, role};
use profiler_profile::snapshot::{operator_overloads, operators_new};
use rustc_hash::FxHashMap;

/// A function and the positions of its arguments. It is written as `NAME:size=1,count=0`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct FunctionSpec {
    pub function: String,
    pub signature: Signature,
}

/// A group of functions that together form one allocator. A file that has just one of the C
/// functions probably uses the name for something else.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Family {
    /// The C functions under one prefix.
    C(&'static str),
    /// C++'s operators.
    Operators,
    /// `mmap`, `dlopen` and the other functions that are probed in any C library.
    System,
    /// `strdup` and its like, which a sanitizer implements without calling `malloc`.
    StringCopies,
    UserDefined,
}

impl Family {
    /// When a function has several names, the one whose family ranks highest is used.
    pub fn rank(self) -> u8 {
        match self {
            Self::Operators | Self::System | Self::StringCopies => 0,
            Self::C("") => 2,
            Self::C(_) => 1,
            Self::UserDefined => 3,
        }
    }
}

pub(super) const PREFIXES: [&str; 5] = ["", "je_", "_rjem_", "tc_", "mi_"];

/// Each of these is also recognized with every prefix.
const C: &str = "
    malloc:size=0  calloc:count=0,size=1  realloc:pointer=0,size=1  free:pointer=0
    reallocarray:pointer=0,count=1,size=2  posix_memalign:into=0,size=2  aligned_alloc:size=1
    memalign:size=1  valloc:size=0  pvalloc:size=0  cfree:pointer=0  free_sized:pointer=0
    free_aligned_sized:pointer=0
    mallocx:size=0  rallocx:pointer=0,size=1  xallocx:in_place=0,size=1  dallocx:pointer=0
    sdallocx:pointer=0";

/// tcmalloc's other names for the C++ operators are aliases of the standard ones.
const TCMALLOC: &str = "
    tc_malloc_skip_new_handler:size=0  tc_new:size=0  tc_new_nothrow:size=0  tc_new_aligned:size=0
    tc_new_aligned_nothrow:size=0  tc_delete:pointer=0  tc_delete_sized:pointer=0
    tc_delete_nothrow:pointer=0  tc_delete_aligned:pointer=0  tc_delete_sized_aligned:pointer=0
    tc_delete_aligned_nothrow:pointer=0";

const MIMALLOC: &str = "
    mi_zalloc:size=0  mi_malloc_small:size=0  mi_zalloc_small:size=0  mi_mallocn:count=0,size=1
    mi_malloc_aligned:size=0  mi_zalloc_aligned:size=0  mi_calloc_aligned:count=0,size=1
    mi_malloc_aligned_at:size=0  mi_zalloc_aligned_at:size=0  mi_expand:pointer=0,size=1
    mi_reallocn:pointer=0,count=1,size=2  mi_reallocf:pointer=0,size=1  mi_rezalloc:pointer=0,size=1
    mi_recalloc:pointer=0,count=1,size=2  mi_realloc_aligned:pointer=0,size=1
    mi_rezalloc_aligned:pointer=0,size=1  mi_free_size:pointer=0  mi_free_aligned:pointer=0
    mi_free_size_aligned:pointer=0
    mi_heap_malloc:size=1  mi_heap_zalloc:size=1  mi_heap_calloc:count=1,size=2
    mi_heap_malloc_small:size=1  mi_heap_malloc_aligned:size=1  mi_heap_zalloc_aligned:size=1
    mi_heap_realloc:pointer=1,size=2  mi_heap_realloc_aligned:pointer=1,size=2
    mi_new:size=0  mi_new_n:count=0,size=1  mi_new_nothrow:size=0  mi_new_aligned:size=0
    mi_new_aligned_nothrow:size=0  mi_new_realloc:pointer=0,size=1";

const fn signature(role: u8, size: u8, count: u8, pointer: u8) -> Signature {
    Signature { role, size, count, pointer }
}

const NO: u8 = NO_ARGUMENT;
const SYSTEM: [(&str, Signature); 7] = [
    ("mmap", signature(role::MAP, 1, NO, 3)),
    ("mremap", signature(role::REMAP, 2, 1, 0)),
    ("munmap", signature(role::UNMAP, 1, NO, 0)),
    ("dlopen", signature(role::LOAD, NO, NO, NO)),
    ("dlmopen", signature(role::LOAD, NO, NO, NO)),
    ("dlclose", signature(role::LOAD, NO, NO, NO)),
    ("ptrace", signature(role::TRACE, NO, NO, 0)),
];

static BUILT_IN: LazyLock<FxHashMap<Vec<u8>, (Family, Signature)>> = LazyLock::new(|| {
    let parse = |text: &'static str| {
        text.split_whitespace().map(|spec| spec.parse::<FunctionSpec>().expect("a valid spec"))
    };
    let mut all = FxHashMap::default();
    let mut add =
        |name: String, family, signature| all.insert(name.into_bytes(), (family, signature));
    for (prefix, FunctionSpec { function, signature }) in
        PREFIXES.iter().flat_map(|&it| parse(C).map(move |spec| (it, spec)))
    {
        add(format!("{prefix}{function}"), Family::C(prefix), signature);
    }
    for (prefix, text) in [("tc_", TCMALLOC), ("mi_", MIMALLOC)] {
        parse(text).for_each(|spec| _ = add(spec.function, Family::C(prefix), spec.signature));
    }
    for (name, signature) in SYSTEM {
        add(name.into(), Family::System, signature);
    }
    for name in ["strdup", "__strdup", "strndup", "__strndup"] {
        add(name.into(), Family::StringCopies, signature(role::ALLOCATE, NO, NO, NO));
    }
    let (new, delete) = (signature(role::ALLOCATE, 0, NO, NO), signature(role::FREE, NO, NO, 0));
    for name in operators_new() {
        add(name, Family::Operators, new);
    }
    for name in operator_overloads(&["_ZdlPv", "_ZdaPv", "_ZdlPvm", "_ZdaPvm"]) {
        add(name, Family::Operators, delete);
    }
    all
});

pub(super) fn built_in(name: &[u8]) -> Option<(Family, Signature)> {
    BUILT_IN.get(name).copied()
}

impl FromStr for FunctionSpec {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        const FORMS: &str = "write it as NAME:size=0, NAME:pointer=0 or NAME:pointer=0,size=1";
        let (function, arguments) = text.rsplit_once(':').ok_or(FORMS)?;
        let function = function.trim();
        if function.is_empty() || function.contains(':') {
            return Err("it needs the function's symbol, as `nm` shows it".into());
        }
        let mut found = signature(role::ALLOCATE, NO, NO, NO);
        for argument in arguments.split(',') {
            let (key, position) = argument.split_once('=').ok_or(FORMS)?;
            let (field, role) = match key.trim() {
                "size" => (&mut found.size, found.role),
                "count" => (&mut found.count, found.role),
                "pointer" => (&mut found.pointer, role::RESIZE),
                "into" => (&mut found.pointer, role::ALLOCATE_INTO),
                "in_place" => (&mut found.pointer, role::RESIZE_IN_PLACE),
                other => {
                    return Err(format!("{other:?} is not size, count, pointer, into or in_place"));
                }
            };
            if *field != NO {
                return Err(format!("{:?} repeats an earlier argument", key.trim()));
            }
            let position = position.trim().parse().ok().filter(|&position| position <= 5);
            *field = position.ok_or("an argument's position must be from 0 to 5")?;
            found.role = role;
        }
        match found {
            Signature { role: role::RESIZE, size: NO, count: NO, .. } => found.role = role::FREE,
            Signature { size: NO, .. } => {
                return Err("a function that allocates needs its size".into());
            }
            _ => {}
        }
        Ok(Self { function: function.to_owned(), signature: found })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_role_follows_from_the_arguments() {
        let read = |text: &str| text.parse::<FunctionSpec>().map(|spec| spec.signature);
        assert_eq!(read("get: size = 1"), Ok(signature(role::ALLOCATE, 1, NO, NO)));
        assert_eq!(read("put:pointer=1"), Ok(signature(role::FREE, NO, NO, 1)));
        assert_eq!(read("grow:size=2,pointer=1"), Ok(signature(role::RESIZE, 2, NO, 1)));
        for bad in [
            "get",
            ":size=0",
            "get:size=6",
            "get:count=0",
            "get:sise=0",
            "a::b:size=0",
            "f:size=0,size=1",
        ] {
            assert!(read(bad).is_err(), "{bad}");
        }
        assert_eq!(built_in(b"_rjem_sdallocx").unwrap().0, Family::C("_rjem_"));
    }
}
