//! Holds the table against the exports of real libraries. A function that a new version adds fails
//! here until it is put into the table, or into a list of those that need no probe.

use std::fs::File;
use std::path::{Path, PathBuf};

use profiler_profile::elf::Linkage;

use super::{AllocatorRegistry, table};
use crate::process::MappedFile;

/// In these lists, a name may begin or end with `*`.
const JEMALLOC: &str = "
    mallctlnametomib malloc_stats_print malloc_usable_size nallocx sallocx get_defrag_hint";

/// The mangled names are those of its C++ internals, and of the classes for hooks and statistics.
const TCMALLOC: &str = "
    _ZN* _ZSt* _Z1* _Z2* _Z3* _Z7RAW_LOG* _Z8* _Z9LogPrintf* MallocExtension_* MallocHook_* HeapProfiler*
    GetHeapProfile IsHeapProfilerRunning ProfilingIsEnabledForAllThreads RunningOnValgrind
    TCMallocGetenvSafe TCMalloc_* mmap64 sbrk
    mallinfo malloc_size malloc_stats malloc_usable_size mallopt nallocx
    tc_mallinfo tc_malloc_size tc_malloc_stats tc_mallopt tc_nallocx tc_query_new_mode tc_set_new_mode tc_version";

/// `mi_wcsdup` calls `mi_malloc`, and `mi_wdupenv_s` always fails. `mi_heap_delete` moves its blocks.
const MIMALLOC: &str = "
    mi_wcsdup mi_wdupenv_s mi_heap_delete
    mi_option_* mi_options_* mi_stats_* mi_heap_stats_* mi_subproc_stats_* mi_subproc_heap_stats_print_out
    mi_process_* mi_register_* mi_reserve_* mi_manage_* *_visit_blocks *_visit_abandoned_blocks *_collect
    mi_thread_init mi_thread_done mi_thread_set_in_threadpool mi_thread_stats_print_out
    mi_arena_area mi_arena_contains mi_arena_min_alignment mi_arena_min_size mi_arenas_print mi_debug_show_arenas
    mi_subproc_new mi_subproc_main mi_subproc_current mi_subproc_add_current_thread mi_subproc_visit_heaps
    mi_heap_new mi_heap_new_in_arena mi_heap_main mi_heap_of mi_heap_theap mi_heap_get_backing
    mi_heap_set_numa_affinity *_get_default *_set_default mi_theap_guarded_set_*
    mi_any_heap_contains mi_heap_contains mi_heap_contains_block *_check_owned mi_is_in_heap_region
    mi_is_redirected mi_unsafe_heap_page_is_under_utilized mi_version *good_size *usable_size *malloc_size";

/// The rest of a C library's functions get their blocks from `malloc`, or have no blocks.
const C_LIBRARY: &str = "
    _IO_* *freelocale __libc_alloc_buffer_* __libc_alloca_cutoff __libc_allocate_* __libc_freeres
    __libc_scratch_buffer_dupfree __sched_cpualloc __sched_cpufree *obstack_free _obstack_allocated_p
    *fallocate *fallocate64 freeaddrinfo freeifaddrs globfree globfree64 if_freenameindex inet6_option_alloc
    malloc_info malloc_stats malloc_trim malloc_usable_size memalignment pkey_alloc pkey_free regfree
    wordfree xdr_free";

fn system(name: &str) -> PathBuf {
    Path::new("/usr/lib/x86_64-linux-gnu").join(name)
}

/// A file that a script has unpacked into the target folder.
fn fetched(relative: &str) -> PathBuf {
    let target = std::env::var_os("CARGO_TARGET_DIR").unwrap_or("target".into());
    let own = std::env::var_os("CARGO_MANIFEST_DIR").unwrap_or(env!("CARGO_MANIFEST_DIR").into());
    Path::new(&own).join("..").join(target).join(relative)
}

fn is_listed(list: &str, name: &str) -> bool {
    list.split_whitespace().any(|it| match (it.strip_prefix('*'), it.strip_suffix('*')) {
        (Some(end), _) => name.ends_with(end),
        (_, Some(start)) => name.starts_with(start),
        _ => name == it,
    })
}

