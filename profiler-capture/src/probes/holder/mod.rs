//! The holder: a child process that has the only descriptors of the links and perf events.
//!
//! memprofd renews the holder's lease several times a second. When the lease runs out, a kernel
//! timer kills the holder, and its exit removes the probes. That works while memprofd is stopped or
//! stuck, and also while the whole cgroup is frozen, because `SIGKILL` ends a frozen process.

mod held;
mod message;
mod server;

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::{Context, Result};
use profiler_profile::os::monotonic_ns;
use rustix::net::{RecvFlags, SendFlags, Shutdown, recv, send, shutdown};

pub use held::Held;
pub use server::serve;

/// The hidden command that runs [`serve`].
pub const COMMAND: &str = "hold-probes";

pub const RENEW_EVERY: Duration = Duration::from_millis(100);

/// It leaves a third of a second for three perf links to close within the promised second.
pub const LEASE: Duration = Duration::from_millis(650);

/// An exit closes a table's links one by one, and each waits for the kernel. So the holder has
/// several threads, each with a table of descriptors of its own.
const TABLES: usize = 48;

pub struct Holder {
    control: OwnedFd,
    tables: Vec<OwnedFd>,
    /// The end of the lease, as the holder has confirmed it.
    expires_ns: AtomicU64,
    dismissed_ns: AtomicU64,
    next_key: AtomicU64,
    process: Mutex<Child>,
}

impl Holder {
    pub fn start() -> Result<Arc<Self>> {
        let (control, theirs) = message::pair()?;
        let pairs = (0..TABLES).map(|_| message::pair()).collect::<io::Result<Vec<_>>>()?;
        let (tables, their_tables): (Vec<_>, Vec<_>) = pairs.into_iter().unzip();
        message::send(&control, [0; 2], &Vec::from_iter(their_tables.iter().map(AsFd::as_fd)))?;
        // In a process group of its own, it gets no signal from the terminal.
        let process = Command::new("/proc/self/exe")
            .arg0("memprofd")
            .arg(COMMAND)
            .process_group(0)
            .stdin(theirs)
            .stdout(Stdio::null())
            .spawn()
            .context("cannot start the process that holds the probes")?;
        let ((expires_ns, next_key), dismissed_ns) = (Default::default(), u64::MAX.into());
        let holder =
            Self { control, tables, expires_ns, dismissed_ns, next_key, process: process.into() };
        // It says that it is ready, and then confirms its first lease.
        let is_ready = holder.read_confirmation(RecvFlags::empty());
        holder.renew();
        let has_started = is_ready && holder.read_confirmation(RecvFlags::empty());
        has_started.then(|| holder.into()).context("the process that holds the probes has ended")
    }

    pub fn renew(&self) {
        while self.read_confirmation(RecvFlags::DONTWAIT) {}
        let deadline = (monotonic_ns() + LEASE.as_nanos() as u64).to_ne_bytes();
        if send(&self.control, &deadline, SendFlags::DONTWAIT | SendFlags::NOSIGNAL).is_err() {
            self.dismiss();
        }
    }

    fn read_confirmation(&self, flags: RecvFlags) -> bool {
        let mut deadline = [0; 8];
        let read = rustix::io::retry_on_intr(|| recv(&self.control, &mut deadline, flags));
        self.expires_ns.fetch_max(u64::from_ne_bytes(deadline), Relaxed);
        read.is_ok_and(|(bytes, _)| bytes > 0)
    }

    /// When the lease ran out, if it has by `now_ns`. Until then, all probes were on.
    pub fn expired_at(&self, now_ns: u64) -> Option<u64> {
        let end_ns = || self.expires_ns.load(Relaxed).min(self.dismissed_ns.load(Relaxed));
        let expired = || Some(end_ns()).filter(|&it| it <= now_ns);
        expired()?;
        while self.read_confirmation(RecvFlags::DONTWAIT) {}
        expired()
    }

    /// Makes the holder exit.
    pub fn dismiss(&self) {
        self.dismissed_ns.fetch_min(monotonic_ns(), Relaxed);
        let _has_died = shutdown(&self.control, Shutdown::Both);
    }

    /// Returns when the holder has exited, and so has removed all its probes.
    pub fn await_exit(&self) {
        self.dismiss();
        let _ = self.process.lock().unwrap().wait();
    }

    /// Table 0 takes what may be closed last.
    fn table(&self, key: u64, is_urgent: bool) -> BorrowedFd<'_> {
        self.tables[if is_urgent { 1 + key as usize % (TABLES - 1) } else { 0 }].as_fd()
    }
}

impl Drop for Holder {
    fn drop(&mut self) {
        self.await_exit();
    }
}
