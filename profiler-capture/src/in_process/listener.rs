//! The thread that gives each new process image a ring and a follower, and notices its end.

use std::fs::{self, Permissions};
use std::io::IoSlice;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use nix::fcntl::AT_FDCWD;
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags};
use nix::sys::socket::{ControlMessage, MsgFlags, getsockopt, sendmsg, sockopt};
use nix::sys::stat::{UtimensatFlags, utimensat};
use nix::sys::time::TimeSpec;
use profiler_common::shim::ring::PATIENCE_NS;
use profiler_profile::os;
use profiler_profile::snapshot::Ending;
use rustc_hash::FxHashMap;

use super::follower::{Follower, Link};

use super::{Shared, reach};
use crate::process::{self, ProcessImage};
use crate::shared_ring::SharedRing;
use crate::source::ImageId;
use crate::wake::Waker;

/// A process that waits for its ring sees by the socket's time that the recorder still runs.
const TOUCH_EVERY_MS: u8 = 100;

/// While more last profiles than this wait to be written, new processes wait too.
const MAX_WAITING_PROFILES: usize = 16;

/// Stands for the socket and the waker among the pids.
const NO_PID: u64 = 0;

/// Only who knows its path can connect, and the command gets that in its environment.
pub struct Socket {
    listener: UnixListener,
    pub path: PathBuf,
    _folder: tempfile::TempDir,
}

impl Socket {
    pub fn bind() -> Result<Self> {
        let bind = || {
            let folder = tempfile::TempDir::with_prefix("memprofd-")?;
            let mut secret = [0; 12];
            rustix::rand::getrandom(&mut secret, rustix::rand::GetRandomFlags::empty())?;
            // Every user can see the name that a socket was bound to.
            let [public, path] =
                ["0".repeat(24), hex::encode(secret)].map(|it| folder.path().join(it));
            let listener = UnixListener::bind(&public)?;
            listener.set_nonblocking(true)?;
            fs::rename(&public, &path)?;
            // The command's processes may become any user.
            fs::set_permissions(&path, Permissions::from_mode(0o666))?;
            fs::set_permissions(folder.path(), Permissions::from_mode(0o711))?;
            anyhow::Ok(Self { listener, path, _folder: folder })
        };
        bind().with_context(|| {
            format!(
                "cannot make a socket in {:?}; set TMPDIR to a short path that you can write to",
                std::env::temp_dir()
            )
        })
    }
}

pub struct Listener {
    shared: Arc<Shared>,
    epoll: Epoll,
    /// The pidfds of the processes that have connected.
    exits: FxHashMap<u32, OwnedFd>,
    images: u32,
    /// When the socket was last touched, and whether it has ever been too long ago.
    touched: Instant,
    has_stalled: bool,
}

impl Listener {
    pub fn new(shared: Arc<Shared>) -> Result<Self> {
        let epoll = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?;
        Ok(Self {
            shared,
            epoll,
            exits: FxHashMap::default(),
            images: 0,
            touched: Instant::now(),
            has_stalled: false,
        })
    }

    /// Returns after `stop` has been woken, when every follower has been told to end.
    pub fn run(mut self, socket: &Socket, stop: &Waker) -> Result<()> {
        let edge = EpollEvent::new(EpollFlags::EPOLLIN | EpollFlags::EPOLLET, NO_PID);
        self.epoll.add(&socket.listener, edge)?;
        self.epoll.add(stop, edge)?;
        let mut events = [EpollEvent::empty(); 64];
        loop {
            let is_last = self.shared.is_stopping.load(Relaxed);
            let is_backlogged = || self.shared.waiting_profiles.amount() > MAX_WAITING_PROFILES;
            let timeout_ms = if is_last {
                0
            } else if is_backlogged() {
                1
            } else {
                TOUCH_EVERY_MS
            };
            let count = self.epoll.wait(&mut events, timeout_ms).unwrap_or(0);
            for event in &events[..count] {
                self.end(event.data() as u32, Ending::Exited);
            }
            self.touch(socket);
            while (is_last || self.shared.waiting_profiles.amount() <= MAX_WAITING_PROFILES)
                && let Ok((stream, _)) = socket.listener.accept()
            {
                self.accept(stream);
                self.touch(socket);
            }
            if is_last && count < events.len() {
                break;
            }
        }
        for pid in Vec::from_iter(self.exits.keys().copied()) {
            let is_running = process::stat(pid).is_ok_and(|it| it.state != 'Z');
            self.end(pid, if is_running { Ending::Detached } else { Ending::Exited });
        }
        Ok(())
    }

