//! Merges the ring's records with all other messages by time, and hands each to its tracker.
//!
//! The router owns every tracker, and calls it directly for whatever is quick. For anything slow it
//! moves that one tracker to a worker thread. Its inputs then wait in its own queue, so no other
//! process is held up.

use std::collections::VecDeque;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::sync::{Arc, OnceLock, mpsc};

use profiler_common::slot::Slot;
use rustc_hash::FxHashMap;

use super::{Activity, Input, Mailbox, Message, Report, Tracker, TrackerHandle};
use crate::event::{Body, Event, Hit, Role};
use crate::probes::sideband::Record;
use crate::process::PinnedFile;

/// What may wait for one tracker. In the last quarter, allocations wait without their stacks.
pub(super) const MAX_QUEUED_BYTES: usize = if cfg!(test) { 1 << 20 } else { 64 << 20 };

/// The sending end of a tracker's queue.
#[derive(Clone)]
pub(super) struct Queue {
    pub inputs: mpsc::Sender<(u64, Input)>,
    pub bytes: Arc<AtomicUsize>,
}

/// About how much memory an input takes in a queue.
pub(super) fn queued_size(input: &Input) -> usize {
    size_of::<Input>() + if let Input::Record(words) = input { 8 * words.len() } else { 64 }
}

struct Entry {
    /// `None` while a worker has it.
    tracker: Option<Box<Tracker>>,
    handle: TrackerHandle,
    queue: Queue,
    has_dropped_mappings: bool,
}

pub(super) struct Router {
    /// By image number.
    entries: FxHashMap<u32, Entry>,
    /// The number of the image that each pid runs now.
    images: FxHashMap<u32, u32>,
    /// The images whose trackers have a shim's ring.
    with_rings: Vec<u32>,
    /// Oldest first.
    scheduled: VecDeque<(u64, Message)>,
    mailbox: Mailbox,
    pub is_stopped: bool,
}

impl Router {
    pub fn new(mailbox: Mailbox) -> Self {
        let (entries, images, scheduled) = Default::default();
        Self { entries, images, with_rings: Vec::new(), scheduled, mailbox, is_stopped: false }
    }

    pub fn schedule(&mut self, messages: impl Iterator<Item = (u64, Message)>) {
        self.scheduled.extend(messages);
        self.scheduled.make_contiguous().sort_by_key(|&(time_ns, _)| time_ns);
    }

    pub fn has_scheduled(&self, time_ns: u64) -> bool {
        self.scheduled.front().is_some_and(|next| next.0 <= time_ns)
    }

    /// Delivers the messages up to `time_ns`.
    #[inline]
    pub fn advance(&mut self, time_ns: u64) {
        while let Some((time_ns, message)) = self.scheduled.pop_front_if(|next| next.0 <= time_ns) {
            self.deliver(time_ns, message);
        }
    }

    pub fn has_rings(&self) -> bool {
        !self.with_rings.is_empty()
    }

    /// Reads the shims' rings up to `time_ns`, and tells how many records they have had.
    pub fn read_rings(&mut self, time_ns: u64) -> u64 {
        let (mut records, mut images) = (0, std::mem::take(&mut self.with_rings));
        images.retain(|&image| {
            // A tracker that is with a worker is listed again when it returns.
            let tracker = self.entries.get_mut(&image).and_then(|it| it.tracker.as_mut());
            let Some(ring) = tracker.and_then(|it| it.ring.as_mut()) else { return false };
            records += ring.take_count();
            self.input(time_ns, image, Input::ReadRing);
            true
        });
        self.with_rings = images;
        records
    }

    #[inline]
    pub fn hit(&mut self, time_ns: u64, hit: &Hit) {
        self.advance(time_ns);
        let Some(entry) = self.entries.get_mut(&hit.image()) else { return };
        // This event owns nothing, and dropping it would cost a call for each hit.
        let event = std::mem::ManuallyDrop::new(Event::Hit(hit));
        if !entry.tracker.as_mut().is_some_and(|it| it.apply(time_ns, &event, false)) {
            entry.queue_hit(time_ns, hit);
            entry.move_to_worker(&self.mailbox);
        }
    }

