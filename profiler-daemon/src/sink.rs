//! A thread that takes profiles from a queue of its own, which is bounded in bytes.
//!
//! No job is ever dropped, since it may hold a process's last profile. While the queue is full, the
//! sender instead waits, or holds back the work that leads to more jobs.

use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread::JoinHandle;
use std::time::Duration;

use profiler_capture::thread::{self, Pending, PendingPart};
use profiler_profile::snapshot::{Context, Location, Snapshot};

const MAX_QUEUED_BYTES: usize = 64 << 20;

/// Every profile counts as at least this much, since it also keeps files open.
const MIN_PROFILE_BYTES: usize = 256 << 10;

/// `R` is what its thread gives at the end.
pub struct Sink<T, R = ()> {
    jobs: mpsc::Sender<(T, PendingPart)>,
    queued_bytes: Pending,
    thread: JoinHandle<R>,
}

/// A job counts as queued until the next one is asked for.
pub struct Jobs<T> {
    receiver: mpsc::Receiver<(T, PendingPart)>,
    current: Option<PendingPart>,
    /// What the thread keeps for later can be added, so that it counts as queued too.
    pub queued_bytes: Pending,
}

impl<T: Send + 'static, R: Send + 'static> Sink<T, R> {
    pub fn start(
        name: &str,
        work: impl FnOnce(Jobs<T>) -> R + Send + 'static,
    ) -> std::io::Result<Self> {
        let (jobs, receiver) = mpsc::channel();
        let queued_bytes = Pending::default();
        let queue = Jobs { receiver, current: None, queued_bytes: queued_bytes.clone() };
        Ok(Self { jobs, queued_bytes, thread: thread::spawn(name, || work(queue))? })
    }

    /// `bytes` is the memory that the job holds.
    pub fn send(&self, job: T, bytes: usize) {
        let queued = (job, self.queued_bytes.add(bytes));
        self.jobs.send(queued).expect("a sink runs until it is finished");
    }

    pub fn is_full(&self) -> bool {
        self.queued_bytes.amount() > MAX_QUEUED_BYTES
    }

    pub fn wait_for_room(&self) {
        self.queued_bytes.wait_until_at_most(MAX_QUEUED_BYTES);
    }

    /// Returns when every job is done.
    pub fn finish(self) -> R {
        drop(self.jobs);
        self.thread.join().expect("a panic ends the process")
    }
}

impl<T> Jobs<T> {
    pub fn next_within(&mut self, time: Duration) -> Result<T, RecvTimeoutError> {
        self.current = None;
        let (job, bytes) = self.receiver.recv_timeout(time)?;
        self.current = Some(bytes);
        Ok(job)
    }
}

impl<T> Iterator for Jobs<T> {
    type Item = T;

    fn next(&mut self) -> Option<T> {
        self.next_within(Duration::MAX).ok()
    }
}

/// About how much memory a snapshot holds.
pub fn bytes_of(snapshot: &Snapshot) -> usize {
    let of_context = |it: &Context| {
        size_of::<Context>() + size_of_val(&*it.stack) + size_of_val(&*it.stats.history)
    };
    let contexts: usize = snapshot.contexts.iter().chain(&snapshot.mappings).map(of_context).sum();
    MIN_PROFILE_BYTES.max(contexts + snapshot.locations.len() * size_of::<Location>())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_queue_is_full_by_its_bytes_and_drops_nothing() {
        let (go, gate) = mpsc::channel::<()>();
        let work = move |jobs: Jobs<u32>| jobs.inspect(|_| _ = gate.recv()).collect::<Vec<_>>();
        let sink = Sink::start("test", work).unwrap();
        (0..1000).for_each(|job| sink.send(job, 1));
        assert!(!sink.is_full());
        sink.send(1000, MAX_QUEUED_BYTES);
        sink.send(1001, MAX_QUEUED_BYTES);
        assert!(sink.is_full());

        drop(go);
        sink.wait_for_room();
        assert!(!sink.is_full());
        assert_eq!(sink.finish(), Vec::from_iter(0..1002));
    }
}
