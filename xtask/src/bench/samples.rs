//! Repeated measurements of one figure.

#[derive(Default)]
pub struct Samples {
    sorted: Vec<f64>,
}

impl Samples {
    pub fn push(&mut self, value: f64) {
        let index = self.sorted.partition_point(|&other| other < value);
        self.sorted.insert(index, value);
    }

    pub fn count(&self) -> usize {
        self.sorted.len()
    }

    pub fn median(&self) -> f64 {
        let count = self.sorted.len();
        self.sorted[(count - 1) / 2].midpoint(self.sorted[count / 2])
    }

    pub fn mean(&self) -> f64 {
        self.sorted.iter().sum::<f64>() / self.sorted.len() as f64
    }

    /// The least value that `percent` of the values do not exceed.
    pub fn percentile(&self, percent: f64) -> f64 {
        let rank = (self.sorted.len() as f64 * percent / 100.0).ceil() as usize;
        self.sorted[rank.max(1) - 1]
    }

    pub fn most(&self) -> f64 {
        self.sorted[self.sorted.len() - 1]
    }

    /// `median (least-most)`
    pub fn with_spread(&self, decimals: usize) -> String {
        let (median, least, most) = (self.median(), self.sorted[0], self.most());
        format!("{median:.decimals$} ({least:.decimals$}-{most:.decimals$})")
    }
}

impl FromIterator<f64> for Samples {
    fn from_iter<I: IntoIterator<Item = f64>>(values: I) -> Self {
        let mut sorted = Vec::from_iter(values);
        sorted.sort_by(f64::total_cmp);
        Self { sorted }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_percentile_is_one_of_the_values() {
        let samples = Samples::from_iter((1..=200).rev().map(f64::from));
        assert_eq!(
            [0.0, 50.0, 99.0, 99.9].map(|it| samples.percentile(it)),
            [1., 100., 198., 200.]
        );
    }

    #[test]
    fn the_median_is_the_middle_or_between_the_middle_two() {
        let mut samples = Samples::default();
        for value in [9.0, 1.0, 2.0] {
            samples.push(value);
        }
        assert_eq!(samples.with_spread(0), "2 (1-9)");
        samples.push(3.0);
        assert_eq!(samples.with_spread(1), "2.5 (1.0-9.0)");
    }
}
