//! One-sided 95% limits of a share that was seen in some trials, by Wilson's score interval.

const Z: f64 = 1.645;

pub fn lower_limit(share: f64, trials: f64) -> f64 {
    let k = Z * Z / trials;
    let limit = (share + k / 2.0 - (k * share * (1.0 - share) + k * k / 4.0).sqrt()) / (1.0 + k);
    // Without trials it is NaN, which this turns into 0.
    limit.max(0.0)
}

pub fn upper_limit(share: f64, trials: f64) -> f64 {
    1.0 - lower_limit(1.0 - share, trials)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_limits_are_wilsons() {
        assert!((lower_limit(0.5, 100.0) - 0.4188).abs() < 1e-4);
        assert!((upper_limit(0.0, 25.0) - 0.0977).abs() < 1e-4);
        assert_eq!((lower_limit(1.0, 0.0), upper_limit(0.0, 0.0)), (0.0, 1.0));
        assert_eq!(lower_limit(0.25, f64::INFINITY), 0.25);
    }
}
