//! Which cells of the matrix to run.

use anyhow::{Result, ensure};
use clap::ValueEnum;

use super::mode::{Links, Mode, Profiling};
use super::program::Workload;

/// These cells cover every program, and every combination of mode and kind of link.
const QUICK: [(&str, Mode, Links); 21] = [
    ("cgo", Mode::Exact, Links::Perf),
    ("cgo", Mode::Governed, Links::Multi),
    ("cpython", Mode::Exact, Links::Session),
    ("googletest", Mode::Exact, Links::Session),
    ("googletest", Mode::Shim, Links::Perf),
    ("javac", Mode::Exact, Links::Session),
    ("javac", Mode::InProcess, Links::Session),
    ("libstdcxx", Mode::Exact, Links::Session),
    ("libstdcxx", Mode::InProcess, Links::Session),
    ("libstdcxx", Mode::Pages, Links::Session),
    ("libstdcxx", Mode::Shim, Links::Multi),
    ("libstdcxx-jemalloc", Mode::Exact, Links::Session),
    ("nginx", Mode::Exact, Links::Multi),
    ("nginx", Mode::Governed, Links::Session),
    ("nginx", Mode::InProcess, Links::Session),
    ("node", Mode::Shim, Links::Session),
    ("postgresql", Mode::Governed, Links::Session),
    ("redis", Mode::Governed, Links::Perf),
    ("redis", Mode::Insert, Links::Session),
    ("redis", Mode::Pages, Links::Session),
    ("redis", Mode::Shim, Links::Multi),
];

#[derive(clap::Args)]
pub struct Selection {
    /// Only these programs of fixtures/differential/programs [default: all]
    programs: Vec<String>,
    /// Only these modes [default: all]
    #[arg(long, value_delimiter = ',')]
    modes: Vec<Mode>,
    /// Only these kinds of link [default: all]
    #[arg(long, value_delimiter = ',')]
    links: Vec<Links>,
    /// Only the few cells that CI runs, with small workloads
    #[arg(long)]
    quick: bool,
}

pub struct Plan {
    pub program: String,
    pub cells: Vec<(Profiling, Workload)>,
}

impl Selection {
    pub fn plans(&self, known: &[String]) -> Result<Vec<Plan>> {
        for name in self.programs.iter().map(String::as_str).chain(QUICK.map(|(name, ..)| name)) {
            let is_known = known.iter().any(|it| it == name);
            ensure!(is_known, "there is no program `{name}`, only {}", known.join(", "));
        }
        let plans: Vec<Plan> = (chosen(&self.programs, known))
            .map(|program| Plan { program: program.clone(), cells: self.cells(program) })
            .filter(|plan| !plan.cells.is_empty())
            .collect();
        ensure!(!plans.is_empty(), "--quick has no such cell");
        Ok(plans)
    }

    fn cells(&self, program: &str) -> Vec<(Profiling, Workload)> {
        let mut cells = Vec::new();
        for &mode in chosen(&self.modes, Mode::value_variants()) {
            for &links in chosen(&self.links, Links::value_variants()) {
                // Removing a process's perf links takes seconds.
                let is_small = self.quick || links == Links::Perf;
                let workload = if is_small { Workload::Small } else { Workload::Full };
                if mode.is_run_with(links)
                    && (!self.quick || QUICK.contains(&(program, mode, links)))
                {
                    cells.push((Profiling { mode, links }, workload));
                }
            }
        }
        cells
    }
}

fn chosen<'a, T: PartialEq>(given: &'a [T], all: &'a [T]) -> impl Iterator<Item = &'a T> {
    all.iter().filter(|it| given.is_empty() || given.contains(it))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_quick_run_has_every_mode_with_every_kind_of_link() {
        for &mode in Mode::value_variants() {
            for &links in Links::value_variants() {
                let is_there = QUICK.iter().any(|cell| (cell.1, cell.2) == (mode, links));
                assert_eq!(is_there, mode.is_run_with(links), "{mode} with {links} links");
            }
        }
    }
}