    #[inline(never)]
    fn deliver(&mut self, time_ns: u64, message: Message) {
        match message {
            Message::Watch(tracker) => {
                let (handle, queue) = (tracker.handle.clone(), tracker.queue.clone());
                self.images.insert(handle.id.pid, handle.id.number);
                let entry =
                    Entry { tracker: Some(tracker), handle, queue, has_dropped_mappings: false };
                self.entries.insert(entry.handle.id.number, entry);
            }
            Message::Input(image, input) => self.input(time_ns, image, input),
            Message::Sideband(record, file) => _ = self.sideband(time_ns, record, file),
            Message::Returned(mut tracker) => {
                let image = tracker.handle.id.number;
                let is_idle = tracker.work_off_queue(false);
                match self.entries.get_mut(&image) {
                    Some(entry) if is_idle => {
                        if tracker.ring.is_some() && !self.with_rings.contains(&image) {
                            self.with_rings.push(image);
                        }
                        entry.tracker = Some(tracker);
                        entry.slots().for_each(|slot| slot.is_backlogged.store(0, Relaxed));
                        if std::mem::take(&mut entry.has_dropped_mappings) {
                            self.input(time_ns, image, Input::ListMappings(None));
                        }
                    }
                    _ => start_worker(tracker, &self.mailbox),
                }
            }
            Message::Stop => self.is_stopped = true,
        }
    }

    fn input(&mut self, time_ns: u64, image: u32, input: Input) {
        let Some(entry) = self.entries.get_mut(&image) else { return };
        let is_last = matches!(input, Input::Discard | Input::End(Role::Primary, _));
        if matches!(input, Input::CodeMapped(..)) && entry.room() == 0 {
            entry.has_dropped_mappings = true;
        } else if !entry.tracker.as_mut().is_some_and(|it| it.handle(time_ns, &input, false)) {
            entry.enqueue(time_ns, input);
            entry.move_to_worker(&self.mailbox);
        }
        if is_last {
            let pid = entry.handle.id.pid;
            self.entries.remove(&image);
            if self.images.get(&pid) == Some(&image) {
                self.images.remove(&pid);
            }
        }
    }

    /// Gives `None` for a record of a process that is not watched.
    fn sideband(&mut self, time_ns: u64, record: Record, file: PinnedFile) -> Option<()> {
        let event = |event: Event<'static>| Input::Event(event.into());
        match record {
            Record::Mapped { pid, mapping } => {
                let image = *self.images.get(&pid)?;
                self.entries[&image].handle.tell_attachments(Activity::Mapped);
                self.input(time_ns, image, Input::CodeMapped(mapping, file));
            }
            Record::ThreadStarted { pid } => {
                let image = *self.images.get(&pid)?;
                self.entries[&image].handle.tell_attachments(Activity::ThreadStarted);
                match &self.entries[&image] {
                    entry if entry.room() > 0 => {
                        self.input(time_ns, image, event(Event::ThreadStarted))
                    }
                    // A lost tick weighs as much against "cold" as a thread that no tick has seen.
                    entry => entry.slots().for_each(|it| _ = it.lost.ticks.fetch_add(1, Relaxed)),
                }
            }
            Record::ThreadExited { pid, thread } => {
                let handle = &self.entries[self.images.get(&pid)?].handle;
                if thread == handle.linked_thread() {
                    handle.report(Report::LinkedThreadExited);
                }
            }
            Record::Forked { parent, child } => {
                let handle = &self.entries[self.images.get(&parent)?].handle;
                handle.forks.fetch_add(1, Relaxed);
                handle.tell_attachments(Activity::Forked { child, time_ns });
            }
            Record::Execed { pid } => {
                let image = self.images.remove(&pid)?;
                self.input(time_ns, image, event(Event::Execed));
                let handle = &self.entries[&image].handle;
                handle.tell_attachments(Activity::Execed);
                handle.report(Report::Execed);
            }
            Record::Lost => {
                let is_open = |slot: &Slot| slot.process.load(Relaxed) != 0;
                let input_for = |entry: &Entry| match entry.slots().any(is_open) {
                    true => Input::ListMappings(None),
                    // It lists them when a stack first has unknown code.
                    false => event(Event::MappingsListed { is_complete: false }),
                };
                let inputs = self.entries.iter().map(|(&image, entry)| (image, input_for(entry)));
                for (image, input) in Vec::from_iter(inputs) {
                    self.input(time_ns, image, input);
                }
            }
        }
        Some(())
    }
}

