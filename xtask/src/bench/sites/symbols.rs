//! The true names of a stripped program's functions, from its unstripped build.

use std::collections::BTreeMap;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result};

use crate::command::CommandExt;

/// By the offset in the file at which each function begins.
pub struct Symbols(BTreeMap<u64, String>);

impl Symbols {
    pub fn read(program: &Path) -> Result<Self> {
        let number = |text: &str| u64::from_str_radix(text.trim_start_matches("0x"), 16).ok();
        let segments =
            Command::new("readelf").args(["--segments", "--wide"]).arg(program).capture()?;
        let code = segments.stdout.lines().find(|it| it.contains("LOAD") && it.contains(" R E "));
        let code = Vec::from_iter(code.unwrap_or_default().split_whitespace().filter_map(number));
        let [offset, address] = *code.first_chunk().context("it has no executable segment")?;
        let table =
            Command::new("nm").args(["--defined-only", "--demangle"]).arg(program).capture()?;
        let functions = table.stdout.lines().filter_map(|line| {
            let (start, rest) = line.split_once(' ')?;
            let name = rest.strip_prefix(['t', 'T', 'w', 'W'])?.trim();
            Some(((number(start)? + offset).checked_sub(address)?, name.to_owned()))
        });
        Ok(Self(functions.collect()))
    }

    pub fn name_at(&self, offset: u64) -> Option<&str> {
        self.0.range(..=offset).next_back().map(|(_, name)| &**name)
    }
}
