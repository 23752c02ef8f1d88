//! The hints that a rebuilt binary really passes to `operator new`.

use std::io::{self, Write};

use super::build::{Build, CallSite};
use crate::terminal::wording::escaped;

/// LLVM's default hint for a context that is not cold.
const NOT_COLD: u8 = 128;

/// Which hints the allocator treats as cold.
#[derive(Clone, Copy)]
pub enum ColdHint {
    BelowNotCold,
    Exactly(u8),
}

impl ColdHint {
    pub(super) fn is_passed_by(self, site: &CallSite) -> bool {
        site.call.hint.is_some_and(|hint| self.includes(hint))
    }

    pub(super) fn includes(self, hint: u8) -> bool {
        match self {
            Self::BelowNotCold => hint < NOT_COLD,
            Self::Exactly(cold) => hint == cold,
        }
    }
}

pub fn write(build: &Build, cold: ColdHint, out: &mut impl Write) -> io::Result<()> {
    let hinted: Vec<_> = build.sites.iter().filter(|site| site.call.takes_hint()).collect();
    if hinted.is_empty() {
        return writeln!(out, "\nNo call to operator new passes a hint.");
    }
    let news = build.sites.iter().filter(|site| site.is_new).count();
    let count = hinted.len();
    writeln!(out, "\nHints in the binary, on {count} of its {news} calls to operator new:")?;
    for site in hinted {
        let hint = match site.call.hint {
            Some(value) => format!("{value} ({})", meaning(value, cold)),
            None => "chosen at run time".into(),
        };
        // Not demangled, since the suffix tells the clones apart.
        let symbol = site.call.caller.as_deref().map(|name| format!(", in {}", escaped(name)));
        writeln!(out, "  hint {hint}: {}{}", site.place(), symbol.unwrap_or_default())?;
    }
    Ok(())
}

/// Assumes LLVM's default values for the hints that are not cold.
fn meaning(hint: u8, cold: ColdHint) -> &'static str {
    match hint {
        _ if cold.includes(hint) => "cold",
        NOT_COLD => "notcold",
        222 => "ambiguous",
        254 => "hot",
        _ => "another value",
    }
}
