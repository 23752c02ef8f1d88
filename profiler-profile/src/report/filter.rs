//! Which processes and contexts a report covers.

use regex_lite::Regex;

use crate::labels::{self, LabelRule};
use crate::snapshot::{GapMargins, Location, Module, ProcessInfo, Snapshot};
use crate::symbolize::demangle;
use crate::terminal::wording::escaped;

#[derive(Clone, Debug, Default, clap::Args)]
pub struct Filter {
    /// Show only this process; may be repeated
    #[arg(long = "pid", value_name = "PID", value_delimiter = ',')]
    pub pids: Vec<u32>,
    /// Show only processes whose name matches
    #[arg(long, value_name = "REGEX")]
    pub comm: Option<Regex>,
    /// Show only processes with such a label; may be repeated
    #[arg(long, value_name = "KEY=GLOB")]
    pub select_label: Vec<LabelRule>,
    /// Show only stacks with a function, source file or library that matches
    #[arg(long, value_name = "REGEX")]
    pub focus: Option<Regex>,
    /// Hide stacks with a function, source file or library that matches
    #[arg(long, value_name = "REGEX")]
    pub ignore: Option<Regex>,
}

impl Filter {
    pub(crate) fn admits(&self, process: &ProcessInfo) -> bool {
        (self.pids.is_empty() || self.pids.contains(&process.pid))
            && self.comm.as_ref().is_none_or(|comm| comm.is_match(&process.comm))
            && labels::verdicts(&self.select_label, &process.labels).all(|matches| matches)
    }

    pub(crate) fn drop_other_contexts(&self, snapshot: &mut Snapshot) {
        let Snapshot { capture, modules, locations, contexts, mappings, .. } = snapshot;
        for (pattern, is_wanted) in [(&self.focus, true), (&self.ignore, false)] {
            let Some(pattern) = pattern else { continue };
            let matches: Vec<_> = locations.iter().map(|at| is_at(pattern, at, modules)).collect();
            for kind in [&mut *contexts, &mut *mappings] {
                kind.retain(|it| it.stack.iter().any(|&at| matches[at as usize]) == is_wanted);
            }
            // The stored margins are those of all contexts.
            if let Some(margins) = &mut capture.coverage.gap_margins {
                let kept = contexts.iter().map(|it| it.stats.uncertainty().gap_margins());
                *margins = kept.fold(GapMargins::default(), GapMargins::plus);
            }
        }
    }

    /// A warning that the totals cover only some of the process's stacks.
    pub(crate) fn note(&self) -> Option<String> {
        let parts = [("with", &self.focus), ("without", &self.ignore)].map(|(word, pattern)| {
            Some(format!("{word} /{}/", escaped(pattern.as_ref()?.as_str())))
        });
        let parts: Vec<_> = parts.into_iter().flatten().collect();
        (!parts.is_empty()).then(|| format!("filtered: only stacks {}", parts.join(" and ")))
    }
}

fn is_at(pattern: &Regex, location: &Location, modules: &[Module]) -> bool {
    let module = location.module.and_then(|module| modules[module as usize].path.file_name());
    module.is_some_and(|name| pattern.is_match(&name.to_string_lossy()))
        || location.frames.iter().any(|frame| {
            pattern.is_match(&demangle(&frame.function))
                || frame.source.as_ref().is_some_and(|source| pattern.is_match(&source.file))
        })
}
