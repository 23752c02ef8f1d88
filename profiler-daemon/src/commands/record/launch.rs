//! Starts a command, with a pause between its fork and its exec.

use std::io::{self, Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command};
use std::thread;

use anyhow::{Context, Result, bail};

/// Calls `prepare` with the child's pid before the child runs `command`. If that fails, or if we
/// die first, the command is not run.
pub fn spawn_paused(
    mut command: Command,
    prepare: impl FnOnce(u32) -> Result<()>,
) -> Result<Child> {
    let program = command.get_program().to_owned();
    let (mut pid_reader, mut pid_writer) = io::pipe()?;
    let (mut go_reader, mut go_writer) = io::pipe()?;
    let parents_end = go_writer.as_raw_fd();
    // SAFETY: the closure makes only system calls, and does not allocate. It closes the child's
    // copy of the descriptor, which nothing else in the child uses.
    unsafe {
        command.pre_exec(move || {
            libc::close(parents_end);
            pid_writer.write_all(&std::process::id().to_ne_bytes())?;
            go_reader.read_exact(&mut [0])
        });
    }

    // `spawn` returns only after the exec.
    let spawner = thread::spawn(move || command.spawn());
    let mut pid = [0; 4];
    let prepared = match pid_reader.read_exact(&mut pid) {
        Ok(()) => prepare(u32::from_ne_bytes(pid)).and_then(|()| Ok(go_writer.write_all(&[1])?)),
        // There is no child, and the spawner has the reason.
        Err(_) => Ok(()),
    };
    drop(go_writer);
    let child = spawner.join().expect("spawning does not panic");
    prepared?;
    match child {
        Err(error) if error.kind() == io::ErrorKind::NotFound => {
            bail!("command {program:?} not found; check its name, or give its full path")
        }
        child => {
            child.with_context(|| format!("cannot run {program:?}; it must be an executable file"))
        }
    }
}
