//! Leads the calls that would pass the shim's exports to its [wrappers](crate::wrappers).
//!
//! Exporting `mallocx` would tell a program that it has jemalloc, and no export is seen by a lookup
//! that starts behind the shim, as with `RTLD_DEEPBIND` or `dlsym` on a handle. So each allocator's
//! own symbols get the wrappers' addresses, and so do the references that are bound already.

use core::sync::atomic::Ordering::Relaxed;

use crate::loader::{self, File, Relocation};
use crate::next::{self, Function, SAMPLED, UNSAMPLED_MALLOC, UNSAMPLED_REALLOC};
use crate::shared::specs::{self, Duties, Signature};
use crate::unwind::modules::Module;
use crate::wrappers::Wrappers;
use crate::writer::Writer;
use crate::{c, pages, recording, sampler};

const R_X86_64_64: u32 = 1;
const R_X86_64_COPY: u32 = 5;
const R_X86_64_GLOB_DAT: u32 = 6;
const R_X86_64_JUMP_SLOT: u32 = 7;

/// Whether it is a C library or a known allocator, whose `malloc` calls no other file's.
pub fn is_self_contained(file: &File) -> bool {
    ["__libc_start_main", "mallocx", "mi_malloc", "tc_malloc"].iter().any(|it| file.defines(&[it]))
}

/// # Safety
/// It may run only once, after the loader has relocated the files of the program's start.
pub unsafe fn all(shim: &'static File, has_next_malloc: &'static File) {
    let is_self_contained = is_self_contained(has_next_malloc);
    if !is_self_contained {
        UNSAMPLED_MALLOC.store(c::pass_on_malloc as *const () as usize, Relaxed);
    }
    // Only glibc's is known to reach its `malloc` and `free` without a relocation.
    let realloc = SAMPLED[Function::realloc as usize].load(Relaxed);
    if has_next_malloc.defines(&["gnu_get_libc_version"])
        && has_next_malloc.function("realloc", None) == Some(realloc)
    {
        UNSAMPLED_REALLOC.store(realloc, Relaxed);
    }
    // SAFETY: the caller's promise.
    let mut wrappers = unsafe { Wrappers::new() };
    let files = loader::files().filter(|file| !file.is_the_shim());
    // memprofd probes an allocator in the executable, which calls it without any relocation.
    for file in files.clone().skip(1) {
        let before = wrappers.all().count();
        wrap_definitions(file, shim, &mut wrappers);
        if recording::is_exact() && wrappers.all().count() > before {
            Module::of(file, true)
                .iter()
                .for_each(|it| recording::calls::note_allocator(it.code()));
        }
    }
    for file in files {
        let mut writer = Writer::new(file);
        let keeps_own_calls = is_self_contained && core::ptr::eq(file, has_next_malloc);
        for relocation in file.relocations() {
            if !(keeps_own_calls && bind_own_call(file, relocation, &wrappers, &mut writer)) {
                rebind(file, relocation, &wrappers, &mut writer);
            }
        }
    }
}

fn note_failure(signature: Signature) {
    if signature.role.is_of_allocator() {
        sampler::stop_following();
    }
}

fn wrap_definitions(file: &'static File, shim: &File, wrappers: &mut Wrappers) {
    let mut writer = Writer::new(file);
    let (is_recorded, is_exact) = (recording::is_on(), recording::is_exact());
    let duties = Duties { places_blocks: pages::IS_BUILT && !is_exact, is_recorded, is_exact };
    specs::for_each(duties, &|name| file.defines(name), &mut |name, signature| {
        for symbol in file.definitions(name) {
            let Some(target) = file.function_of(symbol) else { continue };
            let was_visited = wrappers.all().any(|it| it.entry == target);
            if was_visited {
                continue;
            }
            // Aliases share a wrapper, so their addresses stay equal.
            let known = wrappers.around(target).map(|it| it.entry);
            let add = || wrappers.add(target, signature, next::export_for(shim, target));
            // SAFETY: the wrapper takes and returns what its target does.
            let redirect = |entry| unsafe { file.redirect(symbol, entry, &mut writer) };
            if !known.or_else(add).is_some_and(redirect) {
                note_failure(signature);
            }
        }
    });
}

/// Binds a call from the next `malloc`'s file to its own function, and tells whether it is one. The
/// shim jumps to that `malloc` without marking the call, so a wrapper would count the block again.
fn bind_own_call(file: &File, at: &Relocation, wrappers: &Wrappers, writer: &mut Writer) -> bool {
    let (symbol, slot) = (file.symbol_of(at), file.place_of(at));
    let entry = file.address_of(symbol).filter(|_| at.kind != R_X86_64_COPY);
    let Some(own) = entry.and_then(|entry| wrappers.all().find(|it| it.entry == entry)) else {
        return false;
    };
    // SAFETY: the loader writes a word there.
    if unsafe { slot.read_unaligned() } == own.target {
        return true;
    }
    let mut earlier = loader::files().take_while(|&it| !core::ptr::eq(it, file));
    at.kind == R_X86_64_JUMP_SLOT
        && !earlier.any(|it| it.defines(&[file.name_of(symbol)]))
        // SAFETY: lazy binding would have written the same.
        && unsafe { writer.write(slot, own.target) }
}

fn rebind(file: &File, at: &Relocation, wrappers: &Wrappers, writer: &mut Writer) {
    let words = match at.kind {
        R_X86_64_64 | R_X86_64_GLOB_DAT | R_X86_64_JUMP_SLOT => 1,
        // The executable has copied a library's variable, which may point to functions.
        R_X86_64_COPY => file.size_of(file.symbol_of(at)) / size_of::<usize>(),
        _ => 0,
    };
    for slot in (0..words).map(|index| file.place_of(at).wrapping_add(index)) {
        // SAFETY: the loader has written there, and a wrapper behaves as its target does.
        unsafe {
            if let Some(wrapper) = wrappers.around(slot.read_unaligned())
                && !writer.write(slot, wrapper.entry)
            {
                note_failure(wrapper.signature);
            }
        }
    }
}
