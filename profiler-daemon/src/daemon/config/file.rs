//! Reads the TOML file. Each error gives its line number.

use std::path::Path;

use anyhow::{Context, Result, anyhow, ensure};

use super::Layer;
use super::values::Version;

const VERSION: u32 = 1;

#[derive(serde::Deserialize)]
struct Versioned {
    version: Option<Version>,
}

pub fn read(path: &Path) -> Result<Layer> {
    let text =
        std::fs::read_to_string(path).with_context(|| format!("cannot read {}", path.display()))?;
    parse(&text).map_err(|error| anyhow!("{}: {error}", path.display()))
}

pub(super) fn parse(text: &str) -> Result<Layer> {
    let line_of = |error: &toml::de::Error| {
        let before = error.span().map_or(&[][..], |span| &text.as_bytes()[..span.start]);
        1 + before.iter().filter(|&&byte| byte == b'\n').count()
    };
    let describe = |error: toml::de::Error| {
        let cause = suggestion(error.message());
        anyhow!("line {}: {}", line_of(&error), cause.as_deref().unwrap_or(error.message()))
    };
    // Quoting the line reveals characters that are invisible or that look like a space.
    let quote = |error: toml::de::Error| {
        let mut settings = text.lines().take(line_of(&error)).filter(|it| !it.starts_with('#'));
        // From there on, a line may hold a secret.
        if settings.any(|it| it.to_lowercase().contains("otlp")) {
            return describe(error);
        }
        let line = text.lines().nth(line_of(&error) - 1).unwrap_or_default();
        anyhow!("{}, in {:?}", describe(error), String::from_iter(line.chars().take(80)))
    };
    let table = text.parse::<toml::Table>().map_err(quote)?;
    // Check the version first, since a newer file may have keys that are unknown here.
    let Versioned { version } = toml::from_str(text).map_err(describe)?;
    let version = version.map_or(VERSION, |it| it.0);
    ensure!(
        version <= VERSION,
        "it has version {version}, and this memprofd reads up to version {VERSION}: upgrade memprofd"
    );
    refuse_misplaced_keys(&table)?;
    toml::from_str(text).map_err(describe)
}

/// A setting that is appended to a file falls into its last table. These two take any key, and a
/// secret header would then be stored and sent as a label.
fn refuse_misplaced_keys(file: &toml::Table) -> Result<()> {
    for name in ["label", "otlp_headers"] {
        for (key, value) in file.get(name).and_then(toml::Value::as_table).into_iter().flatten() {
            let alone = toml::Table::from_iter([(key.clone(), value.clone())]).try_into::<Layer>();
            let is_unknown = alone.is_err_and(|it| it.message().starts_with("unknown field"));
            ensure!(
                (is_unknown && !key.starts_with("otlp")) || key == "version",
                "{key:?} is in the table [{name}]; move it above the first table"
            );
        }
    }
    Ok(())
}

/// Turns serde's "unknown field `a`, expected one of `b`, `c`" into a hint at the nearest key.
fn suggestion(message: &str) -> Option<String> {
    let (unknown, expected) =
        message.strip_prefix("unknown field `")?.rsplit_once("`, expected")?;
    let known = expected.split('`').skip(1).step_by(2);
    let nearest =
        known.min_by_key(|key| strsim::damerau_levenshtein(key, &unknown.to_lowercase()))?;
    Some(format!("unknown key {unknown:?}; the nearest is {nearest:?}"))
}
