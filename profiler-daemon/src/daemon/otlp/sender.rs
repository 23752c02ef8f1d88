//! The thread that sends the queued requests, one at a time. Nothing else waits for the receiver.

use std::io::{self, Read};
use std::sync::Arc;
use std::time::{Duration, Instant};

use flate2::read::GzDecoder;
use profiler_profile::os;

use super::client::{Client, MAX_PATIENCE, Outcome};
use super::queue::Entry;
use super::settings::Compression;
use super::{Cause, Shared};

/// Pyroscope refuses a profile that is an hour old.
const MAX_AGE: Duration = Duration::from_mins(55);

const FIRST_BACKOFF: Duration = Duration::from_secs(1);
const MAX_BACKOFF: Duration = Duration::from_secs(30);

/// Half of what Pyroscope takes by default.
const MAX_BYTES_PER_SECOND: f64 = 2e6;
const MAX_REQUEST_BYTES: u64 = 4 << 20;

const WARN_EVERY: Duration = Duration::from_secs(60);

pub struct Sender {
    shared: Arc<Shared>,
    /// The end of the backoff, which new settings and the daemon's stop cut short.
    retry_at: Instant,
    /// The end of the wait that the receiver has asked for, or that keeps to its rate.
    allowed_at: Instant,
    backoff: Duration,
    /// How long an answer is waited for, if that is more than the setting.
    patience: Duration,
    warning_due: Instant,
    has_warned: bool,
}

impl Sender {
    pub fn new(shared: Arc<Shared>) -> Self {
        let now = Instant::now();
        Self {
            shared,
            retry_at: now,
            allowed_at: now,
            backoff: FIRST_BACKOFF,
            patience: Duration::ZERO,
            warning_due: now,
            has_warned: false,
        }
    }

    /// Returns when the daemon stops, and no request may be sent in the time that is left.
    pub fn run(mut self) {
        while let Some((client, entry)) = self.wait_for_turn() {
            match body_of(&entry, client.settings.compression) {
                Ok((body, plain_bytes)) => {
                    self.allowed_at = Instant::now()
                        + Duration::from_secs_f64(plain_bytes as f64 / MAX_BYTES_PER_SECOND);
                    self.attempt(&client, &body);
                }
                Err(error) => {
                    self.warn(&client, format!("a queued request cannot be read: {error}"));
                    self.settle(u64::MAX, Cause::Damaged);
                }
            }
        }
    }

    fn wait_for_turn(&mut self) -> Option<(Arc<Client>, Entry)> {
        loop {
            self.expire();
            let mut state = self.shared.state.lock().unwrap();
            let now = Instant::now();
            if std::mem::take(&mut state.is_reconfigured) {
                (self.allowed_at, self.patience, self.warning_due) = (now, Duration::ZERO, now);
                (self.retry_at, self.backoff) = (now, FIRST_BACKOFF);
            }
            if std::mem::take(&mut state.wants_last_attempt) {
                self.retry_at = now;
            }
            if state.current.is_none() {
                state.current = state.queue.pop_front_if(|_| true);
            }
            let (turn, due) = (
                state.client.clone().zip(state.current.clone()),
                self.retry_at.max(self.allowed_at),
            );
            let wait = match (turn, state.send_until) {
                (None, Some(_)) => return None,
                (_, Some(end)) if now > end || self.retry_at > now || due > now + FIRST_BACKOFF => {
                    return None;
                }
                (Some(turn), _) if due <= now => return Some(turn),
                (Some(_), _) => due - now,
                (None, None) => WARN_EVERY,
            };
            drop(self.shared.changed.wait_timeout(state, wait.min(WARN_EVERY)));
        }
    }

    fn expire(&self) {
        let oldest_ns = os::unix_ns().saturating_sub(MAX_AGE.as_nanos() as u64);
        let is_old = |entry: &Entry| entry.unix_ns < oldest_ns;
        let mut state = self.shared.state.lock().unwrap();
        let mut old = Vec::from_iter(state.current.take_if(|it| is_old(it)));
        old.extend(std::iter::from_fn(|| state.queue.pop_front_if(is_old)));
        drop(state);
        self.shared.drop_entries(old, Cause::TooOld);
    }

    fn attempt(&mut self, client: &Client, body: &[u8]) {
        let (start, timeout) = (Instant::now(), client.settings.timeout);
        let patience = self.patience.max(timeout);
        let (outcome, message) = client.send(body, patience);
        // Otherwise a receiver that is merely slow would get the same request again and again.
        self.patience = match start.elapsed() {
            _ if outcome == Outcome::Unanswered => {
                MAX_PATIENCE.min(2 * start.elapsed()).max(patience)
            }
            time => MAX_PATIENCE.min(2 * time),
        };
        let is_fine = outcome == Outcome::Accepted { rejected: 0 };
        self.shared.state.lock().unwrap().report.last_error = message.clone().filter(|_| !is_fine);
        match message {
            Some(message) => self.warn(client, message),
            None if std::mem::take(&mut self.has_warned) => {
                log::info!("{} takes profiles again", client.settings.origin());
            }
            None => {}
        }
        match outcome {
            Outcome::Accepted { rejected } => self.settle(rejected, Cause::Rejected),
            Outcome::Rejected => self.settle(u64::MAX, Cause::Rejected),
            Outcome::Unconfirmed => self.settle(u64::MAX, Cause::Unconfirmed),
            Outcome::Retry(wait) => self.retry(wait, false),
            Outcome::Unanswered => self.retry(None, true),
        }
    }

    /// Ends the current request, of whose profiles up to `dropped` have not arrived.
    fn settle(&mut self, dropped: u64, cause: Cause) {
        self.backoff = FIRST_BACKOFF;
        let current = self.shared.state.lock().unwrap().current.clone();
        let profiles = current.map_or(0, Entry::delete);
        let mut state = self.shared.state.lock().unwrap();
        state.current = None;
        state.report.sent += profiles.saturating_sub(dropped);
        state.report.count_dropped(cause, dropped.min(profiles));
    }

    fn retry(&mut self, asked: Option<Duration>, is_unanswered: bool) {
        let now = Instant::now();
        self.retry_at = now + self.backoff.mul_f64(0.5 + fastrand::f64());
        self.backoff = MAX_BACKOFF.min(2 * self.backoff);
        // A wait of no time must not make us spin, and none may stop the sending for good.
        if let Some(asked) = asked.filter(|it| !it.is_zero()) {
            self.allowed_at = self.allowed_at.max(now + asked.min(MAX_AGE));
            self.retry_at = now;
        }
        let mut state = self.shared.state.lock().unwrap();
        state.report.retries += 1;
        state.report.unanswered += u64::from(is_unanswered);
    }

    fn warn(&mut self, client: &Client, message: String) {
        if self.warning_due <= Instant::now() {
            (self.warning_due, self.has_warned) = (Instant::now() + WARN_EVERY, true);
            log::warn!("sending profiles to {}: {message}", client.settings.origin());
        }
    }
}

/// Also gives its size without compression. Unpacking it checks that the file is whole.
fn body_of(entry: &Entry, compression: Compression) -> io::Result<(Arc<[u8]>, usize)> {
    let (gzipped, mut plain) = (entry.gzipped()?, Vec::new());
    let bytes = GzDecoder::new(&*gzipped).take(MAX_REQUEST_BYTES).read_to_end(&mut plain)?;
    Ok((if compression == Compression::Gzip { gzipped } else { plain.into() }, bytes))
}
