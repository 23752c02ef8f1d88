//! `memprofd daemon`, and the commands that talk to it.

use std::io::Write;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, bail};
use profiler_profile::labels::{self, LabelRule};

use super::options::{CaptureOptions, DaemonAddress, Format};
use crate::daemon::config::{Layer, Sources};
use crate::daemon::control::{Client, Reply, Request};
use crate::own_labels;

#[derive(clap::Args)]
pub struct Arguments {
    /// A TOML file with these settings; flags override it, and SIGHUP reloads it
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    #[command(flatten)]
    flags: Layer,
    #[command(flatten)]
    capture: CaptureOptions,
}

pub fn run(arguments: Arguments) -> Result<()> {
    crate::daemon::run(
        Sources { file: arguments.config, flags: arguments.flags },
        arguments.capture.get(&[]),
    )
}

#[derive(clap::Args)]
pub struct StatusArguments {
    /// Only these processes
    #[arg(value_name = "PID")]
    pids: Vec<u32>,
    /// Only processes with such a label; may be repeated
    #[arg(long, value_name = "KEY=GLOB")]
    select_label: Vec<LabelRule>,
    #[arg(long, value_enum, default_value = "text")]
    format: Format,
    #[command(flatten)]
    daemon: DaemonAddress,
}

pub fn status(arguments: StatusArguments) -> Result<()> {
    let mut status =
        Client::connect(&arguments.daemon.runtime_dir)?.status(Duration::from_secs(30))?;
    let known = status.processes.iter().flat_map(|it| it.labels.keys());
    own_labels::check_keys(arguments.select_label.iter().map(|it| &it.0), known)?;
    status.processes.retain(|process| {
        (arguments.pids.is_empty() || arguments.pids.contains(&process.pid))
            && labels::verdicts(&arguments.select_label, &process.labels).all(|matches| matches)
    });
    let mut out = super::standard_output();
    match arguments.format {
        Format::Text => status.write_text(&mut out)?,
        Format::Json => writeln!(out, "{}", serde_json::to_string(&status)?)?,
    }
    Ok(())
}

#[derive(clap::Args)]
pub struct SnapshotArguments {
    /// Only these processes
    #[arg(value_name = "PID")]
    pids: Vec<u32>,
    #[command(flatten)]
    daemon: DaemonAddress,
}

pub fn snapshot(arguments: SnapshotArguments) -> Result<()> {
    let request = Request::Snapshot { pids: arguments.pids };
    let Reply::Written { folders } =
        Client::connect(&arguments.daemon.runtime_dir)?.ask(&request)?
    else {
        bail!("the daemon sent no list of files");
    };
    let mut out = super::standard_output();
    Ok(folders.iter().try_for_each(|folder| writeln!(out, "{}", folder.display()))?)
}
