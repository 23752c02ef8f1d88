//! The labels that the user adds to every process.

use profiler_profile::labels::{self, Label, Labels};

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
