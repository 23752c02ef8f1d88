//! The 64-bit ids that LLVM gives to functions, frames and stacks. Stacks are leaf first.

use md5::{Digest, Md5};

use crate::Frame;

/// A linkage name without the suffixes that optimisation passes add to it.
pub fn canonical_name(name: &str) -> &str {
    // A `.memprof.N` clone can be made before or after ThinLTO appends `.llvm.N`.
    ["memprof", "llvm", "memprof", "part"].into_iter().fold(name, |name, pass| {
        name.rsplit_once('.')
            .and_then(|(head, _)| head.strip_suffix(pass)?.strip_suffix('.'))
            .unwrap_or(name)
    })
}

/// A function's GUID: the key of its record.
pub fn guid(linkage_name: &str) -> u64 {
    first_word(&Md5::digest(canonical_name(linkage_name)))
}

/// LLVM's FrameId: the key of a frame in MemProf version 2.
pub fn frame_id(frame: &Frame) -> u64 {
    blake3_word(&frame.encode())
}

/// LLVM's CallStackId: the key of a stack in MemProf version 2. The stack is given as FrameIds or,
/// in a raw profile, as program counters.
pub fn call_stack_id_of_words(words: impl IntoIterator<Item = u64>) -> u64 {
    let words: Vec<_> = words.into_iter().map(u64::to_le_bytes).collect();
    blake3_word(words.as_flattened())
}

/// LLVM's FullStackId: the "context with id" of clang's match report. It ignores `is_inline`.
///
/// For a single frame, this is the frame's id in `!callsite` and `!memprof` metadata.
pub fn full_stack_id(frames: impl IntoIterator<Item = Frame>) -> u64 {
    let without_inline_flag = |frame: Frame| {
        let [location @ .., _] = frame.encode();
        location
    };
    let locations: Vec<_> = frames.into_iter().map(without_inline_flag).collect();
    blake3_word(locations.as_flattened())
}

pub(crate) fn blake3_word(bytes: &[u8]) -> u64 {
    first_word(blake3::hash(bytes).as_bytes())
}

fn first_word(digest: &[u8]) -> u64 {
    u64::from_le_bytes(*digest.first_chunk().expect("a digest has at least 16 bytes"))
}
