//! The client side of the control socket.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use nix::sys::socket::{getsockopt, sockopt::PeerCredentials};
use profiler_capture::process::shares_pid_namespace;
use profiler_profile::snapshot::Snapshot;

use super::{HEARTBEAT_EVERY, Reply, Request, SOCKET, receive, send};
use crate::daemon::status::Status;

const MAX_REPLY: u64 = 256 << 20;

pub struct Client(BufReader<UnixStream>);

impl Client {
    pub fn connect(runtime_dir: &Path) -> Result<Self> {
        let socket = runtime_dir.join(SOCKET);
        let stream = UnixStream::connect(&socket);
        if stream.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::PermissionDenied) {
            bail!("only root may talk to the daemon; run memprofd with sudo");
        }
        let stream = stream.with_context(|| {
            format!(
                "no daemon answers at {}; start one, or give its --runtime-dir",
                socket.display()
            )
        })?;
        Ok(Self(BufReader::new(stream)))
    }

    pub fn ask(&mut self, request: &Request) -> Result<Reply> {
        // The daemon may have sent an error and hung up. That error says more than a broken pipe.
        let sent = send(self.0.get_ref(), request);
        let reply = self.reply()?;
        sent?;
        reply.context("the daemon left without an answer")
    }

    fn reply(&mut self) -> Result<Option<Reply>> {
        if self.0.fill_buf().is_err_and(|error| error.kind() == io::ErrorKind::WouldBlock) {
            bail!("the daemon does not answer; it may be stopped");
        }
        match receive(&mut self.0, MAX_REPLY)? {
            Some(Reply::Error { message }) => bail!(message),
            reply => Ok(reply),
        }
    }

    /// Fails if the daemon has not answered within `time`.
    pub fn status(&mut self, time: Duration) -> Result<Status> {
        self.0.get_ref().set_read_timeout(Some(time))?;
        match self.ask(&Request::Status)? {
            Reply::Status(status) => Ok(status),
            _ => bail!("the daemon sent no status"),
        }
    }

    pub fn peek(&mut self, pid: u32) -> Result<Snapshot> {
        send(self.0.get_ref(), &Request::Peek { pid })?;
        self.next_profile()?.context("the daemon sent no profile")
    }

    /// Whether the daemon is in our PID namespace, so that a pid means the same process to both.
    pub fn shares_pids(&self) -> bool {
        getsockopt(self.0.get_ref(), PeerCredentials)
            .is_ok_and(|daemon| shares_pid_namespace(daemon.pid() as u32))
    }

    /// Returns a clone of the socket. Shutting down its writing side ends an attach.
    pub fn stream(&self) -> io::Result<UnixStream> {
        self.0.get_ref().try_clone()
    }

    /// From now on, tells the daemon that this `attach` has not been stopped.
    pub fn start_heartbeats(&self) -> io::Result<()> {
        let mut stream = self.stream()?;
        let beat = move || {
            profiler_profile::os::set_thread_niceness(profiler_profile::os::URGENT);
            while stream.write_all(b"\n").is_ok() {
                std::thread::sleep(HEARTBEAT_EVERY);
            }
        };
        profiler_capture::thread::spawn("heartbeat", beat).map(drop)
    }

    /// Waits for the next profile of an attach. One arrives when its process or the attach ends.
    pub fn next_profile(&mut self) -> Result<Option<Snapshot>> {
        match self.reply()? {
            Some(Reply::Profile { bytes }) => {
                Ok(Some(Snapshot::read_from(self.0.by_ref().take(bytes))?))
            }
            _ => Ok(None),
        }
    }
}
