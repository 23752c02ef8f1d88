//! Spearman's rank correlation.

/// Equal values share their mean rank. If one side is constant, the correlation is 0.
pub fn correlation(points: impl Iterator<Item = (f64, f64)>) -> f64 {
    let (xs, ys): (Vec<_>, Vec<_>) = points.unzip();
    let (xs, ys) = (centred_ranks(&xs), centred_ranks(&ys));
    let dot = |a: &[f64], b: &[f64]| a.iter().zip(b).map(|(a, b)| a * b).sum::<f64>();
    let spread = (dot(&xs, &xs) * dot(&ys, &ys)).sqrt();
    if spread == 0.0 { 0.0 } else { dot(&xs, &ys) / spread }
}

fn centred_ranks(values: &[f64]) -> Vec<f64> {
    let mut sorted = values.to_vec();
    sorted.sort_by(f64::total_cmp);
    let rank = |value: &f64| {
        let below = sorted.partition_point(|other| other < value);
        let above = sorted.len() - sorted.partition_point(|other| other <= value);
        (below as f64 - above as f64) / 2.0
    };
    values.iter().map(rank).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn against_rising(values: [f64; 4]) -> f64 {
        correlation([1.0, 2.0, 3.0, 4.0].into_iter().zip(values))
    }

    #[test]
    fn only_the_order_counts() {
        assert_eq!(against_rising([1.0, 10.0, 11.0, 1e9]), 1.0);
        assert_eq!(against_rising([9.0, 3.0, 2.0, 0.0]), -1.0);
        assert_eq!(against_rising([1.0, 3.0, 2.0, 4.0]), 0.8);
    }

    #[test]
    fn ties_earn_no_credit() {
        assert_eq!(against_rising([0.0; 4]), 0.0);
        assert!((against_rising([0.0, 0.0, 0.0, 5.0]) - 0.6_f64.sqrt()).abs() < 1e-12);
    }
}
