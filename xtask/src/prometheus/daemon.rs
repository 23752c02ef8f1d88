//! A `memprofd daemon` on loopback that can reach only the task's own processes.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use tempfile::TempDir;

use super::background::Background;
use crate::fixtures;

pub enum Reach<'a> {
    /// The processes of one executable, which must be the task's own copy.
    Program(&'a Path),
    /// The processes of every executable in a folder, which must be the task's own.
    Folder(&'a Path),
    /// Everything in a new PID namespace. The daemon is its first process, and a child of `process`.
    OwnNamespace,
}

pub struct Daemon {
    pub process: Background,
    pub address: String,
    pub state_dir: PathBuf,
    pub runtime_dir: PathBuf,
    _folder: TempDir,
}

impl Daemon {
    pub fn start(memprofd: &Path, reach: Reach, flags: &[&str]) -> Result<Self> {
        let folder = TempDir::with_prefix("memprofd-daemon-")?;
        let [state_dir, runtime_dir] = ["state", "run"].map(|name| folder.path().join(name));
        let mut command = Command::new(memprofd);
        // A configuration that is installed on this machine could widen the selection.
        command.args(["daemon", "--config", "/dev/null", "--listen", "127.0.0.1:0"]).args(flags);
        command.arg("--state-dir").arg(&state_dir).arg("--runtime-dir").arg(&runtime_dir);
        match reach {
            Reach::Program(program) => _ = command.arg("--exe").arg(program.canonicalize()?),
            Reach::Folder(path) => _ = command.arg("--exe").arg(path.canonicalize()?.join("*")),
            Reach::OwnNamespace => {
                let mut unshare = Command::new("unshare");
                unshare.args(["--pid", "--mount-proc", "--kill-child"]);
                command = fixtures::wrap(unshare, &command);
            }
        }
        let mut process = Background::start(&mut command, &folder.path().join("log"))?;
        let address = process.await_line("ready, serving http://").context("memprofd daemon")?;
        Ok(Self { process, address, state_dir, runtime_dir, _folder: folder })
    }

    pub fn scrape(&self) -> Result<String> {
        let mut stream = TcpStream::connect(&self.address)?;
        stream.write_all(
            format!("GET /metrics HTTP/1.0\r\nHost: {}\r\n\r\n", self.address).as_bytes(),
        )?;
        let mut response = String::new();
        stream.read_to_string(&mut response)?;
        let (head, body) = response.split_once("\r\n\r\n").context("/metrics has no body")?;
        ensure!(head.split(' ').nth(1) == Some("200"), "/metrics answered {head}");
        Ok(body.to_owned())
    }
}
