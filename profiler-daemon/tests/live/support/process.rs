//! Child processes whose every wait has a deadline, and which do not outlive their test.

use std::io::{BufRead, BufReader, Read, Write};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::time::{Duration, Instant};
use std::{fmt, fs, thread};

use nix::sys::signal::{Signal, kill, killpg};
use nix::sys::wait::{Id, WaitPidFlag, WaitStatus, waitid};
use nix::unistd::Pid;

/// The deadline of every wait. Only a hang should reach it, even on a busy or emulated machine.
pub const PATIENCE: Duration = Duration::from_secs(240);

#[derive(Clone, Copy, PartialEq)]
enum Stream {
    Stdout,
    Stderr,
}

pub struct Process {
    child: Child,
    command: String,
    lines: Receiver<(Stream, String)>,
    stdout: String,
    stderr: String,
}

pub struct Finished {
    command: String,
    pub status: ExitStatus,
    pub stdout: String,
    pub stderr: String,
}

/// Runs a command, with no input, and demands that it succeeds.
pub fn run(command: &mut Command) -> Finished {
    Process::start(command).finish().succeeded()
}

/// Calls `ask` until it returns a value, and fails at the deadline.
#[track_caller]
pub fn until<T>(ask: impl FnMut() -> Option<T>) -> T {
    poll_every(Duration::from_millis(50), ask)
}

/// Like [`until`], with a chosen pause between the calls.
#[track_caller]
pub fn poll_every<T>(pause: Duration, mut ask: impl FnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + PATIENCE;
    loop {
        if let Some(answer) = ask() {
            return answer;
        }
        assert!(Instant::now() < deadline, "still waiting after {PATIENCE:?}");
        thread::sleep(pause);
    }
}

pub fn maps(pid: u32) -> String {
    fs::read_to_string(format!("/proc/{pid}/maps")).unwrap()
}

/// Whether it maps a ring that the shim has made for its samples.
pub fn maps_ring(pid: u32) -> bool {
    maps(pid).contains("memprofd-samples")
}

impl Process {
    pub fn start(command: &mut Command) -> Self {
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut child = command.process_group(0).spawn().unwrap_or_else(|error| {
            panic!("cannot start {command:?}: {error}; scripts/test installs the tests' tools")
        });
        let (sender, lines) = mpsc::channel();
        forward_lines(child.stdout.take().unwrap(), Stream::Stdout, sender.clone());
        forward_lines(child.stderr.take().unwrap(), Stream::Stderr, sender);
        let command = format!("{command:?}");
        Self { child, command, lines, stdout: String::new(), stderr: String::new() }
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    pub fn send(&mut self, input: &str) {
        self.child.stdin.as_mut().unwrap().write_all(input.as_bytes()).unwrap();
    }

    pub fn close_input(&mut self) {
        self.child.stdin = None;
    }

    /// Sends each letter to a fixture that prints "done" after a command, and waits for that.
    pub fn obey(&mut self, letters: &str) {
        self.send(letters);
        letters.chars().for_each(|_| _ = self.await_stdout("done"));
    }

    pub fn signal(&self, signal: Signal) {
        kill(self.nix_pid(), signal).unwrap();
    }

    /// Returns once every thread has stopped.
    pub fn stop(&self) {
        self.stop_by(Signal::SIGSTOP);
    }

    pub fn stop_by(&self, signal: Signal) {
        self.signal(signal);
        let flags = WaitPidFlag::WSTOPPED | WaitPidFlag::WEXITED | WaitPidFlag::WNOWAIT;
        let status = until(|| {
            let status = waitid(Id::Pid(self.nix_pid()), flags | WaitPidFlag::WNOHANG).unwrap();
            (status != WaitStatus::StillAlive).then_some(status)
        });
        assert!(status == WaitStatus::Stopped(self.nix_pid(), signal), "{status:?}: {self}");
    }

    /// Waits for the next line that starts with `prefix`, and returns all output so far.
    pub fn await_stdout(&mut self, prefix: &str) -> &str {
        self.await_line(Stream::Stdout, prefix);
        &self.stdout
    }

    pub fn await_stderr(&mut self, prefix: &str) -> &str {
        self.await_line(Stream::Stderr, prefix);
        &self.stderr
    }

    /// Closes the standard input, and waits for the exit.
    pub fn finish(mut self) -> Finished {
        self.child.stdin = None;
        let deadline = Instant::now() + PATIENCE;
        while self.next_line(deadline).is_some() {}
        Finished {
            status: poll_every(Duration::from_millis(1), || self.child.try_wait().unwrap()),
            command: self.command.clone(),
            stdout: self.stdout.clone(),
            stderr: self.stderr.clone(),
        }
    }

    fn await_line(&mut self, wanted: Stream, prefix: &str) {
        let deadline = Instant::now() + PATIENCE;
        while let Some((stream, line)) = self.next_line(deadline) {
            if stream == wanted && line.starts_with(prefix) {
                return;
            }
        }
        panic!("ended without saying {prefix:?}: {self}");
    }

    /// Returns `None` when both streams have ended.
    fn next_line(&mut self, deadline: Instant) -> Option<(Stream, String)> {
        match self.lines.recv_timeout(deadline.saturating_duration_since(Instant::now())) {
            Ok((stream, line)) => {
                match stream {
                    Stream::Stdout => self.stdout.push_str(&line),
                    Stream::Stderr => self.stderr.push_str(&line),
                }
                Some((stream, line))
            }
            Err(RecvTimeoutError::Disconnected) => None,
            Err(RecvTimeoutError::Timeout) => panic!("still waiting after {PATIENCE:?}: {self}"),
        }
    }

    fn nix_pid(&self) -> Pid {
        Pid::from_raw(self.pid().cast_signed())
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        // The child's id cannot be reused until it is reaped, so this kills only its own group.
        if matches!(self.child.try_wait(), Ok(None)) {
            killpg(self.nix_pid(), Signal::SIGKILL).ok();
            self.child.wait().ok();
        }
    }
}

impl Finished {
    #[track_caller]
    pub fn succeeded(self) -> Self {
        assert!(self.status.success(), "{self}");
        self
    }
}

fn forward_lines(pipe: impl Read + Send + 'static, stream: Stream, to: Sender<(Stream, String)>) {
    thread::spawn(move || {
        let mut reader = BufReader::new(pipe);
        let mut line = Vec::new();
        while reader.read_until(b'\n', &mut line).is_ok_and(|length| length > 0) {
            to.send((stream, String::from_utf8_lossy(&line).into_owned())).ok();
            line.clear();
        }
    });
}

impl fmt::Display for Process {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}\n-- stdout\n{}-- stderr\n{}", self.command, self.stdout, self.stderr)
    }
}

impl fmt::Display for Finished {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Self { command, status, stdout, stderr } = self;
        write!(f, "{command}\n{status}\n-- stdout\n{stdout}-- stderr\n{stderr}")
    }
}
