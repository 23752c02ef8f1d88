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

    pub fn median(&self) -> f64 {
        let count = self.sorted.len();
        self.sorted[(count - 1) / 2].midpoint(self.sorted[count / 2])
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

#[cfg(test)]
mod tests {
    use super::*;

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
