//! A `memprofd daemon` that selects only the programs in its test's folder.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::process::Command;

use memprofd::daemon::control::SOCKET;
use nix::sys::signal::Signal;
use serde::Deserialize;

use super::{Finished, Lab, Object, PATIENCE, Process, Profile, Service, memprofd, run, until};

#[derive(Deserialize)]
struct Status {
    processes: Vec<Object>,
}

pub struct Daemon {
    pub process: Process,
    pub state_dir: PathBuf,
    pub runtime_dir: PathBuf,
    address: String,
}

impl Daemon {
    pub fn start(lab: &Lab, flags: &[&str]) -> Self {
        let mut command = Self::command(lab);
        Self::start_with(lab, command.arg("--exe").arg(lab.path("*")).args(flags))
    }

    /// The command that starts a daemon. The caller must add a selection or a PID namespace.
    pub fn command(lab: &Lab) -> Command {
        let mut command = memprofd();
        command.args(["daemon", "--listen", "127.0.0.1:0", "--state-dir"]).arg(lab.path("state"));
        command.arg("--runtime-dir").arg(lab.path("run"));
        command
    }

    pub fn start_with(lab: &Lab, command: &mut Command) -> Self {
        let mut process = Process::start(command);
        let log = process.await_stderr("memprofd: ready");
        let address = log.rsplit_once("http://").unwrap().1.trim().to_owned();
        Self { process, state_dir: lab.path("state"), runtime_dir: lab.path("run"), address }
    }

    pub fn client(&self, command: &str) -> Command {
        let mut client = memprofd();
        client.arg(command).arg("--runtime-dir").arg(&self.runtime_dir);
        client
    }

    /// Returns the entry of each process in `memprofd status`.
    pub fn processes(&self) -> Vec<Object> {
        let status = run(self.client("status").args(["--format", "json"])).stdout;
        serde_json::from_str::<Status>(&status).unwrap().processes
    }

    pub fn await_entry(&self, pid: u32, is_wanted: impl Fn(&Object) -> bool) -> Object {
        until(|| self.processes().into_iter().find(|it| it["pid"] == pid && is_wanted(it)))
    }

    pub fn await_state(&self, pid: u32, state: &str) -> Object {
        self.await_entry(pid, |entry| entry["state"] == state)
    }

    /// Starts `service.c`, and waits until it is probed.
    pub fn probed_service(&self, lab: &Lab) -> Service {
        let service = Service::start(&lab.build("gcc", "service.c"));
        self.await_state(service.pid(), "probed");
        service
    }

    pub fn snapshot(&self, pid: u32) -> Profile {
        let folder = run(self.client("snapshot").arg(pid.to_string())).stdout;
        Profile::all_under(folder.trim().as_ref()).remove(0)
    }

    pub fn stored(&self) -> Vec<Profile> {
        let folder = self.state_dir.join("profiles");
        let mut files = std::fs::read_dir(&folder).unwrap().flatten();
        let has_any = files.any(|entry| entry.path().join("heap.snapshot").exists());
        if has_any { Profile::all_under(&folder) } else { Vec::new() }
    }

    /// Connects to the HTTP server. Reads and writes have a deadline.
    pub fn connect_http(&self) -> TcpStream {
        let stream = TcpStream::connect(&self.address).unwrap();
        stream.set_read_timeout(Some(PATIENCE)).unwrap();
        stream.set_write_timeout(Some(PATIENCE)).unwrap();
        stream
    }

    pub fn control_socket(&self) -> PathBuf {
        self.runtime_dir.join(SOCKET)
    }

    /// Connects to the control socket. Reads and writes have a deadline.
    pub fn connect_control(&self) -> UnixStream {
        let stream = UnixStream::connect(self.control_socket()).unwrap();
        stream.set_read_timeout(Some(PATIENCE)).unwrap();
        stream.set_write_timeout(Some(PATIENCE)).unwrap();
        stream
    }

    /// Sends an HTTP request, and returns the status code and the body.
    pub fn request(&self, method: &str, path: &str) -> (u16, Vec<u8>) {
        let mut stream = self.connect_http();
        write!(stream, "{method} {path} HTTP/1.0\r\n\r\n").unwrap();
        let mut response = Vec::new();
        stream.read_to_end(&mut response).unwrap();
        let body = response.windows(4).position(|bytes| bytes == b"\r\n\r\n").unwrap() + 4;
        (str::from_utf8(&response[9..12]).unwrap().parse().unwrap(), response[body..].to_vec())
    }

    /// The value of the first series whose name and labels hold all of `parts`.
    pub fn metric(&self, parts: &[&str]) -> Option<f64> {
        let text = String::from_utf8(self.request("GET", "/metrics").1).unwrap();
        let mut series = text.lines().filter(|line| !line.starts_with('#'));
        let line = series.find(|line| parts.iter().all(|part| line.contains(part)))?;
        line.rsplit(' ').next()?.parse().ok()
    }

    pub fn stop(self) -> Finished {
        self.process.signal(Signal::SIGTERM);
        self.process.finish().succeeded()
    }
}
