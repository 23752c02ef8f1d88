//! The functions that get wrappers, and the meanings of their arguments.

/// The parts of a symbol's name.
pub type Name<'a> = &'a [&'a str];

#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(u8)]
pub enum Role {
    /// Returns a block.
    Allocate,
    /// Stores a block through its pointer argument, and returns 0.
    AllocateInto,
    /// Returns a new string, unless its pointer argument gives it a buffer.
    CopyString,
    /// Stores a new string through its pointer argument, and returns 0.
    CopyStringInto,
    /// Replaces the block in its pointer argument, and returns the new one.
    Resize,
    /// The same, but it frees the block if it fails.
    ResizeOrFree,
    /// Replaces the block to which its pointer argument points, and returns 0.
    ResizeInto,
    /// Resizes the block in its pointer argument where it is, and returns the size that it has then.
    ResizeInPlace,
    Free,
    /// Frees all blocks of a heap.
    FreeHeap,
    /// Runs the jemalloc control that its pointer argument names.
    Control,
    /// Returns the usable size of the block in its pointer argument.
    Measure,
    /// Makes a process, and returns 0 in that one.
    Fork,
    /// The same, but the new process may run a function of its own, or the old one may exit.
    Clone,
    /// Loads a library into the namespace that its pointer argument names.
    LoadApart,
    /// May unload libraries.
    Unload,
    Map,
    Unmap,
    Remap,
    Advise,
    Prctl,
    Syscall,
    /// Runs the program that its pointer argument names. Its size argument is the environment.
    Exec,
    /// Runs a shell.
    Shell,
}

impl Role {
    pub fn is_of_allocator(self) -> bool {
        (self as u8) < Self::Fork as u8
    }
}

/// What a function does, and the positions of its arguments.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Signature {
    pub role: Role,
    pub size: u8,
    /// A second factor of the size, as in `calloc`.
    pub count: u8,
    pub pointer: u8,
    /// Whether it is an `operator new`.
    pub may_throw: bool,
    /// Whether a function that frees has a result, so that `free` cannot stand for it.
    pub has_result: bool,
}

/// Stands for an argument that a function does not have.
pub const NO: u8 = u8::MAX;

impl Signature {
    pub const fn of(role: Role) -> Self {
        Self { role, size: NO, count: NO, pointer: NO, may_throw: false, has_result: false }
    }

    const fn at(self, pointer: u8) -> Self {
        Self { pointer, ..self }
    }

    const fn sized(self, size: u8) -> Self {
        Self { size, ..self }
    }

    /// The count comes just before the size.
    const fn counted(self, count: u8) -> Self {
        Self { count, size: count + 1, ..self }
    }

    /// The same with another argument in front.
    fn shifted(self) -> Self {
        let [size, count, pointer] =
            [self.size, self.count, self.pointer].map(|it| it.saturating_add(1));
        Self { size, count, pointer, ..self }
    }
}

const ALLOCATE: Signature = Signature::of(Role::Allocate);
const NEW: Signature = Signature { may_throw: true, ..ALLOCATE.sized(0) };
const RESIZE: Signature = Signature::of(Role::Resize);
const FREE: Signature = Signature::of(Role::Free).at(0);
const FREE_AND_TELL: Signature = Signature { has_result: true, ..FREE };
const COPY_STRING: Signature = Signature::of(Role::CopyString);

/// Signatures, each with the names of its functions.
type Table = &'static [(Signature, &'static str)];

/// A file has an allocator under one of these prefixes if it has `malloc` and `free` with it.
const PREFIXES: [(&str, Table); 6] = [
    ("", &[]),
    ("__libc_", &[]),
    ("je_", &[]),
    ("_rjem_", &[]),
    ("tc_", TCMALLOC),
    ("mi_", MIMALLOC),
];

/// These are looked for under every prefix.
const C: Table = &[
    (ALLOCATE.sized(0), "malloc valloc pvalloc mallocx malloc_with_usize alloc_at_least"),
    (
        ALLOCATE.sized(1),
        "aligned_alloc memalign __aligned_alloc aligned_alloc_at_least _aligned_malloc",
    ),
    (ALLOCATE.counted(0), "calloc calloc_with_usize"),
    (Signature::of(Role::AllocateInto).at(0).sized(2), "posix_memalign __posix_memalign"),
    (RESIZE.at(0).sized(1), "realloc rallocx realloc_with_usize"),
    (RESIZE.at(0).counted(1), "reallocarray"),
    (Signature::of(Role::ResizeOrFree).at(0).sized(1), "reallocf"),
    (Signature::of(Role::ResizeInto).at(0).counted(1), "reallocarr"),
    (Signature::of(Role::ResizeInPlace).at(0).sized(1), "xallocx"),
    (FREE, "free cfree vfree free_sized free_aligned_sized dallocx sdallocx"),
    (FREE_AND_TELL, "free_with_usize"),
    (Signature::of(Role::Control).at(0), "mallctl"),
    (Signature::of(Role::Control).at(0).sized(1), "mallctlbymib"),
];

