//! A running `otlp_receiver.py`.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::process::Command;

use serde::Deserialize;

use super::{Object, Process};
use crate::fixtures;

pub struct Receiver {
    process: Process,
    pub port: u16,
}

#[derive(Debug, Deserialize)]
pub struct Request {
    /// How it was answered.
    pub mode: String,
    pub seconds: f64,
    pub path: String,
    pub headers: BTreeMap<String, String>,
    pub profiles: Vec<Received>,
}

#[derive(Debug, Deserialize)]
pub struct Received {
    pub id: String,
    /// Such as `inuse_space/bytes`.
    pub kind: String,
    /// Those of the resource and of the profile.
    pub attributes: Object,
    pub by_leaf: BTreeMap<String, u64>,
}

impl Receiver {
    /// For TLS, `files` are its certificate, its key, and the authority of its clients.
    pub fn start(files: &[PathBuf]) -> Self {
        let mut python = Command::new("/usr/bin/python3");
        python.arg(fixtures::path("otlp_receiver.py")).args(files);
        let mut process = Process::start(python.env("PYTHONPATH", fixtures::otlp_decoder()));
        Self { port: fixtures::figure(process.await_stdout("ready"), "ready").unwrap(), process }
    }

    pub fn url(&self) -> String {
        format!("http://127.0.0.1:{}", self.port)
    }

    /// Sets how it answers from now on, and returns all requests so far.
    pub fn answer(&mut self, mode: &str) -> Vec<Request> {
        self.process.send(&format!("{mode}\n"));
        let lines = self.process.await_stdout("done").lines();
        let parse = |json| serde_json::from_str(json).unwrap_or_else(|_| panic!("refused: {json}"));
        lines.filter_map(|line| line.strip_prefix("request ")).map(parse).collect()
    }

    /// The profiles that it has taken, in their order. None may have come twice.
    pub fn accepted(&mut self) -> Vec<Received> {
        let requests = self.answer("accept").into_iter().filter(|it| it.mode == "accept");
        let all = Vec::from_iter(requests.flat_map(|it| it.profiles));
        assert_eq!(BTreeSet::from_iter(all.iter().map(|it| &it.id)).len(), all.len());
        all
    }
}

impl Received {
    pub fn total(&self) -> u64 {
        self.by_leaf.values().sum()
    }
}
