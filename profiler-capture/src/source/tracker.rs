//! Feeds one process image's inputs to its collector, and answers requests for snapshots.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, mpsc};

use profiler_common::shim::ring::SAMPLES_BEFORE_RING;
use profiler_profile::os::thread_cpu_time;
use profiler_profile::snapshot::{Ending, Source};

use super::router::{Queue, queued_size};
use super::sample_ring::{SampleRing, Unfinished};
use super::{Collector, Input, Mailbox, Message, Report, TrackerHandle, TrackerSetup};
use crate::event::{Body, Event, Hit, Role, SOURCES, Window};

/// After this many more regions of code than twice those in `/proc`, it is read again.
pub(super) const SPARE_REGIONS: usize = 16_384;

pub struct Tracker {
    pub(super) handle: TrackerHandle,
    pub(super) queue: Queue,
    pub(super) has_ended: bool,
    inputs: mpsc::Receiver<(u64, Input)>,
    /// The oldest input that waits, if it has been taken out of the queue already.
    first_input: Option<(u64, Input)>,
    pub(super) collector: Collector,
    pub(super) ring: Option<SampleRing>,
    /// While the shim's window is open: its epoch, and how many of its samples have come as hits.
    shim_window: Option<(u8, u32)>,
}

impl Tracker {
    pub(super) fn start(setup: TrackerSetup, mailbox: &Mailbox) -> TrackerHandle {
        let (id, reports) = (setup.id, setup.reports.clone());
        let (linked_thread, (forks, attached)) = (Arc::new(id.pid.into()), Default::default());
        let handle =
            TrackerHandle { id, linked_thread, forks, mailbox: mailbox.clone(), reports, attached };
        let (sender, inputs) = mpsc::channel();
        mailbox.send(Message::Watch(Box::new(Self {
            handle: handle.clone(),
            queue: Queue { inputs: sender, bytes: Arc::default() },
            has_ended: false,
            inputs,
            first_input: None,
            collector: Collector::new(setup),
            ring: None,
            shim_window: None,
        })));
        handle
    }

    /// Handles the inputs that wait. Tells whether there was time for all of them.
    pub(super) fn work_off_queue(&mut self, has_time: bool) -> bool {
        while let Some((time_ns, input)) =
            self.first_input.take().or_else(|| self.inputs.try_recv().ok())
        {
            if !self.handle(time_ns, &input, has_time) {
                self.first_input = Some((time_ns, input));
                return false;
            }
            self.queue.bytes.fetch_sub(queued_size(&input), Relaxed);
        }
        true
    }

    /// Returns `false`, with nothing done, if the input is slow and there is no time.
    pub(super) fn handle(&mut self, time_ns: u64, input: &Input, has_time: bool) -> bool {
        let unfinished = match input {
            Input::Record(_) | Input::Event(_) | Input::Discard => None,
            Input::End(Role::Primary, _) => Some(Unfinished::Skip),
            _ => Some(Unfinished::Stop),
        };
        if unfinished.is_some_and(|it| !self.read_ring(time_ns, it, has_time)) {
            return false;
        }
        let has_room = self.collector.aggregator.space().regions()
            < 2 * self.collector.listed_regions + SPARE_REGIONS;
        match input {
            Input::Record(words) => {
                let hit = Hit::check(bytemuck::cast_slice(words));
                return hit.is_none_or(|hit| self.apply(time_ns, &Event::Hit(&hit), has_time));
            }
            Input::Event(event) => {
                let leaves_survivors = matches!(**event, Event::WindowClosed { .. })
                    && self.collector.aggregator.follows_survivors(time_ns);
                if (leaves_survivors && !has_time) || !self.apply(time_ns, event, has_time) {
                    return false;
                }
                if leaves_survivors {
                    self.collector.read_survivors(time_ns);
                }
                if let Event::WindowClosed { source, .. } = **event {
                    self.summarize(time_ns);
                    self.handle.report(Report::Drained(source));
                }
            }
            Input::CodeMapped(mapping, file) if has_room && (has_time || mapping.inode == 0) => {
                self.collector.map(time_ns, mapping.clone(), file);
            }
            Input::Resident(event, reading_time) => {
                let start = thread_cpu_time();
                self.read_losses(time_ns);
                if !self.apply(time_ns, event, has_time) {
                    return false;
                }
                let (pid, cost) = (self.handle.id.pid, *reading_time + (thread_cpu_time() - start));
                log::debug!("read the resident pages of process {pid} in {cost:?}");
                self.handle
                    .reports
                    .send_without_waking((self.handle.id, Report::ResidentCost(cost)));
            }
            Input::Summarize => self.summarize(time_ns),
            Input::ReadRing => {}
            Input::Flush => self.handle.report(Report::Flushed),
            Input::ListMappings(None) if time_ns < self.collector.listed_ns => {}
            Input::ScanPages if !self.collector.is_scan_due(time_ns) => {}
            _ if !has_time => return false,
            Input::CodeMapped(mapping, file) => {
                self.collector.list_mappings(time_ns);
                self.collector.map(time_ns, mapping.clone(), file);
            }
            Input::ListMappings(is_complete) => {
                self.collector.sees_every_mapping =
                    is_complete.unwrap_or(self.collector.sees_every_mapping);
                self.collector.list_mappings(time_ns);
            }
            Input::CloseUnmapped(inodes, read_ns) => {
                self.collector.close_unmapped(time_ns, inodes, *read_ns)
            }
            Input::Snapshot(reply) => {
                self.read_losses(time_ns);
                let profile = self.collector.profile(Role::Primary, time_ns, Ending::Running);
                profile.into_iter().for_each(|it| _ = reply.send(it));
            }
            &Input::End(role, ending) => {
                self.read_losses(time_ns);
                self.has_ended = role == Role::Primary;
                if let Some(ended) = self.collector.end(role, time_ns, ending) {
                    self.collector.aggregator.free_ended();
                    self.handle.report(Report::Ended(ended.into()));
                }
            }
            &Input::ReadSamples(table) => self.collector.read_samples(time_ns, table),
            Input::ScanPages => self.collector.scan_pages(time_ns),
            Input::Discard => self.has_ended = true,
        }
        true
    }

