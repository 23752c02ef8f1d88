//! Chooses the functions that get wrappers, from the exports of the files of the program's start.

use anyhow::{Result, ensure};
use profiler_common::shim::MAX_WRAPPERS;
use profiler_common::shim::insertion::{Body, Function};
use profiler_common::shim::specs::{self, Duties, NO, Role, Signature};
use profiler_profile::elf::Export;
use rustc_hash::{FxHashMap, FxHashSet};

use super::loader::Loaded;
use super::refusal::Refusal;

/// One name of a function that gets a wrapper.
pub(super) struct Definition {
    pub name: Vec<u8>,
    /// The index of its file.
    pub file: usize,
    pub target: u64,
    /// The address of its value in the file's table of symbols.
    pub symbol: u64,
}

#[derive(Default)]
pub(super) struct Functions {
    /// Aliases share one, so that their addresses stay equal.
    pub wrapped: Vec<Function>,
    /// In the loader's search order.
    pub definitions: Vec<Definition>,
    /// The indices of the files of jemalloc, tcmalloc or mimalloc. Their calls to themselves get no
    /// wrappers, so that none of their functions calls another's.
    pub allocators: Vec<usize>,
    /// The functions that can throw, and have no substitute that cannot.
    pub unwrapped: FxHashSet<Vec<u8>>,
    /// `pthread_mutex_trylock` and `pthread_mutex_unlock`.
    pub mutex_functions: Option<[u64; 2]>,
}

struct Exports<'a> {
    file: &'a Loaded,
    by_name: FxHashMap<Vec<u8>, Vec<Export>>,
}

impl Exports<'_> {
    fn has(&self, name: &str) -> bool {
        self.by_name.contains_key(name.as_bytes())
    }

    fn functions(&self, name: &str) -> impl Iterator<Item = &Export> {
        self.by_name.get(name.as_bytes()).into_iter().flatten().filter(|it| it.is_function)
    }

    fn first(&self, names: &[&str]) -> Option<u64> {
        names.iter().find_map(|it| self.functions(it).next()).map(|it| self.file.address(it.vaddr))
    }
}

impl Functions {
    /// The first of `files` is the executable, whose own functions no slot leads to.
    pub fn of(files: &[Loaded]) -> Result<Self> {
        let mut all = Self::default();
        for (index, file) in files.iter().enumerate() {
            let mut exports = Exports { file, by_name: FxHashMap::default() };
            for export in file.exports() {
                exports.by_name.entry(export.name.clone()).or_default().push(export);
            }
            let locking = ["pthread_mutex_trylock", "pthread_mutex_unlock"];
            if let (None, [Some(lock), Some(unlock)]) =
                (all.mutex_functions, locking.map(|it| exports.first(&[it])))
            {
                all.mutex_functions = Some([lock, unlock]);
            }
            match index {
                0 => ensure!(!exports.has("malloc"), Refusal::StaticAllocator),
                _ => all.add(index, &exports),
            }
        }
        ensure!(all.definitions.iter().any(|it| it.name == b"malloc"), Refusal::Starting);
        ensure!(all.wrapped.len() <= MAX_WRAPPERS, Refusal::TooManyFunctions);
        // The first two get the quick entry points.
        let busiest = [&b"malloc"[..], b"free"].map(|it| all.first(it).map(|it| it.target));
        all.wrapped.sort_by_key(|function| {
            busiest.iter().position(|&it| it == Some(function.target)).unwrap_or(busiest.len())
        });
        Ok(all)
    }

    fn add(&mut self, file: usize, exports: &Exports) {
        let is_allocator = !exports.has("__libc_start_main")
            && ["mallocx", "je_mallocx", "mi_malloc", "tc_malloc"].iter().any(|it| exports.has(it));
        self.allocators.extend(is_allocator.then_some(file));
        let defines = |name: specs::Name| exports.has(&name.concat());
        specs::for_each(Duties::default(), &defines, &mut |name, signature| {
            let name = name.concat();
            for export in exports.functions(&name) {
                let target = exports.file.address(export.vaddr);
                let Some(function) = wrapper(exports, is_allocator, &name, target, signature)
                else {
                    self.unwrapped.extend(is_allocator.then(|| export.name.clone()));
                    continue;
                };
                if self.wrapped.iter().all(|it| it.target != target) {
                    self.wrapped.push(function);
                }
                let (name, symbol) =
                    (export.name.clone(), exports.file.address(export.value_vaddr));
                self.definitions.push(Definition { name, file, target, symbol });
            }
        });
    }

    /// The definition that the loader would bind a name to.
    pub fn first(&self, name: &[u8]) -> Option<&Definition> {
        self.definitions.iter().find(|it| it.name == name)
    }
}

/// Gives `None` for a function that gets none.
fn wrapper(
    exports: &Exports,
    is_allocator: bool,
    name: &str,
    target: u64,
    signature: Signature,
) -> Option<Function> {
    let function = |body, substitute| Function { target, entry: 0, substitute, signature, body };
    let is_operator = signature.may_throw || name.contains("_Zd");
    // The C++ runtime's operators call `malloc` and `free`.
    if is_operator && !is_allocator {
        return None;
    }
    if signature.may_throw {
        let (body, names) = match name.contains("align") {
            true => (Body::AlignedNew, ["memalign", "mi_memalign", "tc_memalign", "je_memalign"]),
            false => (Body::New, ["malloc", "mi_malloc", "tc_malloc", "je_malloc"]),
        };
        return Some(function(body, exports.first(&names)?));
    }
    if name.contains("_new") && !name.ends_with("skip_new_handler") {
        return None;
    }
    // glibc reaches these three without a slot. musl's `calloc` and `realloc` call its `malloc`.
    let is_glibc = exports.has("gnu_get_libc_version");
    let calls_no_wrapper = match name {
        "malloc" => is_allocator || exports.has("__libc_start_main"),
        "calloc" | "realloc" => is_allocator || is_glibc,
        _ => is_allocator,
    };
    let body = match signature {
        _ if !calls_no_wrapper => Body::General,
        Signature { role: Role::Allocate, size: 0, count: NO, .. } => Body::Malloc,
        Signature { role: Role::Allocate, count: 0, .. } if name.ends_with("calloc") => {
            Body::Calloc
        }
        Signature { role: Role::Resize, pointer: 0, size: 1, count: NO, .. } => Body::Realloc,
        _ => Body::General,
    };
    Some(function(body, 0))
}
