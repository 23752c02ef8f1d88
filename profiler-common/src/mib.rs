//! LLVM's MemInfoBlock: the statistics of one allocation context, and how they add up.

/// How LLVM stores a field.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Width {
    U32,
    U64,
}

impl Width {
    pub const fn bytes(self) -> usize {
        match self {
            Self::U32 => 4,
            Self::U64 => 8,
        }
    }

    /// The largest value that fits. Writers saturate at it.
    pub const fn max(self) -> u64 {
        match self {
            Self::U32 => u32::MAX as u64,
            Self::U64 => u64::MAX,
        }
    }
}

macro_rules! mem_info_block {
    ($($tag:literal $variant:ident $field:ident: $width:ident,)*) => {
        /// The statistics of one context. Every field is 64 bits wide here; see [`Field::width`].
        ///
        /// Times are milliseconds. Totals are sums of per-block values, not ratios of sums.
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
        pub struct MemInfoBlock {
            $(pub $field: u64,)*
        }

        /// A field of [`MemInfoBlock`]. The discriminant is its tag in an indexed profile's schema.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum Field {
            $($variant = $tag,)*
        }

        impl Field {
            /// In the order of the tags, which is also the order in a raw profile.
            pub const ALL: &[Self] = &[$(Self::$variant,)*];

            pub const fn width(self) -> Width {
                match self {
                    $(Self::$variant => Width::$width,)*
                }
            }

            /// The name that `llvm-profdata show` prints.
            pub const fn name(self) -> &'static str {
                match self {
                    $(Self::$variant => stringify!($variant),)*
                }
            }
        }

        impl MemInfoBlock {
            pub const fn get(&self, field: Field) -> u64 {
                match field {
                    $(Field::$variant => self.$field,)*
                }
            }

            pub const fn set(&mut self, field: Field, value: u64) {
                match field {
                    $(Field::$variant => self.$field = value,)*
                }
            }
        }
    };
}

// Tags 26 and 27 describe the access histogram, which is kept beside the block.
mem_info_block! {
    1 AllocCount alloc_count: U32,
    2 TotalAccessCount total_access_count: U64,
    3 MinAccessCount min_access_count: U64,
    4 MaxAccessCount max_access_count: U64,
    5 TotalSize total_size: U64,
    6 MinSize min_size: U32,
    7 MaxSize max_size: U32,
    8 AllocTimestamp alloc_timestamp: U32,
    9 DeallocTimestamp dealloc_timestamp: U32,
    10 TotalLifetime total_lifetime: U64,
    11 MinLifetime min_lifetime: U32,
    12 MaxLifetime max_lifetime: U32,
    13 AllocCpuId alloc_cpu_id: U32,
    14 DeallocCpuId dealloc_cpu_id: U32,
    15 NumMigratedCpu num_migrated_cpu: U32,
    16 NumLifetimeOverlaps num_lifetime_overlaps: U32,
    17 NumSameAllocCpu num_same_alloc_cpu: U32,
    18 NumSameDeallocCpu num_same_dealloc_cpu: U32,
    19 DataTypeId data_type_id: U64,
    20 TotalAccessDensity total_access_density: U64,
    21 MinAccessDensity min_access_density: U32,
    22 MaxAccessDensity max_access_density: U32,
    23 TotalLifetimeAccessDensity total_lifetime_access_density: U64,
    24 MinLifetimeAccessDensity min_lifetime_access_density: U32,
    25 MaxLifetimeAccessDensity max_lifetime_access_density: U32,
}

/// The life of one block, from allocation to free.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct BlockLife {
    pub size: u64,
    pub accesses: u64,
    pub alloc_ms: u64,
    pub dealloc_ms: u64,
    pub alloc_cpu: u32,
    pub dealloc_cpu: u32,
}

