//! The router and its trackers, with made-up records in place of a ring. None needs root.

use std::fs::File;
use std::os::fd::AsFd;
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use bytemuck::{bytes_of, cast_slice, pod_collect_to_vec};
use nix::sys::memfd::{MFdFlags, memfd_create};
use profiler_common::event::{Allocation, kind};
use profiler_common::slot::{MAX_PROCESSES, Slot};
use profiler_profile::os::monotonic_ns;
use profiler_profile::snapshot::{Ending, Snapshot, Source};
use profiler_profile::symbolize::{Profile, UnloadedQueue};

use super::replay_tests::{JIT, allocation, anonymous_code, header, start, totals, window};
use super::router::{MAX_QUEUED_BYTES, Router};
use super::tracker::SPARE_REGIONS;
use super::{
    ImageId, Input, Mailbox, Message, Report, Reports, Tracker, TrackerHandle, TrackerSetup,
};
use crate::event::{Event, Hit, Role};
use crate::files::FileCache;
use crate::probes::Slots;
use crate::probes::sideband::Record;
use crate::wake::Waker;

const STACK_BYTES: usize = 1000;

struct Rig {
    router: Router,
    mailbox: Mailbox,
    messages: mpsc::Receiver<(u64, Message)>,
    reports: (Reports, mpsc::Receiver<(ImageId, Report)>),
    slots: Arc<Slots>,
    waker: Waker,
    blocks: u64,
}

impl Rig {
    fn new() -> Self {
        let waker = Waker::new().unwrap();
        let ((sender, messages), reports) = (waker.channel(), waker.channel());
        let memory = File::from(memfd_create(c"slots", MFdFlags::MFD_CLOEXEC).unwrap());
        memory.set_len(u64::from(MAX_PROCESSES) * size_of::<Slot>() as u64).unwrap();
        let (mailbox, slots) = (Mailbox(sender), Slots::map(memory.as_fd()).unwrap());
        Self {
            router: Router::new(mailbox.clone()),
            mailbox,
            messages,
            reports,
            slots,
            waker,
            blocks: 0,
        }
    }

    fn watch(&self, number: u32) -> TrackerHandle {
        let setup = TrackerSetup {
            id: ImageId { pid: std::process::id(), number },
            start: start(),
            executable: None,
            root: File::open("/").unwrap().into(),
            parses_tables_early: false,
            files: FileCache::new(Default::default()).into(),
            unloaded_queue: UnloadedQueue::start(Vec::new()).unwrap().into(),
            reports: self.reports.0.clone(),
            log: None,
        };
        let tracker = Tracker::start(setup, &self.mailbox);
        tracker.attach(Source::Allocator, self.slots.lease().unwrap().into(), Box::new(|_| ()));
        tracker.send(Input::CodeMapped(anonymous_code(JIT), Default::default()));
        tracker.event(Event::RecordingStarted { role: Role::Primary, tick_hz: 0, unix_ns: 0 });
        tracker
    }

    fn open_window(tracker: &TrackerHandle) {
        tracker.event(Event::WindowOpened {
            role: Role::Primary,
            window: window(Source::Allocator, 1),
        });
    }

    /// Hands the router a record of a new block of one byte.
    fn allocate(&mut self, image: u32, time_ns: u64) {
        self.router.schedule(self.messages.try_iter());
        self.blocks += 1;
        let event = allocation(header(image, kind::ALLOCATION), self.blocks << 4, 1);
        let event = Allocation { stack_len: STACK_BYTES as u64, ..event };
        let words: Vec<u64> = pod_collect_to_vec(&[bytes_of(&event), &[0; STACK_BYTES]].concat());
        self.router.hit(time_ns, &Hit::check(cast_slice(&words)).unwrap());
    }

    /// Keeps the tracker's worker in a snapshot until that is received.
    fn begin_endless_snapshot(tracker: &TrackerHandle) -> mpsc::Receiver<Profile> {
        let (reply, profile) = mpsc::sync_channel(0);
        tracker.send(Input::Snapshot(reply));
        profile
    }

    fn end(&mut self, tracker: &TrackerHandle) -> Snapshot {
        tracker.send(Input::End(Role::Primary, Ending::Exited));
        let deadline = Instant::now() + Duration::from_secs(120);
        while Instant::now() < deadline {
            self.router.schedule(self.messages.try_iter());
            self.router.advance(u64::MAX);
            for (id, report) in self.reports.1.try_iter() {
                if let Report::Ended(ended) = report {
                    assert_eq!(id, tracker.id);
                    return ended.profile.snapshot;
                }
            }
            self.waker.wait(Duration::from_secs(1));
        }
        panic!("no last profile came");
    }
}

