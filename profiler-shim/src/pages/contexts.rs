//! What the shim remembers of each call stack that it has sampled.

use core::sync::atomic::AtomicU64;
use core::sync::atomic::Ordering::Relaxed;

use crate::poisson;
use crate::samples::{self, Sample};

/// A block that is freed sooner has died young.
const YOUNG_NS: u64 = 10_000_000_000;

/// Each such death halves a context's chance of a placed block, but never to 0, as a context may change.
pub const MAX_YOUNG_DEATHS: u64 = 13;

/// A state has the high half of the stack's hash, the young deaths in a row and the placed blocks.
const HASH: u64 = !0 << 32;
const DEATH: u64 = 1 << 16;

const WAYS: usize = 8;

/// A reader depends on the order of the first two fields.
#[repr(C)]
pub struct Context {
    freed_blocks: AtomicU64,
    freed_life_ms: AtomicU64,
    state: AtomicU64,
}

static CONTEXTS: [Context; 1 << 14] = [const {
    Context {
        freed_blocks: AtomicU64::new(0),
        freed_life_ms: AtomicU64::new(0),
        state: AtomicU64::new(0),
    }
}; 1 << 14];

impl Context {
    /// In a full table, a context without placed blocks makes way.
    pub fn of(sample: Sample) -> Option<&'static Self> {
        let (_, frames) = samples::stack(sample)?;
        let hash = frames.fold(0, |hash, frame| poisson::random(&mut (hash ^ frame as u64)));
        let mut ways =
            (0..WAYS).map(|way| &CONTEXTS[(hash as u32 as usize + way) % CONTEXTS.len()]);
        let is_taken = |context: &Self, spared: u64| {
            let replace = |old: u64| (old & spared == 0).then_some(hash & HASH);
            context.state.try_update(Relaxed, Relaxed, replace).is_ok()
        };
        let known = ways.clone().find(|it| it.state.load(Relaxed) & HASH == hash & HASH);
        // The count of the context that makes way stays, since the new one may have lost its own so.
        (known.or_else(|| ways.clone().find(|it| is_taken(it, u64::MAX)))).or_else(|| {
            ways.find(|it| is_taken(it, DEATH - 1)).inspect(|it| it.freed_life_ms.store(0, Relaxed))
        })
    }

    pub fn placed(&self) -> u64 {
        self.state.load(Relaxed) % DEATH
    }

    pub fn young_deaths(&self) -> u64 {
        (self.state.load(Relaxed) & !HASH) / DEATH
    }

    pub fn note_placed(&self) {
        self.state.fetch_add(1, Relaxed);
    }

    /// `age_ns` is `None` for a block that was not placed after all.
    pub fn note_unplaced(&self, age_ns: Option<u64>) {
        let _always = self.state.try_update(Relaxed, Relaxed, |state| {
            let deaths = match (age_ns, (state & !HASH) / DEATH) {
                (None, deaths) => deaths,
                (Some(..YOUNG_NS), deaths) => (deaths + 1).min(MAX_YOUNG_DEATHS),
                (Some(_), _) => 0,
            };
            Some(state & HASH | (deaths * DEATH) | (state % DEATH).saturating_sub(1))
        });
    }

    pub fn note_freed(&self, blocks: u64, life_ms: u64) {
        self.freed_blocks.fetch_add(blocks, Relaxed);
        self.freed_life_ms.fetch_add(blocks.saturating_mul(life_ms), Relaxed);
    }
}
