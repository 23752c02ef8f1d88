//! A connection to a service, and a thread that keeps sending it orders.

use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Weak};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};

use super::orders::{self, Orders};
use crate::random::Random;

const PATIENCE: Duration = Duration::from_secs(30);
const PACED_BATCH: usize = 10;
const FLAT_BATCH: usize = 250;
/// Fills the caches, as in a service that has run for a while.
const WARM_UP_ORDERS: usize = 30_000;

#[derive(Clone, Copy, PartialEq)]
pub enum Pace {
    Paced,
    Flat,
}

/// How an order is written.
#[derive(Clone, Copy)]
pub struct Framing {
    pub before: &'static str,
    pub separator: char,
    pub after: &'static str,
}

pub struct Client {
    stream: BufReader<UnixStream>,
    framing: Framing,
}

#[derive(Default)]
struct Totals {
    orders: AtomicU64,
    leaked_bytes: AtomicU64,
}

/// The thread ends when this is dropped.
pub struct Load {
    totals: Arc<Totals>,
    thread: Option<JoinHandle<Result<()>>>,
}

impl Client {
    pub fn new(stream: UnixStream, framing: Framing) -> Result<Self> {
        stream.set_read_timeout(Some(PATIENCE))?;
        Ok(Self { stream: BufReader::new(stream), framing })
    }

    pub fn warm_up(&mut self) -> Result<()> {
        let mut orders = Orders::new(0, 0.0);
        (0..WARM_UP_ORDERS / FLAT_BATCH)
            .try_for_each(|_| self.ask(&mut orders, FLAT_BATCH).map(drop))
    }

    pub fn keep_sending(self, orders: Orders, pace: Pace) -> Load {
        let totals = Arc::new(Totals::default());
        let shared = Arc::downgrade(&totals);
        Load { totals, thread: Some(thread::spawn(move || self.send(orders, pace, &shared))) }
    }

    fn send(mut self, mut orders: Orders, pace: Pace, totals: &Weak<Totals>) -> Result<()> {
        let count = if pace == Pace::Paced { PACED_BATCH } else { FLAT_BATCH };
        let mean_gap = Duration::from_secs(1) * count as u32 / orders::PER_SECOND as u32;
        let (mut random, mut due) = (Random::unseeded(), Instant::now());
        while let Some(totals) = totals.upgrade() {
            totals.leaked_bytes.store(self.ask(&mut orders, count)?, Relaxed);
            totals.orders.fetch_add(count as u64, Relaxed);
            if pace == Pace::Paced {
                due += random.part_of(2 * mean_gap);
                thread::sleep(due.saturating_duration_since(Instant::now()));
            }
        }
        Ok(())
    }

    /// Returns the bytes that the service has leaked so far.
    fn ask(&mut self, orders: &mut Orders, count: usize) -> Result<u64> {
        let mut text = String::new();
        for _ in 0..count {
            text.push_str(self.framing.before);
            orders.write_next(self.framing.separator, &mut text);
            text.push_str(self.framing.after);
        }
        self.stream.get_mut().write_all(text.as_bytes())?;
        let (mut answers, mut leaked) = (0, 0);
        while answers < count {
            text.clear();
            let length = self.stream.read_line(&mut text).context("no answer")?;
            ensure!(length > 0, "it closed the connection");
            if let Some(bytes) = text.trim_start_matches('+').strip_prefix("leaked ") {
                (answers, leaked) = (answers + 1, bytes.trim_end().parse()?);
            }
        }
        Ok(leaked)
    }
}

impl Load {
    /// The orders that were answered, and the bytes that have leaked.
    pub fn totals(&mut self) -> Result<(u64, u64)> {
        if let Some(thread) = self.thread.take_if(|it| it.is_finished()) {
            thread.join().expect("it does not panic")?;
            bail!("the load has ended");
        }
        Ok((self.totals.orders.load(Relaxed), self.totals.leaked_bytes.load(Relaxed)))
    }
}
