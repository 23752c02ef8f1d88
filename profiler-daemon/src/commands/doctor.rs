//! `memprofd doctor`

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use profiler_capture::probes;

use super::destination::Destination;
use super::options::{CaptureOptions, Format};
use crate::doctor::{self, Program, Verdict};

#[derive(clap::Args)]
pub struct Arguments {
    /// A running process or a binary to check, in addition to the host
    #[arg(value_name = "PID|BINARY")]
    target: Option<PathBuf>,
    /// Look for debug files here too
    #[arg(long, value_name = "DIR")]
    debug_dir: Vec<PathBuf>,
    #[arg(long, value_enum, default_value = "text")]
    format: Format,
    #[command(flatten)]
    destination: Destination,
    #[command(flatten)]
    capture: CaptureOptions,
}

/// The exit status is 1 if any finding is a problem.
pub fn run(
    Arguments { target, debug_dir, format, destination, capture }: Arguments,
) -> Result<ExitCode> {
    let mut options = capture.get(&debug_dir);
    options.registry.hazards = probes::hazards();
    let open = |target: PathBuf| match target.to_str().and_then(|it| it.parse().ok()) {
        Some(pid) => Program::process(pid, &options.registry),
        None => Program::binary(&target, &options.registry),
    };
    let program = target.map(open).transpose()?;
    let of_program = program.as_ref().map(|it| it.examine(&debug_dir, &options.registry));
    let of_host = doctor::examine_host(options);

    destination.write(|out| {
        if let Format::Json = format {
            let report = serde_json::json!({"version": 1, "host": of_host, "program": of_program});
            return Ok(writeln!(out, "{report}")?);
        }
        doctor::write_text("This host", &of_host, destination.palette(), out)?;
        if let Some((program, findings)) = program.as_ref().zip(of_program.as_ref()) {
            writeln!(out)?;
            doctor::write_text(&program.title, findings, destination.palette(), out)?;
        }
        Ok(())
    })?;
    let mut findings = of_host.iter().chain(of_program.iter().flatten());
    Ok(ExitCode::from(u8::from(findings.any(|it| it.verdict == Verdict::Problem))))
}
