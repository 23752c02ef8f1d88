//! Programs that run beside a task, and waiting for what they do.

use std::fs::{self, File};
use std::os::unix::process::CommandExt as _;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};
use std::{io, thread};

use anyhow::{Context, Result, anyhow, bail, ensure};

use crate::command::CommandExt;

const DEADLINE: Duration = Duration::from_secs(90);
const POLL: Duration = Duration::from_millis(100);

/// Repeats `attempt` until it succeeds. After the deadline, fails with its last error.
pub fn eventually<T>(attempt: impl FnMut() -> Result<T>) -> Result<T> {
    eventually_every(POLL, attempt)
}

/// Like [`eventually`], with a chosen pause between the attempts.
pub fn eventually_every<T>(pause: Duration, mut attempt: impl FnMut() -> Result<T>) -> Result<T> {
    let start = Instant::now();
    loop {
        match attempt() {
            Err(_) if start.elapsed() < DEADLINE => thread::sleep(pause),
            result => return result.with_context(|| format!("after {DEADLINE:?}")),
        }
    }
}

/// A child whose output goes to a file. It is killed when dropped, or when this thread ends.
pub struct Background {
    child: Child,
    log: PathBuf,
}

impl Background {
    pub fn start(command: &mut Command, log: &Path) -> Result<Self> {
        Self::start_with_input(command, Stdio::null(), log)
    }

    pub fn start_with_input(command: &mut Command, input: Stdio, log: &Path) -> Result<Self> {
        let file = File::create(log)?;
        command.stdin(input).stdout(file.try_clone()?).stderr(file);
        // SAFETY: prctl is safe between fork and exec, and takes no pointer here.
        unsafe {
            command.pre_exec(|| match libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL) {
                0 => Ok(()),
                _ => Err(io::Error::last_os_error()),
            });
        }
        let child =
            command.spawn().with_context(|| format!("cannot start `{}`", command.line()))?;
        Ok(Self { child, log: log.to_owned() })
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    pub fn is_running(&mut self) -> Result<bool> {
        Ok(self.child.try_wait()?.is_none())
    }

    /// `None` while it runs.
    pub fn status(&mut self) -> Result<Option<ExitStatus>> {
        Ok(self.child.try_wait()?)
    }

    pub fn cpu_seconds(&self) -> Result<f64> {
        let (mut clock, mut time) = (0, libc::timespec { tv_sec: 0, tv_nsec: 0 });
        // SAFETY: both pointers are to locals of the right type.
        let failed = unsafe {
            libc::clock_getcpuclockid(self.pid().cast_signed(), &mut clock) != 0
                || libc::clock_gettime(clock, &mut time) != 0
        };
        ensure!(!failed, "no CPU time: {}", io::Error::last_os_error());
        Ok(time.tv_sec as f64 + time.tv_nsec as f64 / 1e9)
    }

    pub fn output(&self) -> Result<String> {
        Ok(String::from_utf8_lossy(&fs::read(&self.log)?).into_owned())
    }

    /// Waits for a whole line that holds `marker`, and returns the rest of it.
    pub fn await_line(&mut self, marker: &str) -> Result<String> {
        eventually(|| {
            let ended = self.child.try_wait()?;
            let output = self.output()?;
            let line = output.split_once(marker).and_then(|(_, rest)| rest.split_once('\n'));
            match (line, ended) {
                (Some((rest, _)), _) => Ok(Ok(rest.to_owned())),
                (None, Some(status)) => Ok(Err(anyhow!("ended with {status}:\n{output}"))),
                (None, None) => bail!("no `{marker}` in:\n{output}"),
            }
        })?
    }

    /// Sends a signal, unless the program has ended.
    pub fn signal(&mut self, signal: i32) -> Result<()> {
        if self.child.try_wait()?.is_none() {
            // SAFETY: kill takes no pointer, and the pid is ours until we have waited for it.
            unsafe { libc::kill(self.pid().cast_signed(), signal) };
        }
        Ok(())
    }

    /// Sends SIGTERM, and fails unless the program then succeeds.
    pub fn stop(mut self) -> Result<()> {
        self.terminate()
    }

    /// Like [`stop`](Self::stop), but the output can still be read.
    pub fn terminate(&mut self) -> Result<()> {
        self.signal(libc::SIGTERM)?;
        let status = eventually(|| self.child.try_wait()?.context("SIGTERM did not end it"))?;
        ensure!(status.success(), "ended with {status}:\n{}", self.output()?);
        Ok(())
    }
}

impl Drop for Background {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