impl Entry {
    fn slots(&self) -> impl Iterator<Item = &Slot> {
        self.handle.attached.iter().filter_map(OnceLock::get).map(|it| &**it.slot)
    }

    fn room(&self) -> usize {
        MAX_QUEUED_BYTES.saturating_sub(self.queue.bytes.load(Relaxed))
    }

    fn enqueue(&self, time_ns: u64, input: Input) {
        self.queue.bytes.fetch_add(queued_size(&input), Relaxed);
        let _tracker_has_ended = self.queue.inputs.send((time_ns, input));
    }

    /// What does not fit is counted just as the kernel counts what does not fit in the ring.
    #[cold]
    fn queue_hit(&self, time_ns: u64, hit: &Hit) {
        let Some(slot) = self.handle.slot(hit.source) else { return };
        let (mut bytes, room, lost) = (hit.bytes, self.room(), &slot.lost);
        // The ring is empty meanwhile, so nothing else would slow the process down.
        let is_backlogged = (MAX_QUEUED_BYTES / 4..MAX_QUEUED_BYTES / 8 * 7).contains(&room);
        slot.is_backlogged.store(is_backlogged.into(), Relaxed);
        let count = |counter: &AtomicU64| _ = counter.fetch_add(1, Relaxed);
        match hit.body {
            Body::Returned(_, event, _) if room == 0 => {
                (event.resized != 0).then(|| count(&lost.frees));
                return count(&lost.allocations);
            }
            Body::InterruptedStack(..) | Body::PythonStack(..) if room < MAX_QUEUED_BYTES / 4 => {
                return;
            }
            Body::Tick(_) if room == 0 => return count(&lost.ticks),
            _ if room == 0 => return count(&lost.frees),
            Body::Returned(.., stack) if room < MAX_QUEUED_BYTES / 4 && !stack.is_empty() => {
                bytes = &bytes[..bytes.len() - stack.len()];
                count(&lost.stacks);
            }
            _ => {}
        }
        self.enqueue(time_ns, Input::Record(bytemuck::pod_collect_to_vec(bytes)));
    }

    fn move_to_worker(&mut self, mailbox: &Mailbox) {
        if let Some(tracker) = self.tracker.take() {
            start_worker(tracker, mailbox);
        }
    }
}

fn start_worker(tracker: Box<Tracker>, mailbox: &Mailbox) {
    let work = |mut tracker: Box<Tracker>, mailbox: &Mailbox| {
        tracker.work_off_queue(true);
        if !tracker.has_ended {
            mailbox.send(Message::Returned(tracker));
        }
    };
    // The tracker follows through a channel, so that it is not lost if no thread can be started.
    let ((sender, receiver), its_mailbox) = (mpsc::sync_channel(1), mailbox.clone());
    let worker = move || receiver.iter().for_each(|tracker| work(tracker, &its_mailbox));
    let _detached = crate::thread::spawn("worker", worker);
    if let Err(mpsc::SendError(tracker)) = sender.send(tracker) {
        work(tracker, mailbox);
    }
}
