//! Finds the basic block around an instruction, and caches it.

use rustc_hash::FxHashMap;

use crate::arch::access::{BasicBlock, FunctionLayout, RegisterSet, function_layout};
use crate::unwind::LoadedModule;
use profiler_profile::snapshot::Segment;

/// A larger function is not decoded.
const MAX_FUNCTION_BYTES: u64 = 1 << 20;

/// The cache is cleared when it has more blocks or functions than this.
const MAX_CACHED: usize = 20_000;

/// Both maps are keyed by a module's index and an address in that module.
#[derive(Default)]
pub struct BlockCache {
    functions: FxHashMap<(u32, u64), FunctionLayout>,
    decoded: FxHashMap<(u32, u64), BasicBlock>,
}

impl BlockCache {
    /// Returns the block that contains the instruction at a file offset, the instruction's position
    /// in that block, and the function's [`FunctionLayout::pointers`].
    pub fn around(
        &mut self,
        index: u32,
        module: &LoadedModule,
        offset: u64,
    ) -> Option<(&BasicBlock, usize, RegisterSet)> {
        if self.decoded.len().max(self.functions.len()) > MAX_CACHED {
            *self = Self::default();
        }
        let file = module.file.as_ref()?;
        let elf = &file.elf;
        let read = |start: u64, end: u64| elf.code(start, end - start).unwrap_or_default();
        let vaddr = Segment::vaddr_of(&elf.segments, offset)?;
        let function = file.unwind_table().function(vaddr)?;
        if function.end.checked_sub(function.start)? > MAX_FUNCTION_BYTES {
            return None;
        }
        let FunctionLayout { starts, pointers } = (self.functions.entry((index, function.start)))
            .or_insert_with(|| function_layout(&read(function.start, function.end)));
        let after = starts.partition_point(|&start| u64::from(start) <= vaddr - function.start);
        let address_of = |at: usize| Some(function.start + u64::from(*starts.get(at)?));
        let (start, end) = (address_of(after.checked_sub(1)?)?, address_of(after)?);
        let block = (self.decoded.entry((index, start)))
            .or_insert_with(|| BasicBlock::decode(&read(start, end)));
        Some((block, block.position_of(vaddr - start)?, *pointers))
    }
}
