//! Brings each process's events to its aggregator: from the kernel, or from a saved file.

mod reader;
mod replay;
#[cfg(test)]
mod replay_tests;
mod router;
#[cfg(test)]
mod router_tests;
mod tracker;

use std::sync::{Arc, mpsc};

use profiler_profile::file::FileId;
use profiler_profile::snapshot::{Ending, Losses, Source};
use profiler_profile::symbolize::Profile;
use rustc_hash::FxHashSet;

pub use reader::{Reader, ReaderStats};
pub use replay::{EventLog, replay};
pub use tracker::{Tracker, TrackerSetup};

use crate::aggregate::Summary;
use crate::event::{Event, Lost, Role};
use crate::files::SearchedFile;
use crate::probes::{SlotLease, sideband};
use crate::process::Mapping;
use crate::wake;

/// What a tracker is sent. It takes these in the order of their times.
pub enum Input {
    /// A record from the ring that had to wait.
    Record(Vec<u64>),
    Event(Box<Event<'static>>),
    CodeMapped(Mapping),
    /// Read the mappings from `/proc`. With a value, it tells whether later ones will be reported.
    ListMappings(Option<bool>),
    /// Close the files that were not among these inodes at this time.
    CloseUnmapped(FxHashSet<u32>, u64),
    /// Where a source counts its losses.
    Slot(Source, Arc<SlotLease>),
    /// Each of these is answered with a [`Report`].
    Summarize,
    Flush,
    End(Role, Ending),
    Snapshot(mpsc::SyncSender<Profile>),
    /// Ends the tracker without a profile.
    Discard,
}

/// What the session's loop is told of one process image.
pub enum Report {
    FileMapped(Mapping, Arc<SearchedFile>),
    /// A copy has taken the place of some of the executable's code.
    CodeMoved,
    FileClosed(FileId),
    Execed,
    Forked(u32),
    Summary(Box<Summary>),
    /// Every earlier input has been handled.
    Flushed,
    /// The events of a source's last window have been handled.
    Drained(Source),
    LinksClosed,
    Ended(Box<Ended>),
}

/// The last profile of a recording.
pub struct Ended {
    pub role: Role,
    pub summary: Summary,
    pub profile: Profile,
}

/// One program in one process.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ImageId {
    pub pid: u32,
    /// Unique in the session.
    pub number: u32,
}

pub type Reports = wake::Sender<(ImageId, Report)>;

/// What the reader is sent, each with the time at which it takes effect.
enum Message {
    Watch(Box<Tracker>),
    Input(u32, Input),
    /// What to call when the image is replaced.
    OnExec(u32, Box<dyn Fn() + Send>),
    Sideband(sideband::Record),
    /// A worker has finished with a tracker.
    Returned(Box<Tracker>),
    Stop,
}

#[derive(Clone)]
struct Mailbox(wake::Sender<(u64, Message)>);

impl Mailbox {
    fn send(&self, message: Message) {
        self.0.send((profiler_profile::os::monotonic_ns(), message));
    }
}

/// Sends to one tracker from any thread, and never blocks.
#[derive(Clone)]
pub struct TrackerHandle {
    pub id: ImageId,
    mailbox: Mailbox,
    pub reports: Reports,
}

impl TrackerHandle {
    pub fn send(&self, input: Input) {
        self.mailbox.send(Message::Input(self.id.number, input));
    }

    pub fn event(&self, event: Event<'static>) {
        self.send(Input::Event(event.into()));
    }

    pub fn report(&self, report: Report) {
        self.reports.send((self.id, report));
    }

    /// `call` runs on the reader's thread, and must not block.
    pub fn on_exec(&self, call: impl Fn() + Send + 'static) {
        self.mailbox.send(Message::OnExec(self.id.number, Box::new(call)));
    }
}

/// The right to a snapshot of a running process. It takes no memory until it is used.
pub struct SnapshotHandle(pub(crate) TrackerHandle);

impl SnapshotHandle {
    /// Waits for the snapshot. Gives `None` if the process has ended meanwhile.
    pub fn take(&self) -> Option<Profile> {
        let (reply, profile) = mpsc::sync_channel(1);
        self.0.send(Input::Snapshot(reply));
        profile.recv().ok()
    }
}

/// What the source with this slot has lost so far.
pub fn lost(slot: &SlotLease) -> Lost {
    let read =
        |count: &std::sync::atomic::AtomicU64| count.load(std::sync::atomic::Ordering::Relaxed);
    let events = Losses {
        ring_full_allocations: read(&slot.lost.allocations),
        ring_full_frees: read(&slot.lost.frees),
        ring_full_stacks: read(&slot.lost.stacks),
        unpaired_calls: read(&slot.lost.unpaired_calls),
        ..Losses::default()
    };
    Lost { events, ticks: read(&slot.lost.ticks) }
}
