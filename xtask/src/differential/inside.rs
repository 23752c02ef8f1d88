//! What happens inside a cell's namespaces.

use std::fs::{self, File};
use std::os::unix::process::parent_id;
use std::path::PathBuf;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::Duration;
use std::{io, thread};

use anyhow::{Result, ensure};

use super::cell::{Cell, Outcome};
use super::evidence::Evidence;
use super::gate::Gates;
use super::mode::{Mode, Profiler};
use super::results::Results;
use crate::command::CommandExt;

const COPIES: [&str; 2] = ["1", "2"];
const POLL: Duration = Duration::from_millis(100);

#[derive(clap::Args)]
pub struct Options {
    /// The cell to run, as JSON
    cell: String,
}

/// Prints the outcome as JSON.
pub fn run(options: &Options) -> Result<()> {
    ensure!(parent_id() == 1, "only `cargo xtask differential` runs this, in a PID namespace");
    let cell: Cell = serde_json::from_str(&options.cell)?;
    let folders = COPIES.map(|copy| cell.folder().join(copy));
    for (copy, folder) in COPIES.iter().zip(&folders) {
        fs::create_dir_all(folder)?;
        step(&cell, copy, "set_up").capture()?;
    }

    let mut profiler = cell.profiling.map(|it| it.start(&cell)).transpose()?;
    let mut copies = start_copies(&cell, profiler.as_deref())?;
    let drivers = COPIES.iter().map(|copy| start_step(&cell, copy, "drive"));
    let drivers = drivers.collect::<Result<Vec<_>>>()?;
    let mut gates = Gates::new(&folders);
    let status = loop {
        if let Some(status) = copies.try_wait()? {
            break status;
        }
        if cell.profiling.is_some_and(|it| it.mode == Mode::Insert) {
            gates.nudge();
        }
        profiler.as_mut().map(|it| it.observe()).transpose()?;
        gates.tend(|watched| profiler.as_mut().map_or(Ok(true), |it| it.has_probed(watched)))?;
        thread::sleep(POLL);
    };
    ensure!(status.success(), "the copies' run: {status}\n{}", fs::read_to_string(cell.log())?);

    let mut results = Results::default();
    for (copy, mut driver) in COPIES.iter().zip(drivers) {
        // A driver may still be waiting at the gate of a copy that has died.
        let driven = loop {
            match driver.try_wait()? {
                Some(status) => break status,
                None => gates.tend(|_| Ok(true))?,
            }
            thread::sleep(POLL);
        };
        results.add_copy(results_of(&cell, copy, driven)?);
    }
    let evidence = match profiler {
        Some(profiler) => Evidence::gather(&cell, &gates, profiler.finish()?)?,
        None => Evidence::default(),
    };
    Ok(serde_json::to_writer(io::stdout(), &Outcome { results, evidence })?)
}

fn start_copies(cell: &Cell, profiler: Option<&dyn Profiler>) -> Result<Child> {
    let mut command = cell.program.step("run_copies");
    command.args(COPIES).env("WORKLOAD", cell.workload.name());
    if let Some(profiler) = profiler {
        command = profiler.wrap(command);
    }
    let log = File::create(cell.log())?;
    command.current_dir(cell.folder()).stdin(Stdio::null()).stdout(log.try_clone()?).stderr(log);
    Ok(command.spawn()?)
}

fn results_of(cell: &Cell, copy: &str, driven: ExitStatus) -> Result<String> {
    let reported = start_step(cell, copy, "report")?.wait()?;
    let read = |name| -> Result<String> {
        Ok(String::from_utf8_lossy(&fs::read(file(cell, copy, name))?).into_owned())
    };
    let mut lines = read("drive.out")? + &read("report.out")?;
    match read("status")?.trim() {
        "0" => lines += "exit 0\n",
        status => lines += &format!("fail the program ended with status {status}\n"),
    }
    for (step, status) in [("drive", driven), ("report", reported)] {
        if !status.success() {
            lines += &format!("fail the step `{step}` ended with {status}\n");
        }
    }
    Ok(lines)
}

fn start_step(cell: &Cell, copy: &str, name: &str) -> Result<Child> {
    let create = |ending| File::create(file(cell, copy, &format!("{name}.{ending}")));
    Ok(step(cell, copy, name).stdout(create("out")?).stderr(create("log")?).spawn()?)
}

fn step(cell: &Cell, copy: &str, name: &str) -> Command {
    let mut command = cell.program.step(name);
    command.current_dir(cell.folder().join(copy));
    command.env("COPY", copy).env("WORKLOAD", cell.workload.name());
    command
}

fn file(cell: &Cell, copy: &str, name: &str) -> PathBuf {
    cell.folder().join(copy).join(name)
}
