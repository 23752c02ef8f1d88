//! Adds up raw profiles whose files were loaded at different addresses.

use super::{RawProfile, Segment};

/// A segment whose addresses are already taken moves here, above the addresses of any process.
const SPARE_ADDRESSES: u64 = 1 << 62;

impl RawProfile {
    /// Adds the contexts of `other`, moving each PC to this profile's segment for the same file.
    pub fn merge(&mut self, other: &Self) {
        let mut moves: Vec<_> =
            other.segments.iter().map(|segment| (segment, self.start_for(segment))).collect();
        moves.sort_by_key(|(segment, _)| segment.start);
        let moved = |&pc: &u64| {
            let below = moves[..moves.partition_point(|(segment, _)| segment.start < pc)].last();
            let inside = below.filter(|(segment, _)| pc <= segment.end);
            inside.map_or(pc, |(segment, start)| start.wrapping_add(pc - segment.start))
        };
        let pcs: Vec<u32> = other.pcs.iter().map(|pc| self.intern(moved(pc))).collect();
        let mut stack = Vec::new();
        for context in other.contexts() {
            stack.clear();
            stack.extend(context.stack.iter().map(|&index| pcs[index as usize]));
            self.add_interned(&stack, context.mib, context.histogram);
        }
        self.dropped += other.dropped;
    }

    /// The start of the segment that holds the same code, which is added if there is none.
    fn start_for(&mut self, segment: &Segment) -> u64 {
        if let Some(known) = self.segments.iter().find(|known| known.is_same_code(segment)) {
            return known.start;
        }
        let overlaps = |known: &Segment| known.start < segment.end && segment.start < known.end;
        let mut shift = 0;
        if self.segments.iter().any(overlaps) {
            let ends = self.segments.iter().map(|known| known.end);
            let free = ends.fold(SPARE_ADDRESSES, u64::max).saturating_add(0x1000);
            // Move by whole pages, since LLVM may check the alignment.
            shift = free.wrapping_sub(segment.start) & !0xfff;
        }
        let [start, end, offset] =
            [segment.start, segment.end, segment.offset].map(|it| it.wrapping_add(shift));
        self.segments.push(Segment { start, end, offset, build_id: segment.build_id.clone() });
        start
    }
}

impl Segment {
    /// Segments without a build id are compared by their position and size in the file.
    fn is_same_code(&self, other: &Self) -> bool {
        let in_file =
            |it: &Self| (it.start.wrapping_sub(it.offset), it.end.wrapping_sub(it.offset));
        self.build_id == other.build_id && in_file(self) == in_file(other)
    }
}
