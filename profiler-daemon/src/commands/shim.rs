//! `memprofd shim`

use std::fs;
use std::io::Write;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use profiler_common::shim::pages::ALLOWS_MADVISE;

use super::options::ShimOptions;
use crate::shim;

const UNITS: &str = "/etc/systemd/system";

/// Drop-ins apply in the order of their names, and the last `LD_PRELOAD` wins.
const DROP_IN: &str = "zz-memprofd-shim.conf";

#[derive(clap::Args)]
pub struct Arguments {
    /// Print the systemd drop-in for this service [default: store the library, and print its path]
    #[arg(value_parser = service)]
    unit: Option<String>,
    /// Store the library and the drop-in; they take effect when the service next starts
    #[arg(long, requires = "unit")]
    install: bool,
    #[command(flatten)]
    shim: ShimOptions,
}

pub fn run(arguments: Arguments) -> Result<()> {
    let (folder, mut out) = (arguments.shim.folder(), super::standard_output());
    let library = arguments.shim.library();
    let Some(unit) = arguments.unit else {
        return Ok(writeln!(out, "{}", library.store(folder)?.display())?);
    };
    let own_preloads = match preloads_of(&unit) {
        Err(error) if !arguments.install => {
            log::warn!("{error:#}; if the service has an LD_PRELOAD, add it after the shim");
            String::new()
        }
        preloads => preloads?,
    };
    let preloads = shim::in_front_of(&library.path_in(folder)?, own_preloads.as_ref());
    let preloads = preloads.to_str().context("the shim's path is not UTF-8")?;
    let quoted = preloads.replace('\\', r"\\").replace('"', "\\\"").replace('%', "%%");
    let mut text = format!("[Service]\nEnvironment=\"LD_PRELOAD={quoted}\"\n");
    if arguments.shim.watch_pages
        && property(&unit, "SystemCallFilter").is_ok_and(|it| allows_madvise(&it))
    {
        text += &format!("Environment={ALLOWS_MADVISE}=1\n");
    }
    let file = Path::new(UNITS).join(format!("{unit}.d")).join(DROP_IN);
    if !arguments.install {
        return Ok(write!(out, "# {}\n{text}", file.display())?);
    }

    library.store(folder)?;
    fs::create_dir_all(file.with_file_name(""))
        .with_context(|| format!("cannot write to {UNITS}; use sudo"))?;
    shim::write_world_readable(&file, text.as_bytes())?;
    systemctl(&["daemon-reload"])?;
    let unit = shlex::try_quote(&unit)?;
    eprintln!("memprofd: wrote {}\nnext: systemctl restart {unit}", file.display());
    Ok(())
}

fn service(name: &str) -> Result<String, &'static str> {
    let is_valid =
        name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b":-_.\\@".contains(&byte));
    match name.strip_suffix(".service").unwrap_or(name) {
        stem if is_valid && !stem.is_empty() => Ok(format!("{stem}.service")),
        _ => Err("it must be the name of a service, such as nginx or nginx.service"),
    }
}

fn property(unit: &str, name: &str) -> Result<String> {
    // A template unit has no properties, so ask for those of an arbitrary instance.
    let instance = unit.replace("@.", "@memprofd.");
    systemctl(&["show", "--value", "--property", name, "--", &instance])
}

/// systemd shows the calls that are allowed, or after a `~` those that are not. Its other settings
/// that install a filter never forbid `madvise`.
fn allows_madvise(filter: &str) -> bool {
    let names_it =
        |calls: &str| calls.split_whitespace().any(|it| it.split(':').next() == Some("madvise"));
    filter
        .strip_prefix('~')
        .map_or(filter.trim().is_empty() || names_it(filter), |it| !names_it(it))
}

/// What the service preloads already, such as its allocator.
fn preloads_of(unit: &str) -> Result<String> {
    let property = |name| property(unit, name);
    ensure!(property("LoadState")?.trim() == "loaded", "systemd has no service {unit}");
    let environment =
        shlex::split(&property("Environment")?).context("cannot read the service's environment")?;
    let last = environment.iter().rev().find_map(|it| it.strip_prefix("LD_PRELOAD="));
    Ok(last.unwrap_or_default().to_owned())
}

fn systemctl(arguments: &[&str]) -> Result<String> {
    let output =
        Command::new("systemctl").args(arguments).output().context("cannot run systemctl")?;
    let stderr = String::from_utf8_lossy(&output.stderr);
    let reason = stderr.lines().next().unwrap_or_default();
    ensure!(output.status.success(), "systemctl failed: {reason}");
    Ok(String::from_utf8(output.stdout)?)
}
