//! Starts one worker process, and waits for its answer with a timeout.

use std::fs::File;
use std::io::{self, BufRead, BufReader, IoSlice, Read, Seek};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command};

use anyhow::{Context, Result, bail};
use nix::sys::memfd::{MFdFlags, memfd_create};
use nix::sys::signal::{Signal, killpg};
use nix::sys::socket::{ControlMessage, MsgFlags, sendmsg};
use nix::unistd::Pid;

use super::{ModuleSource, Settings, WORKER_COMMAND};
use crate::snapshot::{Location, Module, Snapshot};

const MAX_WARNING_BYTES: u64 = 400;

pub struct Job<'a> {
    pub module: &'a Module,
    pub source: Option<&'a ModuleSource>,
    pub offsets: &'a [u64],
    pub symbol_tables_only: bool,
    pub names_only: bool,
}

pub struct Answer {
    pub locations: Vec<Location>,
    /// Describes what the worker could not read and skipped.
    pub warning: Option<String>,
    pub peak_rss_bytes: u64,
}

/// A worker process, and the in-memory files that it writes to.
pub struct Worker {
    child: Child,
    socket: UnixStream,
    answer: File,
    stderr: File,
}

impl Worker {
    /// An error here is not the module's fault.
    pub fn start(settings: &Settings, job: &Job) -> Result<Self> {
        let (socket, theirs) = UnixStream::pair()?;
        let (request, answer, stderr) = (request(job)?, memory_file()?, memory_file()?);
        let mut descriptors = vec![request.as_raw_fd()];
        if let Some(ModuleSource { file, root }) = job.source {
            descriptors.push(file.as_raw_fd());
            descriptors.extend(root.as_ref().map(|root| root.as_raw_fd()));
        }
        let rights = [ControlMessage::ScmRights(&descriptors)];
        sendmsg::<()>(socket.as_raw_fd(), &[IoSlice::new(b" ")], &rights, MsgFlags::empty(), None)?;
        socket.set_read_timeout(Some(settings.time))?;

        let mut command = Command::new(&settings.program);
        command.arg0("memprofd").arg(WORKER_COMMAND);
        command.arg(format!("--memory-bytes={}", settings.memory_bytes));
        command.args(job.symbol_tables_only.then_some("--symbol-tables-only"));
        command.args(job.names_only.then_some("--names-only"));
        command.args(settings.debuginfod_urls.iter().map(|it| format!("--debuginfod-urls={it}")));
        for folder in &settings.debug_dirs {
            command.arg("--debug-dir").arg(std::path::absolute(folder)?);
        }
        // The worker gets its own process group, so that Ctrl-C leaves the last profile symbolized.
        command.process_group(0);
        command.env("MEMPROFD_LOG", "memprofd=warn,profiler=warn").env("RUST_BACKTRACE", "0");
        command.stdin(OwnedFd::from(theirs));
        let child = command.stdout(answer.try_clone()?).stderr(stderr.try_clone()?).spawn()?;
        Ok(Self { child, socket, answer, stderr })
    }

    pub fn finish(mut self) -> Result<Answer> {
        let mut peak = String::new();
        let read = self.socket.read_to_string(&mut peak);
        if read.is_err_and(|error| error.kind() == io::ErrorKind::WouldBlock) {
            killpg(Pid::from_raw(self.child.id() as i32), Signal::SIGKILL)?;
            // A hung file system can block even a killed process, so another thread reaps it.
            std::thread::Builder::new().spawn(move || self.child.wait())?;
            bail!("reading it takes too long");
        }
        let status = self.child.wait()?;
        let warning = first_line(self.stderr);
        let Ok(peak_rss_bytes) = peak.trim().parse() else {
            bail!(warning.unwrap_or(format!("its parser ended with {status}")));
        };
        self.answer.rewind()?;
        let answer = Snapshot::read_from(self.answer).context("its parser's answer is damaged")?;
        Ok(Answer { locations: answer.locations, warning, peak_rss_bytes })
    }
}

fn request(job: &Job) -> Result<File> {
    let snapshot = Snapshot::of_offsets(job.module.clone(), job.offsets.iter().copied());
    let mut file = memory_file()?;
    snapshot.write_to(&file)?;
    file.rewind()?;
    Ok(file)
}

fn memory_file() -> Result<File> {
    Ok(memfd_create(c"memprofd-names", MFdFlags::MFD_CLOEXEC)?.into())
}

/// The line may quote the parsed file, so control characters are removed.
fn first_line(mut file: File) -> Option<String> {
    file.rewind().ok()?;
    let mut lines = BufReader::new(file.take(MAX_WARNING_BYTES)).split(b'\n').map_while(Result::ok);
    let line = lines.find(|line| !line.is_empty())?;
    let line = String::from_utf8_lossy(&line);
    Some(line.trim_start_matches("memprofd: ").replace(char::is_control, ""))
}
