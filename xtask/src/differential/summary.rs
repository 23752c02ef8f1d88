//! The table of all cells, and below it what memprofd left out and what went wrong.

use std::collections::BTreeMap;
use std::fmt;

use anyhow::{Error, Result};

use super::cell::Outcome;
use super::evidence::Evidence;
use super::mode::Profiling;
use super::results::Results;
use crate::bench::table::Table;

const MAX_LINES_OF_A_DIFF: usize = 60;

pub struct Summary {
    table: Table<8>,
    remarks: Vec<String>,
    failures: Vec<String>,
}

impl Summary {
    pub fn new() -> Self {
        let table = Table::new([
            "Program",
            "Mode",
            "Links",
            "Each copy ran",
            "Processes",
            "Events",
            "Allocations",
            "Difference",
        ]);
        Self { table, remarks: Vec::new(), failures: Vec::new() }
    }

    pub fn failures(&self) -> usize {
        self.failures.len()
    }

    /// Returns whether the cell has passed.
    pub fn add(
        &mut self,
        program: &str,
        Profiling { mode, links }: Profiling,
        alone: &Results,
        outcome: Result<Outcome>,
    ) -> bool {
        let name = format!("{program}, {mode}, {links}");
        let compared = outcome.and_then(|it| Ok((alone.difference(&it.results)?, it)));
        let (difference, Outcome { results, evidence }) = match compared {
            Ok(compared) => compared,
            Err(error) => {
                self.table.row([&program, &mode, &links, &"", &"", &"", &"", &"**run failed**"]);
                self.fail(&name, &format!("{error:#}"));
                return false;
            }
        };
        let Evidence { processes, allocations, is_exact, events, remarks, gaps } = evidence;
        let verdict = match (&difference, gaps.is_empty()) {
            (Some(_), _) => "**yes**",
            (None, false) => "**not profiled**",
            (None, true) => "none",
        };
        let events = events.map_or("-".into(), |count| count.to_string());
        let allocations = format!("{}{allocations}", if is_exact { "" } else { "~" });
        let work = results.work();
        self.table.row([
            &program,
            &mode,
            &links,
            &work,
            &processes,
            &events,
            &allocations,
            &verdict,
        ]);
        self.add_remarks(&name, remarks);

        let faults: Vec<String> = difference.map(shortened).into_iter().chain(gaps).collect();
        if !faults.is_empty() {
            self.fail(&name, &faults.join("\n"));
        }
        faults.is_empty()
    }

    /// Records a program that cannot be built, or that fails without memprofd.
    pub fn add_broken(&mut self, program: &str, error: &Error) {
        self.table.row([&program, &"alone", &"", &"", &"", &"", &"", &"**run failed**"]);
        self.fail(program, &format!("{error:#}"));
    }

    fn add_remarks(&mut self, name: &str, remarks: Vec<String>) {
        let mut counts = BTreeMap::<String, usize>::new();
        remarks.iter().for_each(|remark| *counts.entry(without_pid(remark)).or_default() += 1);
        self.remarks.extend(counts.into_iter().map(|(remark, count)| match count {
            1 => format!("- {name}: {remark}"),
            _ => format!("- {name}: {remark} ({count} times)"),
        }));
    }

    fn fail(&mut self, name: &str, details: &str) {
        eprintln!("{name}: FAILED");
        self.failures.push(format!("{name} failed:\n\n```diff\n{details}\n```"));
    }
}

impl fmt::Display for Summary {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}\n\n", self.table)?;
        match self.remarks.is_empty() {
            true => write!(f, "memprofd named no process that it left unprobed.")?,
            false => {
                write!(f, "What memprofd left out or warned of:\n\n{}", self.remarks.join("\n"))?
            }
        }
        self.failures.iter().try_for_each(|failure| write!(f, "\n\n{failure}"))
    }
}

/// Lets the same remark about many processes be reported once.
fn without_pid(remark: &str) -> String {
    let mut words: Vec<&str> = remark.split(' ').collect();
    for index in 1..words.len() {
        if words[index - 1] == "process" && words[index].parse::<u32>().is_ok() {
            words[index] = "N";
        }
    }
    words.join(" ")
}

/// A program that dies early loses every line, so the added lines are the most informative.
fn shortened(diff: String) -> String {
    let (mut removed, mut added, mut omitted) = (0, 0, 0);
    let mut lines = Vec::new();
    for line in diff.lines().filter(|line| !line.starts_with("@@")) {
        let count = if line.starts_with('-') { &mut removed } else { &mut added };
        *count += 1;
        match *count <= MAX_LINES_OF_A_DIFF / 2 {
            true => lines.push(line.to_owned()),
            false => omitted += 1,
        }
    }
    lines.extend((omitted > 0).then(|| format!("and {omitted} more lines")));
    lines.join("\n")
}
