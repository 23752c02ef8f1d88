//! Sends the stored profiles to a receiver of OTLP as well.
//!
//! The store's writer encodes each snapshot into the queue, and the sender's thread empties that.

mod client;
mod queue;
mod redact;
mod report;
mod sender;
mod settings;
mod tls;

use std::path::Path;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::sync::{Arc, Condvar, Mutex};
use std::time::{Duration, Instant};

use anyhow::Result;
use profiler_capture::thread;
use profiler_profile::export::otlp::{self, Deltas};
use profiler_profile::os;
use profiler_profile::snapshot::Snapshot;
use profiler_profile::terminal::wording::counted;

use super::config::Config;
use client::Client;
use queue::{Entry, Queue, Spool};
use report::Cause;
pub use report::Report;
use sender::Sender;
pub use settings::{Compression, Given, Secret, Settings};

const FOLDER: &str = "otlp";

/// When the daemon stops, it sends for at most this long, and only while the receiver keeps taking
/// requests. What is left is sent by the next daemon.
const SEND_AT_STOP_FOR: Duration = Duration::from_secs(10);
const MAX_SILENCE_AT_STOP: Duration = Duration::from_secs(2);

struct Shared {
    state: Mutex<State>,
    changed: Condvar,
}

struct State {
    /// `None` while there is no endpoint.
    client: Option<Arc<Client>>,
    queue: Queue,
    max_queue_bytes: u64,
    /// The request that is being tried. It is out of the queue, so that no new one displaces it.
    current: Option<Entry>,
    is_reconfigured: bool,
    wants_last_attempt: bool,
    /// `None` until the daemon stops.
    send_until: Option<Instant>,
    report: Report,
}

impl Shared {
    fn drop_entries(&self, entries: Vec<Entry>, cause: Cause) {
        let profiles = entries.into_iter().map(Entry::delete).sum();
        self.state.lock().unwrap().report.count_dropped(cause, profiles);
    }
}

/// The daemon's end.
pub struct Exporter {
    shared: Arc<Shared>,
    /// It disconnects when the sender's thread ends.
    sender_done: Receiver<()>,
}

/// The store writer's end.
pub struct Encoder {
    shared: Arc<Shared>,
    spool: Spool,
    sent: Deltas,
}

pub fn start(state_dir: &Path, config: &Config) -> Result<(Exporter, Encoder)> {
    let (spool, queue) = queue::open(&state_dir.join(FOLDER));
    let state = State {
        client: None,
        queue,
        max_queue_bytes: 0,
        current: None,
        is_reconfigured: false,
        wants_last_attempt: false,
        send_until: None,
        report: Report::new(),
    };
    let shared = Arc::new(Shared { state: Mutex::new(state), changed: Condvar::new() });
    let (done, sender_done) = mpsc::channel();
    let exporter = Exporter { shared: Arc::clone(&shared), sender_done };
    exporter.configure(config)?;
    let sender = Sender::new(Arc::clone(&shared));
    thread::spawn("otlp", move || {
        sender.run();
        drop(done);
    })?;
    Ok((exporter, Encoder { shared, spool, sent: Deltas::default() }))
}

impl Exporter {
    /// Reads the certificates again. On an error, nothing changes.
    pub fn configure(&self, config: &Config) -> Result<()> {
        let client = config.otlp.clone().map(Client::new).transpose()?;
        let mut state = self.shared.state.lock().unwrap();
        (state.client, state.max_queue_bytes) = (client.map(Arc::new), config.otlp_queue_bytes);
        state.is_reconfigured = true;
        self.shared.changed.notify_all();
        Ok(())
    }

    /// `None` while there is no endpoint.
    pub fn report(&self) -> Option<Report> {
        let state = self.shared.state.lock().unwrap();
        let queued = state.queue.profiles + state.current.as_ref().map_or(0, |it| it.profiles);
        Some(Report {
            endpoint: state.client.as_ref()?.settings.origin(),
            queued,
            ..state.report.clone()
        })
    }

    pub fn finish(self) {
        let mut state = self.shared.state.lock().unwrap();
        (state.send_until, state.wants_last_attempt) =
            (Some(Instant::now() + SEND_AT_STOP_FOR), true);
        drop(state);
        self.shared.changed.notify_all();
        let queued = || self.report().map(|it| it.queued);
        let mut before = queued();
        while self.sender_done.recv_timeout(MAX_SILENCE_AT_STOP) == Err(RecvTimeoutError::Timeout)
            && std::mem::replace(&mut before, queued()) != before
        {}

        let mut state = self.shared.state.lock().unwrap();
        let (mut kept, mut lost) = (0, 0);
        while let Some(mut entry) =
            state.current.take().or_else(|| state.queue.pop_front_if(|_| true))
        {
            *(if entry.write() { &mut kept } else { &mut lost }) += entry.profiles;
        }
        if kept > 0 && state.client.is_some() {
            log::warn!("the next start sends what is still queued: {}", counted(kept, "profile"));
        }
        if lost > 0 {
            log::error!("neither sent nor stored, and so lost: {}", counted(lost, "profile"));
        }
    }
}

impl Encoder {
    pub fn export(&mut self, snapshot: Snapshot) {
        let Self { shared, spool, sent } = self;
        if shared.state.lock().unwrap().client.is_none() {
            return sent.skip(&snapshot);
        }
        otlp::requests(snapshot, sent, os::unix_ns(), |request| {
            let entry = spool.store(request);
            let mut state = shared.state.lock().unwrap();
            state.queue.push_back(entry);
            let max_bytes = state.max_queue_bytes;
            let excess = state.queue.take_excess(max_bytes);
            drop(state);
            shared.changed.notify_all();
            shared.drop_entries(excess, Cause::QueueFull);
        });
    }
}