    #[inline]
    pub(super) fn apply(&mut self, time_ns: u64, event: &Event, has_time: bool) -> bool {
        let is_of_shim = match event {
            Event::Hit(hit) => hit.source == Source::Shim,
            _ => true,
        };
        match is_of_shim || self.ring.is_some() {
            true => self.apply_beside_ring(time_ns, event, has_time),
            false => self.collector.apply(time_ns, event, has_time),
        }
    }

    #[inline(never)]
    fn apply_beside_ring(&mut self, time_ns: u64, event: &Event, has_time: bool) -> bool {
        let (mut window, mut looks_for_ring, mut unfinished) =
            (self.shim_window, false, Unfinished::Stop);
        match event {
            Event::WindowOpened { window: Window { source: Source::Shim, epoch, .. }, .. }
                if window.is_none_or(|it| it.0 != *epoch) =>
            {
                self.ring = None;
                (window, looks_for_ring) = (Some((*epoch, 0)), true)
            }
            Event::WindowClosed { source: Source::Shim, .. } | Event::Execed => {
                (window, unfinished) = (None, Unfinished::Skip)
            }
            Event::Hit(Hit { source: Source::Shim, body, .. })
                if !matches!(body, Body::Tick(_)) =>
            {
                unfinished = Unfinished::Wait;
                if let (Some((_, samples)), Body::Returned(..)) = (&mut window, body) {
                    *samples = samples.saturating_add(1);
                    looks_for_ring = *samples > SAMPLES_BEFORE_RING && samples.is_power_of_two();
                }
            }
            _ => {}
        }
        if let Some((epoch, _)) = window
            && looks_for_ring
            && self.ring.is_none()
        {
            if !has_time {
                return false;
            }
            self.open_ring(time_ns, epoch);
        }
        let is_applied = self.read_ring(time_ns, unfinished, has_time)
            && self.collector.apply(time_ns, event, has_time);
        if is_applied {
            self.shim_window = window;
            self.ring.take_if(|_| window.is_none());
        }
        is_applied
    }

    fn open_ring(&mut self, time_ns: u64, epoch: u8) {
        let pid = self.handle.id.pid;
        match SampleRing::open(pid, epoch) {
            // After an exec, it would be the next program's.
            _ if !self.collector.runs_same_image() => {}
            Ok(ring) => self.ring = ring,
            // An earlier reader may have left it open, and the shim then writes there.
            Err(error) => {
                log::warn!("cannot read the samples of process {pid} from its ring: {error:#}");
                self.collector.apply(time_ns, &Event::LateProbe, true);
            }
        }
    }

    fn read_ring(&mut self, time_ns: u64, unfinished: Unfinished, has_time: bool) -> bool {
        let ring_and_slot = self.ring.as_mut().zip(self.handle.slot(Source::Shim));
        ring_and_slot.is_none_or(|(ring, slot)| {
            ring.read(&mut self.collector, slot, time_ns, unfinished, has_time)
        })
    }

    fn read_losses(&mut self, time_ns: u64) {
        for source in SOURCES {
            let Some(lost) = self.handle.slot(source).map(super::lost) else { continue };
            self.apply(time_ns, &Event::Lost(source, lost), true);
        }
    }

    fn summarize(&mut self, time_ns: u64) {
        self.read_losses(time_ns);
        let mut summary = self.collector.aggregator.summary(Role::Primary, time_ns);
        summary.reading_ns = self.collector.reading_ns;
        let summary = Report::Summary(summary.into());
        self.handle.reports.send_without_waking((self.handle.id, summary));
    }
}
