//! One client gives each of two servers a unit of work in turn, all on one CPU.
//!
//! Neither server waits for the other's CPU time, so each could use the whole of the wall time.

use std::io::{Read, Write};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::process::Command;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};

use super::loss::{Control, Work};
use super::seen::Seen;
use super::stage::{Side, Stage};
use super::{Lengths, Outcome};
use crate::bench::fleet_usage::Usage;
use crate::prometheus::background::Background;

/// How long a server may take to answer.
pub const PATIENCE: Duration = Duration::from_secs(60);

pub trait Server {
    fn process(&self) -> &Background;

    /// Has it do one unit of work, and waits for the end of that.
    fn ask(&mut self) -> Result<()>;
}

pub fn measure<S: Server>(
    stage: &Stage,
    lengths: Lengths,
    start: impl Fn(&Side) -> Result<S>,
) -> Result<Outcome> {
    let mut servers = stage.both(start)?;
    let mut ask_for = |length| alternate(&mut servers, length, Duration::ZERO);
    ask_for(lengths.warm_up)?;
    let control = Control::of(ask_for(lengths.control / 2)?, ask_for(lengths.control / 2)?)?;
    let daemon = stage.start_daemon()?;
    let loss = control.loss(&ask_for(lengths.measured)?)?;
    let seen = Seen::by(daemon, stage)?;
    let reported = seen.reported_percent(None).map(|it| (it, loss.percent));
    Ok(Outcome { control, loss, seen, reported, recovery_seconds: None })
}

/// Asks both for `length`, with a `pause` before each unit.
pub fn alternate<S: Server>(
    servers: &mut [S; 2],
    length: Duration,
    pause: Duration,
) -> Result<[Work; 2]> {
    let cpu = |server: &S| Usage::of(server.process().pid()).map(|it| it.cpu_seconds);
    let before = [cpu(&servers[0])?, cpu(&servers[1])?];
    let mut works: [Work; 2] = Default::default();
    let start = Instant::now();
    while start.elapsed() < length {
        for (server, work) in servers.iter_mut().zip(&mut works) {
            thread::sleep(pause);
            let asked = Instant::now();
            server.ask().with_context(|| server.process().output().unwrap_or_default())?;
            work.units.push(asked.elapsed().as_secs_f64());
        }
    }
    let usable = start.elapsed().as_secs_f64();
    for ((server, work), before) in servers.iter().zip(&mut works).zip(before) {
        (work.cpu, work.usable) = (cpu(server)? - before, usable);
    }
    Ok(works)
}

/// A program that speaks as `asked.c` does.
pub struct Asked {
    socket: UnixStream,
    process: Background,
}

impl Asked {
    pub fn fixture(side: &Side, mode: &str) -> Result<Self> {
        side.compile("asked")?;
        let mut command = side.command(&[], "asked");
        command.arg(mode);
        Self::start(side, command)
    }

    pub fn start(side: &Side, mut command: Command) -> Result<Self> {
        let (mut socket, theirs) = UnixStream::pair()?;
        socket.set_read_timeout(Some(PATIENCE))?;
        let input = OwnedFd::from(theirs).into();
        let process = Background::start_with_input(&mut command, input, &side.path("log"))?;
        // It holds the other end, which would hide the program's exit.
        drop(command);
        socket.read_exact(&mut [0]).with_context(|| process.output().unwrap_or_default())?;
        Ok(Self { socket, process })
    }
}

impl Server for Asked {
    fn process(&self) -> &Background {
        &self.process
    }

    fn ask(&mut self) -> Result<()> {
        self.socket.write_all(b".")?;
        self.socket.read_exact(&mut [0]).context("no answer")
    }
}
