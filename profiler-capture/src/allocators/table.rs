//! The functions of the known allocators. `table_tests` holds it against the real libraries.

use std::sync::LazyLock;

use profiler_common::probe::{NO_ARGUMENT as NO, Signature, role};
use profiler_profile::snapshot::{operator_overloads, operators_new};
use rustc_hash::FxHashMap;

use super::specs::{Family, FunctionSpec, Proof, Spec, signature};

pub(super) const PREFIXES: [&str; 6] = ["", "__libc_", "je_", "_rjem_", "tc_", "mi_"];

/// The functions of this and the next two lists are also recognized with every prefix.
const STANDARD: &str = "
    malloc:size=0  calloc:count=0,size=1  realloc:pointer=0,size=1  free:pointer=0
    reallocarray:pointer=0,count=1,size=2  posix_memalign:into=0,size=2  aligned_alloc:size=1
    memalign:size=1  free_sized:pointer=0  free_aligned_sized:pointer=0  alloc_at_least:size=0
    aligned_alloc_at_least:size=1";

/// No standard reserves these names, and programs use them for other things.
const LEGACY: &str = "
    valloc:size=0  pvalloc:size=0  cfree:pointer=0  vfree:pointer=0  _aligned_malloc:size=1
    __posix_memalign:into=0,size=2  __aligned_alloc:size=1";

/// Redis adds those that end in `_with_usize`.
const JEMALLOC: &str = "
    mallocx:size=0  rallocx:pointer=0,size=1  xallocx:in_place=0,size=1  dallocx:pointer=0
    sdallocx:pointer=0
    malloc_with_usize:size=0  calloc_with_usize:count=0,size=1  realloc_with_usize:pointer=0,size=1
    free_with_usize:pointer=0";

/// Redis links its jemalloc with link-time optimization, which inlines that into these functions.
/// GCC then splits `zfree`, and inlines its test for null into the callers.
const REDIS: &str = "
    zmalloc:size=0  zmalloc_usable:size=0  ztrymalloc:size=0  ztrymalloc_usable:size=0
    zcalloc:size=0  zcalloc_usable:size=0  ztrycalloc:size=0  ztrycalloc_usable:size=0
    zcalloc_num:count=0,size=1  je_calloc_internal:count=0,size=1
    zrealloc:pointer=0,size=1  zrealloc_usable:pointer=0,size=1  ztryrealloc:pointer=0,size=1
    ztryrealloc_usable:pointer=0,size=1  ztryrealloc_usable_internal:pointer=0,size=1
    do_rallocx:pointer=0,size=1  zfree:pointer=0  zfree.part.0:pointer=0  zfree_usable:pointer=0";

const TCMALLOC: &str = "
    tc_malloc_skip_new_handler:size=0  tc_new:size=0  tc_new_nothrow:size=0  tc_new_aligned:size=0
    tc_new_aligned_nothrow:size=0  tc_delete:pointer=0  tc_delete_sized:pointer=0
    tc_delete_nothrow:pointer=0  tc_delete_aligned:pointer=0  tc_delete_sized_aligned:pointer=0
    tc_delete_aligned_nothrow:pointer=0
    tc_newarray:size=0  tc_newarray_nothrow:size=0  tc_newarray_aligned:size=0
    tc_newarray_aligned_nothrow:size=0  tc_deletearray:pointer=0  tc_deletearray_sized:pointer=0
    tc_deletearray_nothrow:pointer=0  tc_deletearray_aligned:pointer=0
    tc_deletearray_sized_aligned:pointer=0  tc_deletearray_aligned_nothrow:pointer=0";

/// Each of these also has a form with `heap_` and one with `theap_`, whose first argument is the heap.
const MIMALLOC_WITH_HEAPS: &str = "
    malloc:size=0  zalloc:size=0  calloc:count=0,size=1  mallocn:count=0,size=1  malloc_small:size=0
    zalloc_small:size=0  malloc_aligned:size=0  malloc_aligned_at:size=0  zalloc_aligned:size=0
    zalloc_aligned_at:size=0  calloc_aligned:count=0,size=1  calloc_aligned_at:count=0,size=1
    realloc:pointer=0,size=1  reallocn:pointer=0,count=1,size=2  realloc_aligned:pointer=0,size=1
    realloc_aligned_at:pointer=0,size=1  rezalloc:pointer=0,size=1  rezalloc_aligned:pointer=0,size=1
    rezalloc_aligned_at:pointer=0,size=1  recalloc:pointer=0,count=1,size=2
    recalloc_aligned:pointer=0,count=1,size=2  recalloc_aligned_at:pointer=0,count=1,size=2
    alloc_new:size=0  alloc_new_n:count=0,size=1";