impl MemInfoBlock {
    /// The statistics of a single block.
    #[inline(always)]
    pub fn of_block(block: BlockLife) -> Self {
        let lifetime = block.dealloc_ms.saturating_sub(block.alloc_ms);
        // Most blocks have no sampled access, and are spared the divisions.
        let ratio = |value: u64, by: u64| if value == 0 { 0 } else { value / by.max(1) };
        let density = ratio(block.accesses.saturating_mul(100), block.size);
        let lifetime_density = ratio(density.saturating_mul(1000), lifetime);
        Self {
            alloc_count: 1,
            total_access_count: block.accesses,
            min_access_count: block.accesses,
            max_access_count: block.accesses,
            total_size: block.size,
            min_size: block.size,
            max_size: block.size,
            alloc_timestamp: block.alloc_ms,
            dealloc_timestamp: block.dealloc_ms,
            total_lifetime: lifetime,
            min_lifetime: lifetime,
            max_lifetime: lifetime,
            alloc_cpu_id: block.alloc_cpu.into(),
            dealloc_cpu_id: block.dealloc_cpu.into(),
            num_migrated_cpu: (block.alloc_cpu != block.dealloc_cpu).into(),
            total_access_density: density,
            min_access_density: density,
            max_access_density: density,
            total_lifetime_access_density: lifetime_density,
            min_lifetime_access_density: lifetime_density,
            max_lifetime_access_density: lifetime_density,
            ..Self::default()
        }
    }

