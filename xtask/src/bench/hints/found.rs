//! The plain builds under the default daemon. The runs overlap, and each has a daemon of its own.

use std::process::Command;
use std::time::{Duration, Instant};
use std::{fs, thread};

use anyhow::{Context, Result, ensure};
use tempfile::TempDir;

use super::program::Program;
use super::service::{Pace, Service};
use super::watching_shim;
use crate::bench::{Bench, status};
use crate::command::CommandExt;
use crate::prometheus::background::eventually;
use crate::prometheus::daemon::{Daemon, Reach};

pub const RUNS: usize = 3;

pub fn run(bench: &Bench, programs: &[Program], length: Duration) -> Result<()> {
    let shim = watching_shim(bench)?;
    let (mut daemons, mut services) = (Vec::new(), Vec::new());
    for _ in 0..RUNS {
        let copies = TempDir::new_in(&bench.scratch)?.keep();
        daemons.push(Daemon::start(&bench.memprofd(), Reach::Folder(&copies), &[])?);
        for program in programs {
            let copy = program.copy_into(&copies)?;
            let mut service =
                Service::start(program, &copy, Pace::Paced, &[("LD_PRELOAD", &shim)])?;
            service.await_serving()?;
            services.push((service, Instant::now() + length));
        }
    }
    // They started one after another, and lifetimes must not depend on their order.
    for (service, end) in services {
        thread::sleep(end.saturating_duration_since(Instant::now()));
        service.finish()?;
    }

    for (mut daemon, run) in daemons.into_iter().zip(1..) {
        eventually(|| {
            let processes = status::ask(&bench.memprofd(), &daemon)?;
            ensure!(
                !processes.iter().any(status::Process::is_admitted),
                "the daemon missed an exit"
            );
            Ok(())
        })?;
        daemon.process.terminate().context("memprofd daemon")?;
        for store in programs.iter().map(|it| it.store(run)) {
            if store.exists() {
                fs::remove_dir_all(&store)?;
            }
            Command::new("cp").arg("--recursive").arg(&daemon.state_dir).arg(&store).run()?;
            fs::write(store.with_extension("log"), daemon.process.output()?)?;
        }
    }
    Ok(())
}