/// These are wrapped only where blocks are placed, and are looked for under every prefix.
const MEASURES: Table =
    &[(Signature::of(Role::Measure).at(0), "malloc_usable_size malloc_size usable_size sallocx")];

/// The C library's own call `malloc`, and those of an allocator that overrides them may not.
const STRING_COPIES: Table =
    &[(COPY_STRING, "strdup strndup __strdup __strndup"), (COPY_STRING.at(1), "realpath")];

const FORKS: Table = &[
    (Signature::of(Role::Fork), "fork __fork _Fork forkpty"),
    (Signature::of(Role::Clone), "daemon clone"),
];

const RESTRICTIONS: Table =
    &[(Signature::of(Role::Prctl), "prctl"), (Signature::of(Role::Syscall), "syscall")];

/// These are wrapped only in a process that is recorded.
const EXECS: Table = &[
    (Signature::of(Role::Exec).at(0), "execv execvp execl execlp execle"),
    (Signature::of(Role::Exec).at(0).sized(2), "execve execvpe"),
    (Signature::of(Role::Exec).at(1).sized(5), "posix_spawn posix_spawnp"),
    (Signature::of(Role::Shell), "system popen"),
];

/// These are wrapped only while every call is recorded.
const MAPPINGS: Table = &[
    (Signature::of(Role::Map).sized(1), "mmap mmap64"),
    (Signature::of(Role::Unmap).at(0).sized(1), "munmap"),
    (Signature::of(Role::Remap).at(0).sized(2), "mremap"),
];

/// The starts of the names, which each have eight forms.
const OPERATORS: Table = &[(NEW, "_Znwm _Znam"), (FREE, "_ZdlPv _ZdaPv _ZdlPvm _ZdaPvm")];

const TCMALLOC: Table = &[
    (ALLOCATE.sized(0), "malloc_skip_new_handler"),
    (
        NEW,
        "new new_nothrow new_aligned new_aligned_nothrow
        newarray newarray_nothrow newarray_aligned newarray_aligned_nothrow",
    ),
    (
        FREE,
        "delete delete_sized delete_nothrow delete_aligned delete_sized_aligned
        delete_aligned_nothrow deletearray deletearray_sized deletearray_nothrow
        deletearray_aligned deletearray_sized_aligned deletearray_aligned_nothrow",
    ),
];

/// Each also has a form with `heap_` and one with `theap_`, whose first argument is the heap.
const MIMALLOC_WITH_HEAPS: Table = &[
    (
        ALLOCATE.sized(0),
        "malloc zalloc malloc_small zalloc_small malloc_aligned malloc_aligned_at zalloc_aligned
        zalloc_aligned_at alloc_new",
    ),
    (ALLOCATE.counted(0), "calloc mallocn calloc_aligned calloc_aligned_at alloc_new_n"),
    (
        RESIZE.at(0).sized(1),
        "realloc rezalloc realloc_aligned realloc_aligned_at rezalloc_aligned rezalloc_aligned_at",
    ),
    (RESIZE.at(0).counted(1), "reallocn recalloc recalloc_aligned recalloc_aligned_at"),
    (Signature::of(Role::ResizeOrFree).at(0).sized(1), "reallocf"),
    (COPY_STRING, "strdup strndup"),
    (COPY_STRING.at(1), "realpath"),
];

/// `mi_wcsdup` is left out, because the width of its characters depends on the version.
const MIMALLOC: Table = &[
    (ALLOCATE.sized(0), "umalloc umalloc_small umalloc_aligned uzalloc_small uzalloc_aligned"),
    (NEW, "new new_nothrow new_aligned new_aligned_nothrow"),
    (ALLOCATE.counted(0), "ucalloc new_n"),
    (RESIZE.at(0).sized(1), "expand _expand urealloc new_realloc"),
    (RESIZE.at(0).counted(1), "aligned_recalloc aligned_offset_recalloc new_reallocn"),
    (COPY_STRING, "mbsdup"),
    (Signature::of(Role::CopyStringInto).at(0), "dupenv_s"),
    (FREE, "free_size free_aligned free_size_aligned free_small"),
    (FREE_AND_TELL, "ufree"),
    (Signature::of(Role::FreeHeap).at(0), "heap_destroy subproc_destroy"),
];

