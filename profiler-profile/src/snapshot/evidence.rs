//! What ticks (timer samples of a thread's registers) have shown of a context's accesses.
//!
//! The evidence is kept as sums, so that it adds up over time and over processes.

/// The assumed rate, in accesses per second, of a thread that does nothing but access a block. A
/// tick that was missed is assumed to stand for accesses at this rate.
pub const FULL_RATE: f64 = 1e10;

/// Fewer ticks in the kernel may be strays, and count only toward the bound.
const KERNEL_VETO_TICKS: u64 = 3;

/// This is also the stored form, so a tag is never reused.
#[derive(Clone, Copy, PartialEq, prost::Message, serde::Serialize)]
pub struct Evidence {
    /// Blocks that were followed from their start, with ticks on.
    #[prost(uint64, tag = "1")]
    pub watched_blocks: u64,
    /// Blocks that lived while ticks were off, or whose free was missed.
    #[prost(uint64, tag = "2")]
    pub unwatched_blocks: u64,
    /// The sum, over the watched blocks, of size times lifetime.
    #[prost(double, tag = "3")]
    pub byte_seconds: f64,
    /// The sum, over the watched blocks, of 1 / (size times lifetime).
    #[prost(double, tag = "4")]
    pub inverse_byte_seconds: f64,
    /// The lowest rate at which any block was watched.
    #[prost(uint32, tag = "5")]
    pub tick_hz: u32,
    /// Ticks that pointed into a block in any way, once for each block.
    #[prost(uint64, tag = "6")]
    pub ticks: u64,
    /// The ticks that showed an access by an instruction's operand.
    #[prost(uint64, tag = "7")]
    pub operand_ticks: u64,
    /// The ticks that were inside a system call.
    #[prost(uint64, tag = "8")]
    pub kernel_ticks: u64,
    /// An upper bound on the seconds of access at [`FULL_RATE`] that the ticks stand for.
    #[prost(double, tag = "9")]
    pub busy_s: f64,
    /// `busy_s`, with each block's share divided by its size times its lifetime.
    #[prost(double, tag = "10")]
    pub busy_per_byte_second: f64,
    /// The process's CPU time that no tick saw, and that may have gone to any block.
    #[prost(double, tag = "11")]
    pub unseen_s: f64,
}

impl Evidence {
    /// A block's size times its lifetime. Both have a minimum, so it is never 0.
    #[inline]
    pub fn byte_seconds_of(size: u64, lifetime_us: u64) -> f64 {
        size.max(1) as f64 * lifetime_us.max(1000) as f64 * 1e-6
    }

    /// Adds a block.
    #[inline]
    pub fn watch(&mut self, size: u64, lifetime_us: u64, tick_hz: u32) {
        if tick_hz == 0 {
            self.unwatched_blocks += 1;
        } else {
            let byte_seconds = Self::byte_seconds_of(size, lifetime_us);
            self.watched_blocks += 1;
            self.byte_seconds += byte_seconds;
            self.inverse_byte_seconds += byte_seconds.recip();
            self.note_rate(tick_hz);
        }
    }

    fn note_rate(&mut self, hz: u32) {
        if self.tick_hz == 0 || (1..self.tick_hz).contains(&hz) {
            self.tick_hz = hz;
        }
    }

    pub fn add(&mut self, other: &Self) {
        self.watched_blocks = self.watched_blocks.saturating_add(other.watched_blocks);
        self.unwatched_blocks = self.unwatched_blocks.saturating_add(other.unwatched_blocks);
        self.byte_seconds += other.byte_seconds;
        self.inverse_byte_seconds += other.inverse_byte_seconds;
        self.note_rate(other.tick_hz);
        self.ticks = self.ticks.saturating_add(other.ticks);
        self.operand_ticks = self.operand_ticks.saturating_add(other.operand_ticks);
        self.kernel_ticks = self.kernel_ticks.saturating_add(other.kernel_ticks);
        self.busy_s += other.busy_s;
        self.busy_per_byte_second += other.busy_per_byte_second;
        self.unseen_s += other.unseen_s;
    }

    /// A device may then access the blocks too, which no tick would show.
    pub(crate) fn is_used_by_kernel(&self) -> bool {
        self.kernel_ticks >= KERNEL_VETO_TICKS
    }

    pub(crate) fn is_measured(&self) -> bool {
        self.watched_blocks > 0 && self.tick_hz > 0
    }

    /// The most accesses per byte per second that the blocks can have had, with 95% confidence.
    ///
    /// It bounds both the density of all the bytes together and LLVM's measure, the mean over the
    /// blocks, in which one small, short-lived block can outweigh the rest.
    pub(crate) fn density_bound(&self) -> Option<f64> {
        self.is_measured().then(|| {
            let (hz, blocks) = (f64::from(self.tick_hz), self.watched_blocks as f64);
            let missed_s = poisson_limit(self.busy_s * hz) / hz - self.busy_s + self.unseen_s;
            let together = (self.busy_s + missed_s) / self.byte_seconds;
            let each = self.busy_per_byte_second + missed_s / blocks * self.inverse_byte_seconds;
            FULL_RATE * together.max(each / blocks)
        })
    }
}

/// The one-sided 95% upper limit of a Poisson mean, given `count` events. It uses the
/// Wilson-Hilferty approximation, scaled up so that it is not below the exact value for no events.
fn poisson_limit(count: f64) -> f64 {
    let n = count + 1.0;
    1.01 * n * (1.0 - 1.0 / (9.0 * n) + 1.645 / (3.0 * n.sqrt())).powi(3)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_limit_is_never_below_the_exact_one() {
        for (count, exact) in [(0.0, 2.996), (1.0, 4.744), (10.0, 16.962), (100.0, 118.079)] {
            assert!((1.0..1.02).contains(&(poisson_limit(count) / exact)), "{count}");
        }
    }

    #[test]
    fn a_second_process_halves_the_bound_and_a_short_lived_block_raises_it() {
        let mut evidence = Evidence::default();
        evidence.watch(600_000, 200_000_000, 5000);
        let alone = evidence.density_bound().unwrap();
        assert!((alone - 0.05).abs() < 0.0005, "{alone}");
        evidence.add(&evidence.clone());
        assert!((evidence.density_bound().unwrap() * 2.0 - alone).abs() < 1e-9);
        evidence.watch(16, 10, 5000);
        assert!(evidence.density_bound().unwrap() > 1000.0);
    }
}
