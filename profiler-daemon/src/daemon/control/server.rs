//! The server side of the control socket. Each connection has its own thread.

use std::fs::{self, Permissions};
use std::io::{self, BufReader, Cursor, Read, Write};
use std::net::Shutdown;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::mpsc::{self, Sender};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use nix::sys::socket::{getsockopt, sockopt::PeerCredentials};
use profiler_capture::Policy;
use profiler_capture::process::shares_pid_namespace;
use profiler_profile::snapshot::Snapshot;

use super::{MAX_REQUEST, MAX_SILENCE, Reply, Request, SOCKET, receive, send};
use crate::daemon::status::Status;

const MAX_CONNECTIONS: usize = 32;
const IO_TIMEOUT: Duration = Duration::from_secs(10);

/// What a connection asks of the daemon's loop.
pub enum Command {
    Status(Sender<Status>),
    Snapshot(Vec<u32>, Sender<Result<Vec<PathBuf>>>),
    /// The daemon drops the sender if the process has no profile.
    Peek(u32, Sender<Snapshot>),
    Attach {
        connection: u64,
        pids: Vec<u32>,
        policy: Policy,
        taken: Sender<Result<Vec<u32>>>,
        profiles: Sender<Snapshot>,
    },
    /// The `attach` has been stopped, or has been continued.
    Pause {
        connection: u64,
        is_paused: bool,
    },
    Detach {
        connection: u64,
    },
}

/// Removes the socket when dropped.
pub struct Server {
    socket: PathBuf,
    /// Each open connection keeps a clone of this, so the reference count tells how many there are.
    connections: Arc<()>,
}

impl Server {
    /// The caller has locked the directory, so any existing socket was left by a dead daemon.
    pub fn start(
        runtime_dir: &Path,
        deliver: impl Fn(Command) + Send + Sync + 'static,
    ) -> Result<Self> {
        let socket = runtime_dir.join(SOCKET);
        let _absent = fs::remove_file(&socket);
        let listener = UnixListener::bind(&socket)
            .with_context(|| format!("cannot create {}", socket.display()))?;
        fs::set_permissions(&socket, Permissions::from_mode(0o600))?;
        let (deliver, connections) = (Arc::new(deliver), Arc::new(()));
        let counter = Arc::downgrade(&connections);
        thread::Builder::new().name("control".into()).spawn(move || {
            for (id, stream) in (0..).zip(listener.incoming()) {
                let Ok(stream) = stream.inspect_err(|_| thread::sleep(Duration::from_millis(100)))
                else {
                    continue;
                };
                if counter.strong_count() > MAX_CONNECTIONS {
                    send_error(
                        &stream,
                        format!("the daemon has {MAX_CONNECTIONS} clients already"),
                    );
                    continue;
                }
                let (deliver, counted) = (Arc::clone(&deliver), counter.upgrade());
                let _refused = thread::Builder::new().name("control".into()).spawn(move || {
                    if let Err(error) = answer(&stream, id, &*deliver) {
                        send_error(&stream, format!("{error:#}"));
                    }
                    drop(counted);
                });
            }
        })?;
        Ok(Self { socket, connections })
    }

    pub fn has_clients(&self) -> bool {
        Arc::strong_count(&self.connections) > 1
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.socket);
    }
}

fn answer(stream: &UnixStream, id: u64, deliver: &(dyn Fn(Command) + Sync)) -> Result<()> {
    const STOPPING: &str = "the daemon is stopping";
    let peer = getsockopt(stream, PeerCredentials)?;
    ensure!(peer.uid() == 0, "only root may talk to the daemon");
    stream.set_read_timeout(Some(IO_TIMEOUT))?;
    stream.set_write_timeout(Some(IO_TIMEOUT))?;
    match receive(&mut BufReader::new(stream), MAX_REQUEST).context("bad request")? {
        None => Ok(()),
        Some(Request::Status) => {
            let (reply, status) = mpsc::channel();
            deliver(Command::Status(reply));
            send(stream, &Reply::Status(status.recv().context(STOPPING)?))
        }
        Some(Request::Snapshot { pids }) => {
            let (reply, folders) = mpsc::channel();
            deliver(Command::Snapshot(pids, reply));
            send(stream, &Reply::Written { folders: folders.recv().context(STOPPING)?? })
        }
        Some(Request::Peek { pid }) => {
            let (reply, profile) = mpsc::channel();
            deliver(Command::Peek(pid, reply));
            let absent = || format!("process {pid} has ended, or has not been probed yet");
            send_profile(stream, &profile.recv().ok().with_context(absent)?)
        }
        Some(Request::Attach { mut pids, policy }) => {
            // A pid from another PID namespace would mean a different process here.
            if !shares_pid_namespace(peer.pid() as u32) {
                pids.clear();
            }
            let ((taken, accepted), (profiles, finished)) = (mpsc::channel(), mpsc::channel());
            deliver(Command::Attach { connection: id, pids, policy, taken, profiles });
            let pids = accepted.recv().context(STOPPING)??;
            stream.set_read_timeout(Some(MAX_SILENCE))?;
            thread::scope(|scope| {
                scope.spawn(|| {
                    watch_heartbeats(stream, |is_paused| {
                        deliver(Command::Pause { connection: id, is_paused })
                    });
                    deliver(Command::Detach { connection: id });
                });
                let sent = send(stream, &Reply::Attached { pids }).and_then(|()| {
                    finished.iter().try_for_each(|snapshot| send_profile(stream, &snapshot))
                });
                let _ = stream.shutdown(Shutdown::Both);
                sent
            })
        }
    }
}

/// Returns when the client has hung up.
fn watch_heartbeats(mut stream: &UnixStream, pause: impl Fn(bool)) {
    let mut is_paused = false;
    loop {
        let is_silent = match stream.read(&mut [0; 64]).map_err(|error| error.kind()) {
            Ok(1..) => false,
            Err(io::ErrorKind::WouldBlock) => true,
            Err(io::ErrorKind::Interrupted) => continue,
            _ => return,
        };
        if std::mem::replace(&mut is_paused, is_silent) != is_silent {
            pause(is_paused);
        }
    }
}

/// A failure to send is ignored, because the client may already be gone.
fn send_error(stream: &UnixStream, message: String) {
    let _ = send(stream, &Reply::Error { message });
}

fn send_profile(mut stream: &UnixStream, snapshot: &Snapshot) -> Result<()> {
    let mut file = Cursor::new(Vec::new());
    snapshot.write_to(&mut file)?;
    send(stream, &Reply::Profile { bytes: file.get_ref().len() as u64 })?;
    Ok(stream.write_all(file.get_ref())?)
}
