//! The control socket, which only root may use. Each message is one line of JSON.

mod client;
mod server;

use std::io::{BufRead, Read, Write};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, ensure};
use profiler_capture::Policy;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::status::Status;
pub use client::Client;
pub use server::{Command, Server};

pub const SOCKET: &str = "control.sock";

/// An `attach` sends a byte this often. If none comes for the longer time, it has been stopped.
const HEARTBEAT_EVERY: Duration = Duration::from_millis(100);
const MAX_SILENCE: Duration = Duration::from_millis(600);

pub const MAX_REQUEST: u64 = 64 << 10;

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Request {
    Status,
    /// Stores the profiles of these processes now. An empty list means all processes.
    Snapshot {
        pids: Vec<u32>,
    },
    /// Asks for the current profile of a process, without storing it.
    Peek {
        pid: u32,
    },
    /// Starts a secondary session, which lasts until the client closes its side of the stream.
    Attach {
        pids: Vec<u32>,
        policy: Policy,
    },
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Reply {
    Status(Status),
    Written {
        folders: Vec<PathBuf>,
    },
    /// The requested processes that the daemon manages. The client must probe the others itself.
    Attached {
        pids: Vec<u32>,
    },
    /// A snapshot file of this length follows.
    Profile {
        bytes: u64,
    },
    Error {
        message: String,
    },
}

fn send(mut out: impl Write, message: &impl Serialize) -> Result<()> {
    Ok(out.write_all((serde_json::to_string(message)? + "\n").as_bytes())?)
}

/// Reads one message. Returns `None` at the end of the stream.
pub fn receive<T: DeserializeOwned>(input: &mut impl BufRead, max_bytes: u64) -> Result<Option<T>> {
    let mut line = Vec::new();
    input.take(max_bytes).read_until(b'\n', &mut line)?;
    ensure!((line.len() as u64) < max_bytes, "a message is longer than {max_bytes} bytes");
    Ok((!line.is_empty()).then(|| serde_json::from_slice(&line)).transpose()?)
}