/// Clang's `-fsanitize=alloc-token` calls functions with these prefixes.
const TOKEN_PREFIXES: [&str; 3] = ["__alloc_token_", "__alloc_token_0_", "__alloc_token_1_"];

fn entries(table: Table) -> impl Iterator<Item = (&'static str, Signature)> {
    let of_row = |&(signature, names): &(_, &'static str)| {
        names.split_ascii_whitespace().map(move |name| (name, signature))
    };
    table.iter().flat_map(of_row)
}

pub fn of_export(name: &str) -> Option<Signature> {
    let of_c = entries(C).find(|it| it.0 == name);
    of_c.or_else(|| entries(OPERATORS).find(|it| name.starts_with(it.0))).map(|it| it.1)
}

/// What the shim does in a process, beyond sampling. Each of these needs more wrappers.
#[derive(Clone, Copy, Default)]
pub struct Duties {
    pub places_blocks: bool,
    pub is_recorded: bool,
    pub is_exact: bool,
}

/// Visits the names that a file may have, given those that it `defines`. A name may come twice.
pub fn for_each(
    Duties { places_blocks: places, is_recorded, is_exact }: Duties,
    defines: &dyn Fn(Name) -> bool,
    visit: &mut dyn FnMut(Name, Signature),
) {
    let has_allocator = |prefix| defines(&[prefix, "malloc"]) && defines(&[prefix, "free"]);
    for (prefix, own) in PREFIXES.into_iter().filter(|it| has_allocator(it.0)) {
        let all =
            entries(C).chain(entries(own)).chain(entries(if places { MEASURES } else { &[] }));
        all.for_each(|(name, it)| visit(&[prefix, name], it));
    }
    for (name, signature) in entries(if has_allocator("mi_") { MIMALLOC_WITH_HEAPS } else { &[] }) {
        visit(&["mi_", name], signature);
        visit(&["mi_heap_", name], signature.shifted());
        visit(&["mi_theap_", name], signature.shifted());
    }
    if defines(&["__libc_start_main"]) {
        let if_recorded = if is_recorded { EXECS } else { &[] };
        entries(FORKS)
            .chain(entries(RESTRICTIONS))
            .chain(entries(if_recorded))
            .for_each(|(name, it)| visit(&[name], it));
        places.then(|| visit(&["madvise"], Signature::of(Role::Advise)));
    } else if has_allocator("") {
        entries(STRING_COPIES).for_each(|(name, it)| visit(&[name], it));
    }
    // tcmalloc has its own, which make the system calls themselves.
    if is_exact && defines(&["mmap"]) {
        entries(MAPPINGS).for_each(|(name, it)| visit(&[name], it));
    }
    // Before glibc 2.34, it is in libdl.
    if defines(&["dlvsym"]) && defines(&["dlinfo"]) {
        visit(&["dlclose"], Signature::of(Role::Unload));
        is_recorded.then(|| visit(&["dlmopen"], Signature::of(Role::LoadApart).at(0)));
    }
    if defines(&["_Znwm"]) || defines(&["_Znwm12__hot_cold_t"]) {
        for_each_operator("", visit);
    }
    for prefix in TOKEN_PREFIXES {
        if defines(&[prefix, "malloc"]) || defines(&[prefix, "_Znwm"]) {
            entries(C).for_each(|(name, it)| visit(&[prefix, name], it));
            for_each_operator(prefix, visit);
        }
    }
}

fn for_each_operator(prefix: &str, visit: &mut dyn FnMut(Name, Signature)) {
    for forms in 0..8 {
        let part = |bit, text| if forms & bit == 0 { "" } else { text };
        let [a, b, c] =
            [part(1, "St11align_val_t"), part(2, "RKSt9nothrow_t"), part(4, "12__hot_cold_t")];
        entries(OPERATORS).for_each(|(start, it)| visit(&[prefix, start, a, b, c], it));
        let [a, b, c] = [part(1, "_aligned"), part(2, "_hot_cold"), part(4, "_nothrow")];
        for start in ["__size_returning_new", "tcmalloc_size_returning_operator_new"] {
            visit(&[prefix, start, a, b, c], NEW);
        }
    }
}