#[test]
fn a_message_takes_effect_at_its_time_however_late_the_ring_is_read() {
    let mut rig = Rig::new();
    let (tracker, before_ns) = (rig.watch(1), monotonic_ns());
    Rig::open_window(&tracker);
    let inside_ns = monotonic_ns();
    tracker.event(Event::WindowClosed {
        source: Source::Allocator,
        epoch: 1,
        overhead_ns: 0,
        cpu_ns: 0,
    });
    for time_ns in [before_ns - 1, inside_ns - 1, inside_ns - 1, monotonic_ns()] {
        rig.allocate(1, time_ns);
    }
    assert_eq!(totals(&rig.end(&tracker)), [2, 0, 2]);
}

#[test]
fn a_snapshot_that_never_ends_costs_no_other_process_an_event() {
    let mut rig = Rig::new();
    let (slow, other) = (rig.watch(1), rig.watch(2));
    [&slow, &other].into_iter().for_each(Rig::open_window);
    rig.allocate(1, monotonic_ns());
    let snapshot = Rig::begin_endless_snapshot(&slow);
    (0..100).for_each(|_| rig.allocate(1, monotonic_ns()));
    let many = (4 * MAX_QUEUED_BYTES / STACK_BYTES) as u64;
    (0..many).for_each(|_| rig.allocate(2, monotonic_ns()));

    let other = rig.end(&other);
    assert_eq!((totals(&other), other.basis()), ([many, many, 0], "exact"));
    assert_eq!(totals(&snapshot.recv().unwrap().snapshot), [1, 1, 0]);
    let slow = rig.end(&slow);
    assert_eq!((totals(&slow), slow.basis()), ([101, 101, 0], "exact"));
}

#[test]
fn a_full_queue_gives_up_stacks_first_and_counts_all_that_it_loses() {
    let mut rig = Rig::new();
    let tracker = rig.watch(1);
    Rig::open_window(&tracker);
    let snapshot = Rig::begin_endless_snapshot(&tracker);
    let sent = (4 * MAX_QUEUED_BYTES / STACK_BYTES) as u64;
    (0..sent).for_each(|_| rig.allocate(1, monotonic_ns()));
    drop(snapshot);

    let last = rig.end(&tracker);
    let (counted, losses) = (totals(&last)[0], last.losses);
    assert!(losses.ring_full_stacks > 0 && losses.ring_full_allocations > 0, "{losses:?}");
    assert!((counted - losses.ring_full_stacks) as usize * STACK_BYTES <= MAX_QUEUED_BYTES);
    assert_eq!(counted + losses.ring_full_allocations, sent);
}

#[test]
fn a_process_is_told_to_wait_while_its_queue_fills_but_not_once_it_is_stuck() {
    let mut rig = Rig::new();
    let tracker = rig.watch(1);
    Rig::open_window(&tracker);
    let _snapshot = Rig::begin_endless_snapshot(&tracker);
    let waits = [(); 4].map(|()| {
        (0..MAX_QUEUED_BYTES * 3 / 10 / STACK_BYTES).for_each(|_| rig.allocate(1, monotonic_ns()));
        let slot = tracker.slot(Source::Allocator).unwrap();
        slot.is_backlogged.load(std::sync::atomic::Ordering::Relaxed)
    });
    assert_eq!(waits, [1, 1, 0, 0]);
}

#[test]
fn an_exec_detaches_a_source_that_was_attached_before_the_exec_was_read() {
    let mut rig = Rig::new();
    let tracker = rig.watch(1);
    rig.mailbox.send(Message::Sideband(Record::Execed { pid: tracker.id.pid }, Default::default()));
    let (detach, detached) = mpsc::channel();
    let slot = rig.slots.lease().unwrap().into();
    tracker.attach(Source::Shim, slot, Box::new(move |it| detach.send(it).unwrap()));
    assert_eq!(rig.end(&tracker).capture.ending, Ending::Execed);
    assert_eq!(detached.try_recv(), Ok(super::Activity::Execed));
}

#[test]
fn code_that_a_jit_compiler_has_dropped_does_not_pile_up() {
    let rig = Rig::new();
    rig.watch(1);
    let Ok((_, Message::Watch(mut tracker))) = rig.messages.try_recv() else {
        panic!("no tracker")
    };
    for page in 0..10 * SPARE_REGIONS as u64 {
        assert!(tracker.handle(
            0,
            &Input::CodeMapped(anonymous_code(JIT + (page << 13)), Default::default()),
            true
        ));
        assert!(tracker.collector.aggregator.space().regions() < 2 * SPARE_REGIONS);
    }
}
