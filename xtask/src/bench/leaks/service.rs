//! The services of `fixtures/leaks`: building them, starting them, and what is true of them.

use std::os::unix::fs::symlink;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::process::Command;
use std::time::Instant;
use std::{fmt, fs};

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;
use tempfile::TempDir;

use super::client::{Client, Framing, Load, Pace};
use super::orders::Orders;
use crate::command::CommandExt;
use crate::fixtures;
use crate::prometheus::background::{Background, eventually};
use crate::random::Random;
use crate::workspace::Workspace;

#[derive(Clone, Copy, ValueEnum)]
pub enum Name {
    Redis,
    Nginx,
    Python3,
    Perl,
    Node,
    Rust,
    Cxx,
    Musl,
    Sqlite,
}

impl Name {
    /// A function that is in the stack of the leak, and in that of nothing else that lives long.
    pub fn leaking_function(self) -> &'static str {
        match self {
            Self::Redis => "copy_item",
            Self::Nginx => "load_item",
            Self::Python3 => "PyByteArray_Resize",
            Self::Perl => "Perl_pp_sysread",
            Self::Node => "inflate_item",
            Self::Rust | Self::Musl => "read_item",
            Self::Cxx => "decode_item",
            Self::Sqlite => "format_item",
        }
    }

    fn framing(self) -> Framing {
        let (before, separator, after) = match self {
            Self::Redis => ("ORDER ", ',', "\r\n"),
            Self::Nginx => ("GET /?", ',', " HTTP/1.1\r\nHost: shop\r\n\r\n"),
            _ => ("", ' ', "\n"),
        };
        Framing { before, separator, after }
    }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(self.to_possible_value().expect("none is skipped").get_name())
    }
}

pub struct Programs {
    pub names: Vec<Name>,
    built: PathBuf,
}

impl Programs {
    pub fn build(workspace: &Workspace, names: Vec<Name>) -> Result<Self> {
        let built = workspace.target_dir.join("leaks");
        fs::create_dir_all(&built)?;
        let mut make = Command::new("make");
        make.current_dir(&built).arg("--file").arg(fixtures::path("leaks/Makefile"));
        make.args(names.iter().map(Name::to_string)).capture()?;
        Ok(Self { names, built })
    }

    /// Starts every service under a paced load. The folder has their executables and no others.
    pub fn start_all(&self, leak_rate: f64) -> Result<(TempDir, Vec<Service>)> {
        let executables = TempDir::new_in(&self.built)?;
        let mut random = Random::unseeded();
        let mut services = Vec::new();
        for &name in &self.names {
            let executable = executables.path().join(name.to_string());
            fs::copy(self.built.join(name.to_string()), &executable)?;
            let orders = Orders::new(random.below(1 << 32) as u64, leak_rate);
            services.push(self.start(name, Command::new(executable), orders, Pace::Paced)?);
        }
        Ok((executables, services))
    }

    /// Starts a service on one CPU, under all the load that it can take and without a leak.
    pub fn start_flat_out(&self, name: Name, cpu: usize) -> Result<Service> {
        let mut command = Command::new("taskset");
        command.args(["--cpu-list", &cpu.to_string()]).arg(self.built.join(name.to_string()));
        self.start(name, command, Orders::new(1, 0.0), Pace::Flat)
    }

    fn start(
        &self,
        name: Name,
        mut command: Command,
        orders: Orders,
        pace: Pace,
    ) -> Result<Service> {
        let folder = TempDir::with_prefix("memprofd-leaks-")?;
        let source = |file| fixtures::path("leaks").join(file);
        match name {
            Name::Redis => {
                command.args(["--port", "0", "--save", "", "--loadmodule"]);
                command.arg(self.built.join("redis.so")).arg("--unixsocket");
            }
            Name::Nginx => {
                symlink(self.built.join("nginx.so"), folder.path().join("nginx.so"))?;
                command.args(["-e", "stderr", "-p"]).arg(folder.path());
                command.arg("-c").arg(source("nginx.conf"));
            }
            Name::Python3 => _ = command.arg(source("python3.py")).env("PYTHONHOME", "/usr"),
            Name::Perl => _ = command.arg(source("perl.pl")),
            Name::Node => _ = command.arg(source("node.js")).arg(self.built.join("addon.node")),
            Name::Rust | Name::Cxx | Name::Musl | Name::Sqlite => {}
        }
        if !matches!(name, Name::Nginx) {
            command.arg("socket");
        }
        let log = folder.path().join("log");
        let mut process = Background::start(command.current_dir(&folder), &log)?;
        let client = eventually(|| match UnixStream::connect(folder.path().join("socket")) {
            Err(error) if process.is_running()? => Err(error.into()),
            connected => Ok(connected),
        });
        let client = client.and_then(|stream| {
            let mut client = Client::new(stream?, name.framing())?;
            client.warm_up().map(|()| client)
        });
        let client = client.with_context(|| format!("{name}: {:?}", process.output()))?;
        Ok(Service { name, load: client.keep_sending(orders, pace), process, _folder: folder })
    }
}

pub struct Service {
    pub name: Name,
    load: Load,
    process: Background,
    _folder: TempDir,
}

/// A service's totals at one time.
#[derive(Clone, Copy)]
pub struct Progress {
    time: Instant,
    orders: f64,
    leaked_bytes: f64,
    cpu_seconds: f64,
}

impl Service {
    pub fn pid(&self) -> u32 {
        self.process.pid()
    }

    pub fn progress(&mut self) -> Result<Progress> {
        let name = self.name;
        ensure!(self.process.is_running()?, "{name} has ended:\n{}", self.process.output()?);
        let (orders, leaked_bytes) = self.load.totals().context(name)?;
        Ok(Progress {
            time: Instant::now(),
            orders: orders as f64,
            leaked_bytes: leaked_bytes as f64,
            cpu_seconds: self.process.cpu_seconds()?,
        })
    }
}

impl Progress {
    fn per_second(self, start: Self, total: fn(Self) -> f64) -> f64 {
        (total(self) - total(start)) / (self.time - start.time).as_secs_f64()
    }

    pub fn leak_rate_since(self, start: Self) -> f64 {
        self.per_second(start, |it| it.leaked_bytes)
    }

    pub fn cpu_share_since(self, start: Self) -> f64 {
        self.per_second(start, |it| it.cpu_seconds)
    }

    pub fn orders_per_cpu_second_since(self, start: Self) -> f64 {
        (self.orders - start.orders) / (self.cpu_seconds - start.cpu_seconds)
    }
}
