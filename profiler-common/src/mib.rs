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
    pub fn of_block(block: BlockLife) -> Self {
        let lifetime = block.dealloc_ms.saturating_sub(block.alloc_ms);
        let density = block.accesses.saturating_mul(100) / block.size.max(1);
        let lifetime_density = density.saturating_mul(1000) / lifetime.max(1);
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
    pub fn merge(&mut self, later: &Self) {
        if *later == Self::default() {
            return;
        }
        if *self == Self::default() {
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