/// `part` gives the name by which an export is listed, or `None` for one that is not the allocator's.
#[track_caller]
fn assert_knows_all(path: &Path, allocator: &str, others: &str, part: fn(&str) -> Option<&str>) {
    let file =
        File::open(path).unwrap_or_else(|_| panic!("no {path:?}; run scripts/install-test-tools"));
    let (file, registry) = (MappedFile::read(file).unwrap(), AllocatorRegistry::default());
    let mut points = registry.search(&file);
    assert_eq!(points.allocator, Some(allocator), "{path:?}");
    let chosen = super::symbols::Symbols::read(&registry, &file, &mut points).unwrap().functions;

    let (mut known, mut missing) = (0, Vec::new());
    let visit = |symbol: profiler_profile::elf::Symbol| {
        let name = str::from_utf8(symbol.name).unwrap();
        let is_wanted = symbol.is_function && symbol.linkage == Linkage::Exported;
        let Some(short) = part(name).filter(|it| is_wanted && !["_init", "_fini"].contains(it))
        else {
            return;
        };
        match (table::built_in(symbol.name), chosen.get(&symbol.vaddr)) {
            (Some(spec), Some(function)) if spec.signature == function.spec.signature => known += 1,
            (None, _) if is_listed(others, short) => {}
            _ => missing.push(name.to_owned()),
        }
    };
    file.for_each_symbol(visit).unwrap();
    println!(
        "{path:?}: {known} names of {} functions, in {} probes",
        chosen.len(),
        points.sites.len()
    );
    assert!(
        known >= 8 && missing.is_empty(),
        "{path:?} has {known} known functions, and {missing:?}"
    );
}

fn whole(name: &str) -> Option<&str> {
    Some(name)
}

#[test]
fn every_export_of_jemalloc_is_known() {
    for path in [system("libjemalloc.so.2"), fetched("allocators/lib/libjemalloc.so.2")] {
        assert_knows_all(&path, "jemalloc", JEMALLOC, whole);
    }
    assert_knows_all(&fetched("allocators/bin/redis-server"), "jemalloc", JEMALLOC, |it| {
        it.strip_prefix("je_")
    });
}

#[test]
fn programs_that_only_call_an_allocator_have_none_of_their_own() {
    // Debian's Redis is linked with the shared jemalloc, and defines `zmalloc` and `mallctl_int`.
    for program in ["redis-server", "sqlite3", "perl", "bash"] {
        let file = File::open(Path::new("/usr/bin").join(program)).expect(program);
        let points = AllocatorRegistry::default().search(&MappedFile::read(file).unwrap());
        assert_eq!((points.allocator, points.sites), (None, vec![]), "{program}");
    }
}

#[test]
fn every_export_of_tcmalloc_is_known() {
    for name in ["libtcmalloc.so.4", "libtcmalloc_minimal.so.4"] {
        assert_knows_all(&system(name), "tcmalloc", TCMALLOC, whole);
        assert_knows_all(&fetched("allocators/lib").join(name), "tcmalloc", TCMALLOC, whole);
    }
}

#[test]
fn every_export_of_mimalloc_is_known() {
    for path in [system("libmimalloc.so.2"), fetched("allocators/lib/libmimalloc.so.3")] {
        assert_knows_all(&path, "mimalloc", MIMALLOC, whole);
    }
}

#[test]
fn every_export_of_a_c_library_that_sounds_like_an_allocators_is_known() {
    fn sounds_so(name: &str) -> Option<&str> {
        ["alloc", "free", "memalign"].iter().any(|it| name.contains(it)).then_some(name)
    }
    // LLVM 23 comes with the glibc of Debian's unstable suite.
    for path in [system("libc.so.6"), fetched("llvm-23/usr/lib/x86_64-linux-gnu/libc.so.6")] {
        assert_knows_all(&path, "glibc", C_LIBRARY, sounds_so);
    }
    assert_knows_all("/usr/lib/x86_64-linux-musl/libc.so".as_ref(), "musl", C_LIBRARY, sounds_so);
}
