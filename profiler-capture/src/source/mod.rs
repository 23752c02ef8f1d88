//! Brings each process's events to its aggregator: from the kernel, or from a saved file.

mod collector;
mod reader;
mod replay;
#[cfg(test)]
mod replay_tests;
mod resident;
mod router;
#[cfg(test)]
mod router_tests;
mod sample_ring;
mod samples;
mod survivors;
mod tracker;

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU32, AtomicU64};
use std::sync::{Arc, OnceLock, mpsc};
use std::time::Duration;

use profiler_profile::file::FileId;
use profiler_profile::snapshot::{Ending, Losses, Source};
use profiler_profile::symbolize::Profile;
use rustc_hash::FxHashSet;

pub use collector::{Collector, TrackerSetup};
pub use reader::{Reader, ReaderStats};
pub use replay::{EventLog, replay};
pub use resident::{ResidentPace, ResidentReader, ResidentRequest};
pub use samples::SampleTable;
pub use tracker::Tracker;

use crate::aggregate::Summary;
use crate::event::{Event, Lost, Role, SOURCES};
use crate::files::SearchedFile;
use crate::probes::{SlotLease, sideband};
use crate::process::{Mapping, PinnedFile};
use crate::wake;

/// What a tracker is sent. It takes these in the order of their times.
pub enum Input {
    /// A record from the ring that had to wait.
    Record(Vec<u64>),
    Event(Box<Event<'static>>),
    CodeMapped(Mapping, PinnedFile),
    /// Read the mappings from `/proc`. With a value, it tells whether later ones will be reported.
    ListMappings(Option<bool>),
    /// Close the files that were not among these inodes at this time.
    CloseUnmapped(FxHashSet<u32>, u64),
    /// Read the live samples that the shim keeps.
    ReadSamples(SampleTable),
    /// Read and clear the accessed bits of the blocks that the shim has placed.
    ScanPages,
    /// An [`Event::ResidentRead`], with the processor time that the reading has taken.
    Resident(Box<Event<'static>>, Duration),
    /// Only apply the records in the shim's ring, as every input does first.
    ReadRing,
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
    /// A child has the breakpoints, and does not seem about to call exec.
    ChildKeepsBreakpoints,
    /// A child has exited with the breakpoints, and may have left a child of its own.
    ChildExited,
    /// The thread that its links name has exited.
    LinkedThreadExited,
    Summary(Box<Summary>),
    /// The processor time that a reading of its resident pages has taken in all.
    ResidentCost(Duration),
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
    Sideband(sideband::Record, PinnedFile),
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

/// What a process does that its attachments must know at once.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Activity {
    Execed,
    Forked { child: u32, time_ns: u64 },
    ThreadStarted,
    Mapped,
}

type Observer = Box<dyn Fn(Activity) + Send + Sync>;

/// What the reader needs of one source's attachment.
struct Attached {
    /// Where the source counts its losses.
    slot: Arc<SlotLease>,
    observer: Observer,
}

/// Sends to one tracker from any thread, and never blocks.
#[derive(Clone)]
pub struct TrackerHandle {
    pub id: ImageId,
    /// The thread that the process's links name.
    linked_thread: Arc<AtomicU32>,
    forks: Arc<AtomicU64>,
    mailbox: Mailbox,
    reports: Reports,
    /// By source.
    attached: Arc<[OnceLock<Attached>; SOURCES.len()]>,
}

impl TrackerHandle {
    pub fn send(&self, input: Input) {
        self.mailbox.send(Message::Input(self.id.number, input));
    }

    /// The summary comes when the reader next wakes.
    pub fn ask_for_summary(&self) {
        self.send_without_waking(Input::Summarize);
    }

    pub fn send_without_waking(&self, input: Input) {
        let message = Message::Input(self.id.number, input);
        self.mailbox.0.send_without_waking((profiler_profile::os::monotonic_ns(), message));
    }

    pub fn event(&self, event: Event<'static>) {
        self.send(Input::Event(event.into()));
    }

    /// For an event in the past. The reader must not have handled any later record.
    pub fn event_at(&self, time_ns: u64, event: Event<'static>) {
        self.mailbox.0.send((time_ns, Message::Input(self.id.number, Input::Event(event.into()))));
    }

    fn tell_attachments(&self, activity: Activity) {
        self.attached.iter().filter_map(OnceLock::get).for_each(|it| (it.observer)(activity));
    }

    pub fn report(&self, report: Report) {
        self.reports.send((self.id, report));
    }

    /// Makes a source's slot known. `observer` runs on the reader's thread, and must not block.
    pub fn attach(&self, source: Source, slot: Arc<SlotLease>, observer: Observer) {
        self.attached[source as usize].get_or_init(|| Attached { slot, observer });
    }

    /// How many of its forks have been reported.
    pub fn forks(&self) -> u64 {
        self.forks.load(Relaxed)
    }

    pub fn linked_thread(&self) -> u32 {
        self.linked_thread.load(Relaxed)
    }

    pub fn set_linked_thread(&self, thread: u32) {
        self.linked_thread.store(thread, Relaxed);
    }

    fn slot(&self, source: Source) -> Option<&SlotLease> {
        self.attached[source as usize].get().map(|it| &*it.slot)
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
    let events = Losses {
        ring_full_allocations: slot.lost.allocations.load(Relaxed),
        ring_full_frees: slot.lost.frees.load(Relaxed),
        ring_full_stacks: slot.lost.stacks.load(Relaxed),
        unpaired_calls: slot.lost.unpaired_calls.load(Relaxed),
        evicted_calls: slot.lost.evicted_calls.load(Relaxed),
        ..Losses::default()
    };
    Lost { events, ticks: slot.lost.ticks.load(Relaxed) }
}
