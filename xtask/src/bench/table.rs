//! Markdown tables, and figures beside their targets.

use std::fmt;

pub struct Table<const COLUMNS: usize> {
    head: [&'static str; COLUMNS],
    rows: Vec<[String; COLUMNS]>,
}

impl<const COLUMNS: usize> Table<COLUMNS> {
    pub fn new(head: [&'static str; COLUMNS]) -> Self {
        Self { head, rows: Vec::new() }
    }

    pub fn row(&mut self, cells: [&dyn fmt::Display; COLUMNS]) {
        self.rows.push(cells.map(ToString::to_string));
    }
}

impl<const COLUMNS: usize> fmt::Display for Table<COLUMNS> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "\n| {} |\n|{}", self.head.join(" | "), "---|".repeat(COLUMNS))?;
        self.rows.iter().try_for_each(|row| write!(f, "\n| {} |", row.join(" | ")))
    }
}

#[derive(Clone, Copy)]
pub enum Target {
    AtMost(f64),
    AtLeast(f64),
}

/// A table of figures that have a target.
pub struct Scorecard(Table<4>);

impl Scorecard {
    pub fn new() -> Self {
        Self(Table::new(["Figure", "Measured", "Target", "Met"]))
    }

    pub fn judge(&mut self, figure: &str, measured: f64, decimals: usize, target: Target) {
        let (target, met) = match target {
            Target::AtMost(limit) => (format!("at most {limit}"), measured <= limit),
            Target::AtLeast(limit) => (format!("at least {limit}"), measured >= limit),
        };
        self.record(figure, &format!("{measured:.decimals$}"), &target, met);
    }

    /// For a target that is more than one limit.
    pub fn record(&mut self, figure: &str, measured: &str, target: &str, met: bool) {
        self.0.row([&figure, &measured, &target, &if met { "yes" } else { "**no**" }]);
    }
}

impl fmt::Display for Scorecard {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.0.fmt(f)
    }
}
