//! The control socket, for root alone. A message is one line of JSON.

mod client;
mod server;

use std::io::{BufRead, Read, Write};
use std::path::PathBuf;

use anyhow::{Result, ensure};
use profiler_capture::Policy;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

pub use client::Client;
pub use server::{Command, Server};

use super::status::Status;

pub const SOCKET: &str = "control.sock";

pub const MAX_REQUEST: u64 = 64 << 10;

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Request {
    Status,
    /// Of all processes, where none is named.
    Snapshot {
        pids: Vec<u32>,
    },
    /// Answered with its profile, which is not stored.
    Peek {
        pid: u32,
    },
    /// Lasts until the client ends its side of the stream.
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
    /// Those that the daemon has.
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

/// `None` at the end of the stream.
pub fn receive<T: DeserializeOwned>(input: &mut impl BufRead, largest: u64) -> Result<Option<T>> {
    let mut line = Vec::new();
    input.take(largest).read_until(b'\n', &mut line)?;
    ensure!((line.len() as u64) < largest, "a message is longer than {largest} bytes");
    Ok((!line.is_empty()).then(|| serde_json::from_slice(&line)).transpose()?)
}