/// `mi_wcsdup` is left out, because the width of its characters depends on the version. It calls
/// `mi_malloc`.
const MIMALLOC: &str = "
    mi_expand:pointer=0,size=1  mi__expand:pointer=0,size=1
    mi_aligned_recalloc:pointer=0,count=1,size=2  mi_aligned_offset_recalloc:pointer=0,count=1,size=2
    mi_free_size:pointer=0  mi_free_aligned:pointer=0  mi_free_size_aligned:pointer=0
    mi_free_small:pointer=0
    mi_umalloc:size=0  mi_umalloc_small:size=0  mi_uzalloc_small:size=0  mi_umalloc_aligned:size=0
    mi_uzalloc_aligned:size=0  mi_ucalloc:count=0,size=1  mi_urealloc:pointer=0,size=1  mi_ufree:pointer=0
    mi_new:size=0  mi_new_n:count=0,size=1  mi_new_nothrow:size=0  mi_new_aligned:size=0
    mi_new_aligned_nothrow:size=0  mi_new_realloc:pointer=0,size=1
    mi_new_reallocn:pointer=0,count=1,size=2";

const REALLOCF: Signature = signature(role::REPLACE, 1, NO, 0);
const REALLOCARR: Signature = signature(role::RESIZE_THROUGH, 2, 1, 0);
const STRDUP: Signature = signature(role::ALLOCATE, NO, NO, NO);
const REALPATH: Signature = signature(role::ALLOCATE, NO, NO, 1);
const FREE_ALL: Signature = signature(role::FREE_ALL, NO, NO, 0);

const SYSTEM: [(&str, Signature); 7] = [
    ("mmap", signature(role::MAP, 1, NO, 3)),
    ("mremap", signature(role::REMAP, 2, 1, 0)),
    ("munmap", signature(role::UNMAP, 1, NO, 0)),
    ("dlopen", signature(role::LOAD, NO, NO, NO)),
    ("dlmopen", signature(role::LOAD, NO, NO, NO)),
    ("dlclose", signature(role::LOAD, NO, NO, NO)),
    ("ptrace", signature(role::TRACE, NO, NO, 0)),
];

/// Clang's `-fsanitize=alloc-token` puts this before a function's name, perhaps with a number.
const TOKEN_PREFIX: &[u8] = b"__alloc_token_";

#[derive(Default)]
struct Table(FxHashMap<Vec<u8>, Spec>);

impl Table {
    fn add(&mut self, name: &str, spec: Spec) {
        let may_throw = ["_Zn", "tc_new", "mi_new"].iter().any(|it| name.starts_with(it))
            || name.contains("alloc_new")
            || name.contains("size_returning_");
        self.0.insert(name.into(), Spec { may_throw, ..spec });
    }

    fn add_c_functions(&mut self, prefix: &'static str) {
        let controls = [
            ("mallctl", signature(role::CONTROL, NO, NO, 0)),
            ("mallctlbymib", signature(role::CONTROL, 1, NO, 0)),
        ];
        let legacy = parse(LEGACY).chain([("reallocf", REALLOCF), ("reallocarr", REALLOCARR)]);
        for (list, proof) in [
            (Vec::from_iter(parse(STANDARD)), Proof::Name),
            (Vec::from_iter(legacy), Proof::Position),
            (Vec::from_iter(parse(JEMALLOC).chain(controls)), Proof::Jemalloc),
        ] {
            let proof = match prefix {
                "" => proof,
                "je_" => Proof::Jemalloc,
                "tc_" => Proof::Tcmalloc,
                "mi_" => Proof::Mimalloc,
                _ => Proof::Name,
            };
            for (name, signature) in list {
                let spec = Spec { proof, ..Spec::new(Family::C(prefix), signature) };
                self.add(&format!("{prefix}{name}"), spec);
            }
        }
    }

