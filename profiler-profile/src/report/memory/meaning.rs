//! The words for each cause of growth, and its usual cure.

use super::Cause;
use crate::snapshot::Snapshot;

/// The report always has a caution about those pools, which knows what this build of Python allows.
pub const SEE_POOLS: &str = "the note on Python's pools says how to see them";

pub fn has_python_pools(snapshot: &Snapshot) -> bool {
    snapshot.capture.python.is_some_and(|it| !it.uses_malloc)
}

impl Cause {
    pub(super) fn place(self) -> &'static str {
        match self {
            Self::Leak => "live blocks and their headers",
            Self::Fragmentation => "free memory that the allocator holds",
            Self::Mappings => "the program's own mappings",
            Self::Stacks => "stacks",
            Self::StaticData => "static data",
            Self::Files => "pages of mapped files",
            Self::Shared => "shared memory",
            Self::Profiler => "memprofd's own buffers",
            Self::Swap => "swap",
            Self::Heap => "the heap",
            Self::None | Self::Unattributed => "memory that cannot be attributed",
        }
    }
}

/// The rest of the sentence.
pub fn meaning(cause: Cause, snapshot: &Snapshot) -> String {
    let is_whole = snapshot.capture.coverage.is_whole();
    let has_missed_calls = snapshot.losses.total() > snapshot.losses.uncounted_growth;
    // A forked child is recorded from its start too, but has its parent's heap.
    let began_empty = snapshot.capture.from_start
        && snapshot.capture.memory.readings.first().is_some_and(|it| it.unattributed < 1 << 20);
    let text = match cause {
        Cause::Leak => {
            ": that is a leak unless the program needs them, so free or limit the blocks that \
             `--sort live` shows"
        }
        Cause::Fragmentation => {
            let cure = release_cure(&snapshot.capture.memory.allocator);
            return format!(
                ": that is fragmentation, so {cure}allocate long-lived blocks apart from \
                 short-lived ones"
            );
        }
        Cause::Mappings if has_python_pools(snapshot) => {
            return format!(": that is probably a leak of Python's small objects, and {SEE_POOLS}");
        }
        Cause::Mappings if snapshot.capture.coverage.lacks_mappings => {
            ", as far as samples tell: unmap or reuse them, and `record` or `attach --exact` shows \
             their stacks"
        }
        Cause::Mappings => ": unmap or reuse those that `--sort mapped` shows",
        Cause::Stacks => ": run fewer threads, and join or detach those that end",
        Cause::StaticData => ", which stops once the program has touched all its global arrays",
        Cause::Files => ", which the kernel takes back when it needs them",
        Cause::Shared => ": unmap or shrink the segments that /proc/PID/smaps shows",
        Cause::Profiler | Cause::None => ", which have a fixed size",
        Cause::Swap => ", where pages cannot be told apart: `--sort live` shows the live blocks",
        Cause::Heap | Cause::Unattributed if is_whole && has_missed_calls => {
            ", and since some calls were missed, live memory cannot be told from free"
        }
        Cause::Heap if is_whole && began_empty => {
            ", but in no block that was seen: the program may call brk or sbrk itself, or have \
             an allocator of its own"
        }
        Cause::Heap if is_whole => {
            ", but among the blocks from before the fork or the attach, which were not seen, so \
             live memory cannot be told from free: `--sort live` shows the newer blocks"
        }
        Cause::Unattributed if is_whole && began_empty => {
            ", since neither a block nor a call of mmap was seen there: the program may make raw \
             system calls"
        }
        Cause::Unattributed if is_whole => {
            ", since neither a block nor a call of mmap was seen there: it may be from before the \
             fork or the attach, or from raw system calls"
        }
        Cause::Heap => {
            ", but too few of its blocks were seen to tell live memory from free: `record` without \
             `--sample` can, and so can `attach --insert` or the shim with enough samples"
        }
        Cause::Unattributed => {
            ", since neither a block nor a call of mmap was seen there: `record` without \
             `--sample` sees all that goes through the C library, and `attach --insert` \
             samples a running process"
        }
    };
    text.to_owned()
}

/// How to make an allocator return its free pages.
fn release_cure(allocator: &str) -> &'static str {
    match allocator {
        "glibc" => "call malloc_trim(0), set MALLOC_ARENA_MAX=2, or ",
        "jemalloc" => "set MALLOC_CONF=background_thread:true,dirty_decay_ms:1000, or ",
        "mimalloc" => "call mi_collect(true), set MIMALLOC_PURGE_DELAY=0, or ",
        "tcmalloc" => "set TCMALLOC_RELEASE_RATE=10, or ",
        _ => "",
    }
}
