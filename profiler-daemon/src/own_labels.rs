//! The labels that the user adds to every process.

use anyhow::{Result, ensure};
use profiler_profile::labels::{self, Key, Label, Labels};

const VARIABLE: &str = "OTEL_RESOURCE_ATTRIBUTES";

/// Flags override the environment, which overrides the configuration file.
pub fn resolve(flags: &[Label], file: &[Label]) -> Labels {
    let variable = std::env::var_os(VARIABLE).unwrap_or_default();
    let variable = variable.to_string_lossy();
    // It may be meant for the profiled command, so what we cannot use is no error.
    let warn = |error: &String| log::warn!("{VARIABLE}: leaving out {error}");
    let of_variable = labels::parse_attributes(&variable).flat_map(|it| it.inspect_err(warn));
    file.iter().cloned().chain(of_variable).chain(flags.iter().cloned()).map(Into::into).collect()
}

/// A mistyped key would silently select, exclude or group nothing. `own` are the keys that
/// processes have besides the built-in ones.
pub fn check_keys<'a>(
    keys: impl Iterator<Item = &'a Key>,
    own: impl Iterator<Item = &'a String>,
) -> Result<()> {
    let known = Vec::from_iter(labels::BUILT_IN.into_iter().chain(own.map(String::as_str)));
    for Key(key) in keys {
        let nearest = known.iter().max_by_key(|it| (strsim::jaro_winkler(it, key) * 1e6) as u32);
        let nearest = nearest.copied().unwrap_or_default();
        ensure!(nearest == key, "no process has the label {key:?}; the nearest is {nearest:?}");
    }
    Ok(())
}