    fn add_mimalloc(&mut self) {
        let spec =
            |signature| Spec { proof: Proof::Mimalloc, ..Spec::new(Family::C("mi_"), signature) };
        let string = |signature| Spec { copies_string: true, ..spec(signature) };
        let plain = parse(MIMALLOC_WITH_HEAPS).chain([("reallocf", REALLOCF)]);
        let strings = [("strdup", STRDUP), ("strndup", STRDUP), ("realpath", REALPATH)];
        let plain = plain.map(|(name, it)| (name, spec(it)));
        for (name, spec) in plain.chain(strings.map(|(name, it)| (name, string(it)))) {
            self.add(&format!("mi_{name}"), spec);
            let Signature { role, size, count, pointer } = spec.signature;
            let [size, count, pointer] = [size, count, pointer].map(|it| it.saturating_add(1));
            let spec = Spec { signature: signature(role, size, count, pointer), ..spec };
            self.add(&format!("mi_heap_{name}"), spec);
            self.add(&format!("mi_theap_{name}"), spec);
        }
        parse(MIMALLOC).for_each(|(name, signature)| self.add(name, spec(signature)));
        self.add("mi_mbsdup", string(STRDUP));
        self.add("mi_dupenv_s", string(signature(role::ALLOCATE_INTO, NO, NO, 0)));
        self.add("mi_heap_destroy", spec(FREE_ALL));
        self.add("mi_subproc_destroy", spec(FREE_ALL));
    }

    fn add_operators(&mut self) {
        let new = Spec::new(Family::Operators, signature(role::ALLOCATE, 0, NO, NO));
        operators_new().iter().for_each(|name| self.add(name, new));
        // These return the block in the usual register, and its size in another.
        for start in ["__size_returning_new", "tcmalloc_size_returning_operator_new"] {
            for middle in ["", "_aligned", "_hot_cold", "_aligned_hot_cold"] {
                self.add(&format!("{start}{middle}"), new);
                self.add(&format!("{start}{middle}_nothrow"), new);
            }
        }
        let delete = Spec::new(Family::Operators, signature(role::FREE, NO, NO, 0));
        for name in operator_overloads(&["_ZdlPv", "_ZdaPv", "_ZdlPvm", "_ZdaPvm"]) {
            self.add(&name, delete);
        }
    }
}

fn parse(text: &'static str) -> impl Iterator<Item = (&'static str, Signature)> {
    text.split_whitespace().map(|text| {
        let spec: FunctionSpec = text.parse().expect("a valid spec");
        (&text[..spec.function.len()], spec.signature)
    })
}

static TABLE: LazyLock<Table> = LazyLock::new(|| {
    let mut table = Table::default();
    PREFIXES.into_iter().for_each(|prefix| table.add_c_functions(prefix));
    table.add_mimalloc();
    table.add_operators();
    for (name, signature) in parse(TCMALLOC) {
        table.add(name, Spec { proof: Proof::Tcmalloc, ..Spec::new(Family::C("tc_"), signature) });
    }
    for (name, signature) in parse(REDIS) {
        table.add(name, Spec { proof: Proof::Redis, ..Spec::new(Family::C("je_"), signature) });
    }
    for (name, signature) in SYSTEM {
        table.add(name, Spec::new(Family::System, signature));
    }
    let copies = ["strdup", "__strdup", "strndup", "__strndup"].map(|name| (name, STRDUP));
    for (name, signature) in copies.into_iter().chain([("realpath", REALPATH)]) {
        table.add(name, Spec { copies_string: true, ..Spec::new(Family::StringCopies, signature) });
    }
    table
});

pub(super) fn built_in(name: &[u8]) -> Option<Spec> {
    // GCC renames a static function so when it optimizes at link time, and keeps its arguments.
    let name = name.strip_suffix(b".lto_priv.0").unwrap_or(name);
    let Some(rest) = name.strip_prefix(TOKEN_PREFIX) else { return TABLE.0.get(name).copied() };
    // The token is in the name, or else it is an additional last argument.
    let digits = rest.iter().take_while(|it| it.is_ascii_digit()).count();
    let plain = if digits == 0 { rest } else { rest[digits..].strip_prefix(b"_")? };
    let spec = TABLE.0.get(plain).filter(|it| it.family != Family::System)?;
    Some(Spec { family: Family::Operators, proof: Proof::Name, ..*spec })
}
