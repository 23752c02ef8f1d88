//! `memprofd doctor`: checks whether this host and a program can be profiled, and says what to fix.

mod allocator;
mod clang;
mod container;
mod host;
mod insertion;
mod program;
mod safety;

use std::io::{self, Write};

use profiler_profile::terminal::palette::{ASIDE, BAD, GOOD, HEADING, Palette, WARNING};
use profiler_profile::terminal::wording::escaped;
use serde::Serialize;

pub use host::examine as examine_host;
pub use program::Program;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Verdict {
    Ok,
    /// Profiling works, but shows less or costs more.
    Warning,
    /// Profiling does not work.
    Problem,
}

/// The result of one check. Scripts depend on the field names and on the topics.
#[derive(Debug, Serialize)]
pub struct Finding {
    pub topic: &'static str,
    pub verdict: Verdict,
    pub detail: String,
    /// How to fix it. This is `None` only when the verdict is `Ok`.
    pub cure: Option<String>,
}

impl Finding {
    fn ok(topic: &'static str, detail: impl Into<String>) -> Self {
        Self { topic, verdict: Verdict::Ok, detail: detail.into(), cure: None }
    }

    fn warning(topic: &'static str, detail: impl Into<String>, cure: &str) -> Self {
        Self { verdict: Verdict::Warning, cure: Some(cure.to_owned()), ..Self::ok(topic, detail) }
    }

    fn problem(topic: &'static str, detail: impl Into<String>, cure: &str) -> Self {
        Self { verdict: Verdict::Problem, ..Self::warning(topic, detail, cure) }
    }
}

pub fn write_text(
    title: &str,
    findings: &[Finding],
    palette: Palette,
    out: &mut dyn Write,
) -> io::Result<()> {
    writeln!(out, "{}", palette.paint(HEADING, escaped(title)))?;
    for Finding { topic, verdict, detail, cure } in findings {
        let verdict = match verdict {
            Verdict::Ok => palette.paint(GOOD, "ok     "),
            Verdict::Warning => palette.paint(WARNING, "warning"),
            Verdict::Problem => palette.paint(BAD, "PROBLEM"),
        };
        writeln!(out, "  {verdict}  {topic:<13} {}", escaped(detail))?;
        if let Some(cure) = cure {
            writeln!(out, "{:25}{} {cure}", "", palette.paint(ASIDE, "cure:"))?;
        }
    }
    Ok(())
}
