//! Reads the TOML file, with errors that name their line.

use std::path::Path;

use anyhow::{Context, Result, anyhow, ensure};

use super::Layer;

const VERSION: i64 = 1;

pub fn read(path: &Path) -> Result<Layer> {
    let text =
        std::fs::read_to_string(path).with_context(|| format!("cannot read {}", path.display()))?;
    parse(&text).map_err(|error| anyhow!("{}: {error}", path.display()))
}

pub(super) fn parse(text: &str) -> Result<Layer> {
    let describe = |error: toml::de::Error| {
        let before = error.span().map_or(&[][..], |span| &text.as_bytes()[..span.start]);
        let line = 1 + before.iter().filter(|&&byte| byte == b'\n').count();
        anyhow!(
            "line {line}: {}",
            suggestion(error.message()).as_deref().unwrap_or(error.message())
        )
    };
    // First, since a newer file may have keys that are unknown here.
    let table: toml::Table = text.parse().map_err(describe)?;
    let version = table.get("version").and_then(toml::Value::as_integer).unwrap_or(VERSION);
    ensure!(
        version <= VERSION,
        "it has version {version}, and this memprofd reads up to version {VERSION}: upgrade memprofd"
    );
    toml::from_str(text).map_err(describe)
}

/// Rewrites serde's "unknown field `a`, expected one of `b`, `c`".
fn suggestion(message: &str) -> Option<String> {
    let (unknown, expected) =
        message.strip_prefix("unknown field `")?.rsplit_once("`, expected")?;
    let known = expected.split('`').skip(1).step_by(2);
    let nearest =
        known.min_by_key(|key| strsim::damerau_levenshtein(key, &unknown.to_lowercase()))?;
    Some(format!("unknown key {unknown:?}; the nearest is {nearest:?}"))
}
