//! The child process, which parses the files of one module and exits.
//!
//! Standard input is a socket that passes file descriptors: the request, and optionally the
//! module's file and the target's root. The request, and the answer on standard output, are
//! snapshots of that one module. Finally the worker sends its peak memory on the socket.

use std::fs::File;
use std::io::{self, IoSliceMut, Write};
use std::os::fd::{AsFd, AsRawFd, FromRawFd, RawFd};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use nix::sys::prctl;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::sys::signal::{SigSet, Signal};
use nix::sys::socket::{ControlMessageOwned, MsgFlags, recvmsg};

use super::{ModuleSource, cache, module};
use crate::snapshot::{MAX_NAME_BYTES, Snapshot};

/// The hidden subcommand that runs [`serve`].
pub const WORKER_COMMAND: &str = "symbolize-worker";

#[derive(clap::Args, Clone, Debug, Default)]
pub struct WorkerOptions {
    #[arg(long = "debug-dir")]
    pub(super) debug_dirs: Vec<PathBuf>,
    #[arg(long)]
    pub(super) symbol_tables_only: bool,
    #[arg(long)]
    pub(super) names_only: bool,
    #[arg(long)]
    pub(super) debuginfod_urls: Option<String>,
    #[arg(long)]
    pub(super) memory_bytes: u64,
}

pub fn serve(options: &WorkerOptions) -> Result<()> {
    let mut parent = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    confine(options.memory_bytes)?;
    // This fails if the parent died before the parent-death signal was set up.
    parent.write_all(b" ")?;

    let mut files = receive_files(&parent)?.into_iter();
    let mut snapshot = Snapshot::read_from(files.next().context("there is no request")?)?;
    let mut files = files.map(Arc::new);
    let source = files.next().map(|file| ModuleSource { file, root: files.next() });
    let module = snapshot.modules.first().context("the request has no module")?;
    module::symbolize(module, source.as_ref(), options, &mut snapshot.locations)?;

    // The parent keeps the answer in memory, so its size must be bounded.
    let bytes: usize = snapshot.locations.iter().map(cache::bytes_of).sum();
    ensure!(bytes <= MAX_NAME_BYTES, "its names take more than {} MiB", MAX_NAME_BYTES >> 20);
    snapshot.write_to(File::from(io::stdout().as_fd().try_clone_to_owned()?))?;
    Ok(write!(parent, "{}", crate::os::peak_resident_bytes()?)?)
}

fn confine(memory_bytes: u64) -> Result<()> {
    prctl::set_pdeathsig(Signal::SIGKILL)?;
    // systemd sends SIGTERM to the whole service, whose last profiles must still be symbolized.
    SigSet::from(Signal::SIGTERM).thread_block()?;
    prctl::set_no_new_privs()?;
    prctl::set_name(c"memprofd-names")?;
    setrlimit(Resource::RLIMIT_CORE, 0, 0)?;
    // Unlike the limit on address space, this one leaves out the mapped files.
    let limit = memory_bytes.min(getrlimit(Resource::RLIMIT_DATA)?.0);
    let limit = container_limit().map_or(limit, |bytes| limit.min(bytes / 2));
    setrlimit(Resource::RLIMIT_DATA, limit, limit)?;
    // Ask the OOM killer to take the worker first. This is optional, since /proc may be read-only.
    let _ = std::fs::write("/proc/self/oom_score_adj", "1000");
    // The limit does not hold for a core that is piped, and exec has undone the parent's setting.
    prctl::set_dumpable(false)?;
    Ok(())
}

/// The memory limit of a container in which the OOM killer takes all processes together, as it does
/// in Kubernetes. There a large debug file could end the daemon, and again after each restart.
fn container_limit() -> Option<u64> {
    let setting = |name| std::fs::read_to_string(format!("/sys/fs/cgroup/memory.{name}")).ok();
    setting("oom.group").filter(|it| it.trim() == "1")?;
    setting("max")?.trim().parse().ok()
}

fn receive_files(socket: &UnixStream) -> Result<Vec<File>> {
    let (mut byte, mut space) = ([0], nix::cmsg_space!([RawFd; 3]));
    let mut data = [IoSliceMut::new(&mut byte)];
    let flags = MsgFlags::MSG_CMSG_CLOEXEC;
    let message = recvmsg::<()>(socket.as_raw_fd(), &mut data, Some(&mut space), flags)?;
    let Some(ControlMessageOwned::ScmRights(descriptors)) = message.cmsgs()?.next() else {
        return Ok(vec![]);
    };
    // SAFETY: the kernel has just made these descriptors, and nothing else knows of them.
    Ok(descriptors.into_iter().map(|it| unsafe { File::from_raw_fd(it) }).collect())
}