    fn touch(&mut self, socket: &Socket) {
        let (now, flags) = (TimeSpec::UTIME_NOW, UtimensatFlags::NoFollowSymlink);
        let _may_have_been_removed = utimensat(AT_FDCWD, &socket.path, &now, &now, flags);
        let pause = std::mem::replace(&mut self.touched, Instant::now()).elapsed();
        self.has_stalled |= pause > Duration::from_nanos(PATIENCE_NS / 2);
    }

    fn end(&mut self, pid: u32, ending: Ending) {
        if let Some(exit) = self.exits.remove(&pid) {
            let _closed_anyway = self.epoll.delete(exit);
            self.shared.images.end(pid, ending);
        }
    }

    /// A process that gets no ring runs on without one.
    fn accept(&mut self, stream: UnixStream) {
        let Ok(peer) = getsockopt(&stream, sockopt::PeerCredentials) else { return };
        let pid = peer.pid() as u32;
        self.shared.images.note_connection(process::pids_of(pid));
        if !self.shared.images.is_probed(pid)
            && let Err(error) = self.follow(stream, pid)
        {
            warn_of_failure(&self.shared, pid, &error, self.has_stalled);
        }
    }

    fn follow(&mut self, stream: UnixStream, pid: u32) -> Result<()> {
        let exit = process::open_pidfd(pid)?;
        self.epoll.add(&exit, EpollEvent::new(EpollFlags::EPOLLIN, pid.into()))?;
        self.exits.insert(pid, exit).into_iter().for_each(|old| _ = self.epoll.delete(old));
        let exec_count = self.shared.images.replace(pid, 0);
        let (image, shared) =
            (ProcessImage::read_labelled(pid, exec_count)?, Arc::clone(&self.shared));
        let (ring, memory) =
            SharedRing::new(shared.ring_bytes, shared.config.sample_bytes, shared.uses_counter)
                .context("cannot make its ring")?;
        let link = Arc::new(Link::new(ring));
        self.images = self.images % (u32::MAX >> 2) + 1;
        let (id, running) = (ImageId { pid, number: self.images }, shared.followers.add(1));
        shared.images.begin(pid, Some(&link));
        let has_stalled = self.has_stalled;
        crate::thread::spawn("follower", move || {
            let follower = follow_image(&shared, link, id, image, stream, memory);
            if let Err(error) = &follower {
                warn_of_failure(&shared, pid, error, has_stalled);
            }
            // Nobody need wait while its heap is freed.
            drop((running, follower));
        })?;
        Ok(())
    }
}

fn follow_image(
    shared: &Arc<Shared>,
    link: Arc<Link>,
    id: ImageId,
    image: ProcessImage,
    stream: UnixStream,
    memory: OwnedFd,
) -> Result<Option<Follower>> {
    let file =
        shared.files.get(&process::open_executable(id.pid)?, &image.root, &image.info.exe)?;
    shared.keep_searched(Arc::clone(&file));

    if let Some(obstacle) = reach::of_executable(&file) {
        shared.warn_of(&image.info.exe, obstacle);
        return Ok(None);
    }
    os::set_thread_niceness(os::URGENT);
    let bytes = link.ring.bytes().to_ne_bytes();
    let mut follower = Follower::new(shared, link, id, image, &file)?;
    drop(file);
    let (ended, records) = follower.run(move || {
        let rights = [ControlMessage::ScmRights(&[memory.as_raw_fd()])];
        // If it fails, the ring is never accepted.
        let _ = sendmsg::<()>(
            stream.as_raw_fd(),
            &[IoSlice::new(&bytes)],
            &rights,
            MsgFlags::MSG_NOSIGNAL,
            None,
        );
    });
    if ended.is_none() {
        let cause = "it has not taken its ring, for lack of address space or descriptors, or as memprofd was too slow";
        shared.warn_once(cause.into(), format!("process {} is not profiled", id.pid));
    }
    shared.deliver(ended, records);
    Ok(Some(follower))
}

/// Unless the listener has stalled, a process that has gone was killed while it waited for its ring.
fn warn_of_failure(shared: &Shared, pid: u32, error: &anyhow::Error, has_stalled: bool) {
    // Without a descriptor to spare, nothing can be read of it.
    let is_there = std::fs::exists(format!("/proc/{pid}")).unwrap_or(true);
    if process::stat(pid).map_or(is_there, |it| it.state != 'Z' && it.vsize != 0) {
        shared.warn_once(format!("{error:#}"), format!("process {pid} is not profiled"));
    } else if has_stalled {
        shared.warn_once(
            "memprofd was too slow to answer".into(),
            format!("process {pid} is not profiled"),
        );
    }
}
