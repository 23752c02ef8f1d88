//! Busy programs that run for as long as asked. Each is a private copy, for the daemon to select.

use std::fs;
use std::net::TcpListener;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Instant;

use anyhow::{Context, Result};

use super::fleet_usage::Usage;
use crate::command::CommandExt;
use crate::fixtures;
use crate::prometheus::background::Background;

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    TightLoop,
    Sqlite,
    Redis,
    Steady,
}

impl Kind {
    pub fn name(self) -> &'static str {
        match self {
            Self::TightLoop => "a tight malloc loop",
            Self::Sqlite => "sqlite3",
            Self::Redis => "redis-server",
            Self::Steady => "a steady mix",
        }
    }
}

pub struct Workload {
    kind: Kind,
    pub program: PathBuf,
}

impl Workload {
    pub fn build(kind: Kind, folder: &Path) -> Result<Self> {
        fs::create_dir_all(folder)?;
        let compile = |name: &str| {
            let program = folder.join(name);
            fixtures::compile("gcc", &format!("{name}.c"), &program).run().map(|()| program)
        };
        let copy = |name: &str| {
            let (installed, program) = (Path::new("/usr/bin").join(name), folder.join(name));
            fs::copy(installed, &program).map(|_| program).with_context(|| format!("no {name}"))
        };
        let program = match kind {
            Kind::TightLoop => compile("pairs"),
            Kind::Sqlite => copy("sqlite3"),
            Kind::Redis => copy("redis-server"),
            Kind::Steady => compile("steady"),
        }?;
        Ok(Self { kind, program })
    }

    /// Estimates how many units of work take that long.
    pub fn units_for(&self, seconds: f64) -> Result<u64> {
        let mut units = 1;
        loop {
            let taken = self.run(units)?.wall;
            if taken > seconds / 10.0 {
                return Ok((units as f64 * seconds / taken).ceil() as u64);
            }
            units *= 2;
        }
    }

    /// Does `units` of work in one process, on the first processor.
    pub fn run(&self, units: u64) -> Result<Seconds> {
        let mut command = Command::new("taskset");
        command.args(["--cpu-list", "0"]).arg(&self.program);
        match self.kind {
            Kind::TightLoop | Kind::Steady => _ = command.arg((units * 1_000_000).to_string()),
            Kind::Sqlite => {
                let read = format!(".read '{}'", fixtures::path("workloads/inserts.sql").display());
                command.args(["-init", "/dev/null", ":memory:"]);
                command.args((0..units).flat_map(|_| [&read, "DROP TABLE item"]));
            }
            Kind::Redis => {
                let folder = self.program.parent().context("it is in no folder")?;
                return serve_redis_benchmark(command, |server| server, folder, units * 20_000);
            }
        }
        let mut time = Command::new("time");
        time.args(["--format", "wall %e\nuser %U\nsystem %S"]);
        let printed = fixtures::wrap(time, &command).capture()?.stderr;
        let figure = |name| fixtures::figure::<f64>(&printed, name);
        Ok(Seconds { wall: figure("wall")?, cpu: figure("user")? + figure("system")? })
    }
}

pub struct Seconds {
    pub wall: f64,
    pub cpu: f64,
}

/// Returns the client's wall time and the server's CPU time. `under` may put the server under a profiler.
pub fn serve_redis_benchmark(
    mut server: Command,
    under: impl FnOnce(Command) -> Command,
    scratch: &Path,
    requests: u64,
) -> Result<Seconds> {
    let port = TcpListener::bind("127.0.0.1:0")?.local_addr()?.port().to_string();
    server.args(["--bind", "127.0.0.1", "--port", &port, "--save", ""]);
    let mut server = Background::start(&mut under(server), &scratch.join("redis.log"))?;
    server.await_line("Ready to accept connections").context("redis-server")?;

    // Pipelines make the server the bottleneck, and the mix keeps its heap level.
    let mut client = Command::new("redis-benchmark");
    client.args(["-h", "127.0.0.1", "-p", &port, "-n", &requests.to_string()]);
    let start = Instant::now();
    client.args(["-q", "-P", "32", "-r", "100000", "-t", "set,get,sadd,spop"]).capture()?;
    let (wall, cpu) = (start.elapsed().as_secs_f64(), Usage::of(server.pid())?.cpu_seconds);
    server.stop()?;
    Ok(Seconds { wall, cpu })
}
