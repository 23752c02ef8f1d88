//! Tells an allocator's own frames from the program's.

use crate::allocators::ProbePoints;
use crate::process::MappedFile;
use crate::unwind::AddressSpace;
use profiler_profile::file::FileId;

/// Whether all of a file's code works for its allocator.
fn is_allocator_library(file: &MappedFile, exe: FileId) -> bool {
    file.id != exe && file.points.get().is_some_and(|it: &ProbePoints| it.allocator.is_some())
}

/// A marker is inside the allocator. Tells how many frames lie below the program's call.
pub(super) fn inside_allocator(space: &AddressSpace, stack: &[u32], exe: FileId) -> usize {
    let places = stack.iter().map_while(|&location| space.place_of(location));
    let Some((file, _)) = places.clone().next() else { return 0 };
    let offsets = Vec::from_iter(places.take_while(|it| it.0.id == file.id).map(|it| it.1));
    let code = file.points.get().map_or(&[][..], |points| &points.code);
    let inside = match is_allocator_library(file, exe) {
        true => offsets.len(),
        false => offsets
            .iter()
            .rposition(|at| code.iter().any(|it| it.contains(at)))
            .map_or(0, |at| at + 1),
    };
    inside.min(stack.len() - 1)
}

/// Whether an allocator or the C library made the call, as for an arena or a thread's stack.
pub(super) fn is_library_call(space: &AddressSpace, stack: &[u32], exe: FileId) -> bool {
    let leaf = stack.first().and_then(|&leaf| space.place_of(leaf));
    leaf.is_some_and(|(file, _)| is_allocator_library(file, exe))
}

pub(super) fn is_in_shim(space: &AddressSpace, location: u32) -> bool {
    space
        .place_of(location)
        .and_then(|(file, _)| file.points.get())
        .is_some_and(ProbePoints::is_shim)
}
