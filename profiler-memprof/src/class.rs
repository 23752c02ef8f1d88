//! How the compiler sorts contexts into cold, not cold and hot.

use crate::MemInfoBlock;
use crate::wire::mib::with_stored_count;

/// LLVM's default for [`Thresholds::cold_density`], in double precision so that it prints exactly.
pub const COLD_DENSITY: f64 = 0.05;

/// LLVM's default for [`Thresholds::cold_lifetime_secs`].
pub const COLD_LIFETIME_SECS: u32 = 200;

/// The hint that a context earns.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::IntoStaticStr)]
#[strum(serialize_all = "lowercase")]
pub enum Class {
    Cold,
    NotCold,
    Hot,
}

impl Class {
    /// The word in clang's match report and in its `"memprof"` attribute.
    pub fn name(self) -> &'static str {
        self.into()
    }
}

/// The compiler's options. Densities are accesses per byte per second.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Thresholds {
    /// `-memprof-lifetime-access-density-cold-threshold`: a cold context is below it.
    pub cold_density: f32,
    /// `-memprof-ave-lifetime-cold-threshold`: a cold context lives at least this long.
    pub cold_lifetime_secs: u32,
    /// `-memprof-min-ave-lifetime-access-density-hot-threshold`: a hot context is above it.
    pub hot_density: u32,
    /// `-memprof-use-hot-hints`: off by default since LLVM 20, always on in 19.
    pub use_hot_hints: bool,
}

impl Default for Thresholds {
    fn default() -> Self {
        Self {
            cold_density: COLD_DENSITY as f32,
            cold_lifetime_secs: COLD_LIFETIME_SECS,
            hot_density: 1000,
            use_hot_hints: false,
        }
    }
}

impl Thresholds {
    /// The class that the compiler gives to `mib` after reading it from a file.
    pub fn classify(&self, mib: &MemInfoBlock) -> Class {
        let mib = with_stored_count(mib);
        if mib.alloc_count == 0 {
            return Class::NotCold;
        }
        // Single precision, in LLVM's order of operations: its rounding decides the edges.
        let count = mib.alloc_count as f32;
        let density = mib.total_lifetime_access_density as f32 / count / 100.0;
        let lifetime_ms = mib.total_lifetime as f32 / count;
        let cold_lifetime_ms = (u64::from(self.cold_lifetime_secs) * 1000) as f32;
        if density < self.cold_density && lifetime_ms >= cold_lifetime_ms {
            Class::Cold
        } else if self.use_hot_hints && density > self.hot_density as f32 {
            Class::Hot
        } else {
            Class::NotCold
        }
    }
}
