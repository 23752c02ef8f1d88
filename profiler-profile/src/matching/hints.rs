//! The hints that a rebuilt binary really passes to `operator new`.

use std::io::{self, Write};

use super::build::Build;
use crate::terminal::wording::escaped;

pub fn write(build: &Build, out: &mut impl Write) -> io::Result<()> {
    let hinted: Vec<_> = build.sites.iter().filter(|site| site.call.takes_hint()).collect();
    if hinted.is_empty() {
        return writeln!(out, "\nNo call to operator new passes a hint.");
    }
    let news = build.sites.iter().filter(|site| site.is_new).count();
    let count = hinted.len();
    writeln!(out, "\nHints in the binary, on {count} of its {news} calls to operator new:")?;
    for site in hinted {
        let hint = match site.call.hint {
            Some(value) => format!("{value} ({})", meaning(value)),
            None => "chosen at run time".into(),
        };
        // Not demangled, since the suffix tells the clones apart.
        let symbol = site.call.caller.as_deref().map(|name| format!(", in {}", escaped(name)));
        writeln!(out, "  hint {hint}: {}{}", site.place(), symbol.unwrap_or_default())?;
    }
    Ok(())
}

/// Assumes LLVM's default hint values.
fn meaning(hint: u8) -> &'static str {
    match hint {
        1 => "cold",
        128 => "notcold",
        222 => "ambiguous",
        254 => "hot",
        _ => "the program's own",
    }
}