    /// Adds a later block's statistics by LLVM's rules, but saturating where LLVM wraps.
    ///
    /// As in LLVM, the four `num_*` counters of `later` are discarded. An empty block is neutral.
    #[inline(always)]
    pub fn merge(&mut self, later: &Self) {
        if later.alloc_count == 0 && *later == Self::default() {
            return;
        }
        if self.alloc_count == 0 && *self == Self::default() {
            *self = *later;
            return;
        }
        macro_rules! total_min_max {
            ($($total:ident $min:ident $max:ident,)*) => {$(
                self.$total = self.$total.saturating_add(later.$total);
                self.$min = self.$min.min(later.$min);
                self.$max = self.$max.max(later.$max);
            )*};
        }
        total_min_max! {
            total_access_count min_access_count max_access_count,
            total_size min_size max_size,
            total_lifetime min_lifetime max_lifetime,
            total_access_density min_access_density max_access_density,
            total_lifetime_access_density min_lifetime_access_density max_lifetime_access_density,
        }
        self.alloc_count = self.alloc_count.saturating_add(later.alloc_count);

        let count = |counter: &mut u64, hit: bool| *counter = counter.saturating_add(hit.into());
        count(&mut self.num_lifetime_overlaps, later.alloc_timestamp < self.dealloc_timestamp);
        count(&mut self.num_same_alloc_cpu, later.alloc_cpu_id == self.alloc_cpu_id);
        count(&mut self.num_same_dealloc_cpu, later.dealloc_cpu_id == self.dealloc_cpu_id);
        self.alloc_timestamp = later.alloc_timestamp;
        self.dealloc_timestamp = later.dealloc_timestamp;
        self.alloc_cpu_id = later.alloc_cpu_id;
        self.dealloc_cpu_id = later.dealloc_cpu_id;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn block(size: u64, accesses: u64, ms: [u64; 2], cpus: [u32; 2]) -> MemInfoBlock {
        let ([alloc_ms, dealloc_ms], [alloc_cpu, dealloc_cpu]) = (ms, cpus);
        MemInfoBlock::of_block(BlockLife {
            size,
            accesses,
            alloc_ms,
            dealloc_ms,
            alloc_cpu,
            dealloc_cpu,
        })
    }

    fn merged(mut earlier: MemInfoBlock, later: MemInfoBlock) -> MemInfoBlock {
        earlier.merge(&later);
        earlier
    }

    #[test]
    fn fields_have_llvms_tags_and_offsets() {
        assert!(Field::ALL.iter().map(|&field| field as u8).eq(1..=25));
        let ends = Field::ALL.iter().scan(0, |end, field| {
            *end += field.width().bytes();
            Some(*end)
        });
        assert!(ends.eq([
            4, 12, 20, 28, 36, 40, 44, 48, 52, 60, 64, 68, 72, 76, 80, 84, 88, 92, 100, 108, 112,
            116, 124, 128, 132
        ]));
    }

    #[test]
    fn each_field_has_a_place_of_its_own() {
        let mut mib = MemInfoBlock::default();
        Field::ALL.iter().for_each(|&field| mib.set(field, field as u64));
        assert!(Field::ALL.iter().map(|&field| mib.get(field)).eq(1..=25));
        assert_eq!((mib.total_size, Field::TotalSize.name()), (5, "TotalSize"));
    }

    #[test]
    fn densities_of_a_block_use_integer_division() {
        let mib = block(1011, 1000, [10, 262], [1, 2]);
        assert_eq!((mib.alloc_count, mib.total_lifetime, mib.num_migrated_cpu), (1, 252, 1));
        assert_eq!((mib.total_access_density, mib.total_lifetime_access_density), (98, 388));
    }

    #[test]
    fn a_block_without_size_or_lifetime_divides_by_one() {
        let mib = block(0, 3, [9, 5], [1, 1]);
        assert_eq!((mib.total_lifetime, mib.num_migrated_cpu), (0, 0));
        assert_eq!((mib.total_access_density, mib.total_lifetime_access_density), (300, 300_000));
    }

    #[test]
    fn merging_follows_llvms_rule_for_every_field() {
        let earlier = MemInfoBlock { data_type_id: 7, ..block(100, 10, [0, 1000], [1, 2]) };
        let later = MemInfoBlock { data_type_id: 8, ..block(50, 40, [900, 1400], [1, 3]) };
        let expected = MemInfoBlock {
            alloc_count: 2,
            total_access_count: 50,
            min_access_count: 10,
            max_access_count: 40,
            total_size: 150,
            min_size: 50,
            max_size: 100,
            alloc_timestamp: 900,
            dealloc_timestamp: 1400,
            total_lifetime: 1500,
            min_lifetime: 500,
            max_lifetime: 1000,
            alloc_cpu_id: 1,
            dealloc_cpu_id: 3,
            num_migrated_cpu: 1,
            num_lifetime_overlaps: 1,
            num_same_alloc_cpu: 1,
            num_same_dealloc_cpu: 0,
            data_type_id: 7,
            total_access_density: 90,
            min_access_density: 10,
            max_access_density: 80,
            total_lifetime_access_density: 170,
            min_lifetime_access_density: 10,
            max_lifetime_access_density: 160,
        };
        assert_eq!(merged(earlier, later), expected);
    }

    #[test]
    fn the_counters_of_the_later_block_are_discarded() {
        let later = MemInfoBlock {
            num_lifetime_overlaps: 9,
            num_same_alloc_cpu: 9,
            num_same_dealloc_cpu: 9,
            ..block(8, 0, [5, 6], [2, 1])
        };
        let sum = merged(block(8, 0, [0, 5], [1, 1]), later);
        assert_eq!((sum.num_migrated_cpu, sum.num_lifetime_overlaps), (0, 0));
        assert_eq!((sum.num_same_alloc_cpu, sum.num_same_dealloc_cpu), (0, 1));
    }

    #[test]
    fn an_empty_block_is_neutral_on_both_sides() {
        let mib = block(100, 10, [5, 1000], [0, 0]);
        assert_eq!(merged(mib, MemInfoBlock::default()), mib);
        assert_eq!(merged(MemInfoBlock::default(), mib), mib);
    }

    #[test]
    fn sums_saturate() {
        let mut full = MemInfoBlock::default();
        Field::ALL.iter().for_each(|&field| full.set(field, u64::MAX));
        assert_eq!(merged(full, full), full);
        assert_eq!(block(1, u64::MAX, [0, 1], [0, 0]).total_lifetime_access_density, u64::MAX);
    }
}
