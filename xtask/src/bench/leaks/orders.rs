//! The requests that the services get. `fixtures/leaks/order.h` describes them.

use std::fmt::Write;

use crate::random::Random;

pub const PER_SECOND: usize = 1000;

const MIN_ITEMS: usize = 4;
const MAX_ITEMS: usize = 12;
/// Sizes are uniform on a logarithmic scale.
const MIN_BYTES: f64 = 64.0;
const MAX_BYTES: f64 = 8192.0;
/// As many as the cache of profiles holds. Each visitor evicts one of them.
const REGULARS: usize = 4096;
const VISITORS: usize = 1_000_000;
const VISITOR_SHARE: f64 = 0.02;

pub struct Orders {
    random: Random,
    damaged_share: f64,
}

impl Orders {
    /// Paced, they make a service leak `leak_rate` bytes a second.
    pub fn new(seed: u64, leak_rate: f64) -> Self {
        let mean_bytes = (MAX_BYTES - MIN_BYTES) / (MAX_BYTES / MIN_BYTES).ln();
        let items_per_second = (PER_SECOND * (MIN_ITEMS + MAX_ITEMS) / 2) as f64;
        let damaged_share = leak_rate / (items_per_second * mean_bytes);
        Self { random: Random::seeded(seed), damaged_share }
    }

    pub fn write_next(&mut self, separator: char, text: &mut String) {
        let random = &mut self.random;
        let user = if random.share() < VISITOR_SHARE {
            REGULARS + random.below(VISITORS)
        } else {
            (random.share().powi(2) * REGULARS as f64) as usize
        };
        let _ = write!(text, "{user}");
        for _ in 0..MIN_ITEMS + random.below(MAX_ITEMS - MIN_ITEMS + 1) {
            let size = (MIN_BYTES * (MAX_BYTES / MIN_BYTES).powf(random.share())) as i32;
            let is_damaged = random.share() < self.damaged_share;
            let _ = write!(text, "{separator}{}", if is_damaged { -size } else { size });
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_damaged_items_add_up_to_the_leak_rate() {
        for rate in [0.0, 100e3, 1e6] {
            let (mut orders, mut text) = (Orders::new(1, rate), String::new());
            for _ in 0..100 * PER_SECOND {
                orders.write_next(' ', &mut text);
                text.push(' ');
            }
            let damaged = text.split(' ').filter_map(|it| it.strip_prefix('-'));
            let bytes: f64 = damaged.map(|it| it.parse::<f64>().unwrap()).sum();
            assert!((bytes / 100.0 - rate).abs() <= 0.05 * rate, "{bytes} at {rate}");
        }
    }
}
