//! Each test saves a run of made-up events and replays it, so none needs root or a kernel.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use bytemuck::{Zeroable, bytes_of, cast_slice, pod_collect_to_vec};
use profiler_common::event::{Allocation, Header, Registers, Release, Tick, kind};
use profiler_profile::snapshot::{Ending, Losses, ProcessInfo, Snapshot, Source, Truncation};
use tempfile::TempDir;

use super::{EventLog, replay};
use crate::event::{Event, Hit, Lost, Role, Start, Window, stream_number};
use crate::process::{self, MappedFile, Mapping};

const MS: u64 = 1_000_000;

/// The CPU time of a process that uses none in its gaps.
const IDLE_CPU_NS: u64 = 1;

/// Code that no file backs, in which made-up calls return.
pub(super) const JIT: u64 = 0x10_0000;

pub(super) fn start() -> Start {
    let exe = process::exe_id(std::process::id()).unwrap();
    Start {
        info: ProcessInfo::default(),
        exe,
        main_stack_top: 0,
        from_start: true,
        is_forked: false,
    }
}

pub(super) fn anonymous_code(start: u64) -> Mapping {
    Mapping { start, end: start + 0x1000, file_offset: 0, inode: 0, path: "".into() }
}

pub(super) fn window(source: Source, epoch: u8) -> Window {
    let sample_bytes = if source == Source::Allocator { 0 } else { 64 };
    Window {
        source,
        epoch,
        sample_bytes,
        sees_mappings: true,
        cpu_ns: IDLE_CPU_NS,
        ..Window::default()
    }
}

/// Of the first window of an image's allocator.
pub(super) fn header(image: u32, kind: u8) -> Header {
    Header { kind, epoch: 1, process: stream_number(image, Source::Allocator), ..Header::zeroed() }
}

pub(super) fn allocation(header: Header, address: u64, size: u64) -> Allocation {
    let caller = Registers { ip: JIT + 1, ..Registers::default() };
    Allocation { header, address, size, weight: 1, caller, ..Allocation::zeroed() }
}

struct Run {
    folder: TempDir,
    log: EventLog,
    now_ns: u64,
    /// That of the next hit, but for its kind.
    header: Header,
}

impl Run {
    /// With a primary recording whose first window on `source` is open.
    fn new(source: Source) -> Self {
        let folder = TempDir::new().unwrap();
        let log = EventLog::create(&folder.path().join("events"), 0, &start()).unwrap();
        let mut run = Self { folder, log, now_ns: 0, header: header(1, 0) };
        run.event(Event::Mapped { mapping: anonymous_code(JIT), about: None, file: None });
        run.event(Event::RecordingStarted { role: Role::Primary, tick_hz: 1000, unix_ns: 0 });
        run.open(Role::Primary, source, 1);
        run
    }

    fn event(&mut self, event: Event) {
        self.log.event(self.now_ns, &event);
    }

    fn open(&mut self, role: Role, source: Source, epoch: u8) {
        (self.header.process, self.header.epoch) = (stream_number(1, source), epoch);
        self.event(Event::WindowOpened { role, window: window(source, epoch) });
    }

    fn close(&mut self, source: Source, epoch: u8) {
        self.event(Event::WindowClosed { source, epoch, overhead_ns: 0, cpu_ns: IDLE_CPU_NS });
    }

    fn record(&mut self, parts: &[&[u8]]) {
        let words: Vec<u64> = pod_collect_to_vec(&parts.concat());
        let bytes = &cast_slice(&words)[..parts.concat().len()];
        Hit::check(bytes).into_iter().for_each(|hit| self.event(Event::Hit(&hit)));
    }

    fn allocate(&mut self, address: u64, size: u64) {
        let header = Header { kind: kind::ALLOCATION, ..self.header };
        self.record(&[bytes_of(&allocation(header, address, size))]);
    }

    fn release(&mut self, kind: u8, address: u64) {
        let header = Header { kind, ..self.header };
        self.record(&[bytes_of(&Release { header, address, caller: 0, flags: 0 })]);
    }

    fn bytes(mut self) -> Vec<u8> {
        self.log.snapshot(self.now_ns, Role::Secondary, Ending::Detached);
        self.log.snapshot(self.now_ns, Role::Primary, Ending::Exited);
        fs::read(self.folder.path().join("events")).unwrap()
    }

    /// The secondary recording's snapshot comes first, if there is one.
    fn replay<const N: usize>(self) -> [Snapshot; N] {
        replay(&self.bytes()[..]).unwrap().try_into().unwrap()
    }
}

/// The allocations, the live bytes and the censored blocks.
pub(super) fn totals(snapshot: &Snapshot) -> [u64; 3] {
    snapshot.contexts.iter().map(|it| &it.stats).fold([0; 3], |[count, live, censored], it| {
        [
            it.mib.alloc_count.saturating_add(count),
            it.live_bytes.saturating_add(live),
            it.uncertainty().censored_count.saturating_add(censored),
        ]
    })
}

/// Gives this thread's registers and stack, with the return addresses that glibc finds in it.
#[inline(never)]
fn own_stack(depth: u32) -> (Registers, Vec<u8>, Vec<u64>) {
    if depth > 0 {
        return std::hint::black_box(own_stack(std::hint::black_box(depth - 1)));
    }
    let (registers, mut addresses) = (crate::arch::own_registers(), vec![0u64; 256]);
    // SAFETY: the buffer has room for that many pointers.
    let count = unsafe { libc::backtrace(addresses.as_mut_ptr().cast(), 256) };
    addresses.truncate(count as usize);
    let writable = process::mappings(std::process::id(), 'w').unwrap();
    let stack = writable.iter().find(|it| (it.start..it.end).contains(&registers.sp)).unwrap();
    let mut copy = vec![0; (stack.end - registers.sp).min(128 << 10) as usize];
    File::open("/proc/self/mem").unwrap().read_exact_at(&mut copy, registers.sp).unwrap();
    (registers, copy, addresses)
}

fn map_own_files(run: &mut Run) -> Vec<Mapping> {
    let mut mappings = process::executable_mappings(std::process::id()).unwrap();
    mappings.retain(|it| it.inode != 0);
    for mapping in mappings.clone() {
        let file = MappedFile::read(File::open(&mapping.path).unwrap()).unwrap();
        run.event(Event::Mapped { mapping, about: None, file: Some(Arc::new(file)) });
    }
    mappings
}

#[test]
fn a_real_stack_unwinds_as_glibc_unwinds_it_and_a_partial_copy_says_so() {
    let (mut run, (caller, stack, expected)) = (Run::new(Source::Allocator), own_stack(20));
    let mappings = map_own_files(&mut run);
    for (address, stack) in [(0x1000, &stack[..]), (0x2000, &stack[..64]), (0x3000, &[])] {
        let (stack_base, stack_len) = (caller.sp, stack.len() as u64);
        let event = allocation(header(1, kind::ALLOCATION), address, 8);
        run.record(&[bytes_of(&Allocation { caller, stack_base, stack_len, ..event }), stack]);
    }

    let [snapshot] = run.replay();
    let return_address = |&location: &u32| {
        let location = &snapshot.locations[location as usize];
        let path = &snapshot.modules[location.module.unwrap() as usize].path;
        let mapping = mappings.iter().find(|it| it.path == *path).unwrap();
        location.offset - mapping.file_offset + mapping.start + 1
    };
    assert!(expected.len() > 20);
    let callers = Vec::from_iter(snapshot.contexts[0].stack[1..].iter().map(return_address));
    assert_eq!(callers, expected[1..]);
    let truncations = Vec::from_iter(snapshot.contexts.iter().map(|it| it.truncation));
    assert_eq!(truncations, [None, Some(Truncation::StackTooLarge), Some(Truncation::RingFull)]);
}

#[test]
fn a_stack_is_read_against_the_mappings_of_its_own_moment() {
    let mut run = Run::new(Source::Allocator);
    run.allocate(0x1000, 8);
    let file = MappedFile::read(File::open("/proc/self/exe").unwrap()).unwrap();
    run.event(Event::Mapped { mapping: anonymous_code(JIT), about: None, file: Some(file.into()) });
    run.allocate(0x2000, 8);

    let [snapshot] = run.replay();
    let leaves = snapshot.contexts.iter().map(|it| &snapshot.locations[it.stack[0] as usize]);
    assert_eq!(
        Vec::from_iter(leaves.map(|it| (it.module, it.offset))),
        [(None, JIT), (Some(0), 0)]
    );
}

#[test]
fn another_thread_may_get_the_address_before_realloc_returns() {
    let mut run = Run::new(Source::Allocator);
    run.allocate(0x1000, 10);
    run.release(kind::RESIZE, 0x1000);
    run.header.thread = 2;
    run.allocate(0x1000, 200);
    let moved = allocation(header(1, kind::ALLOCATION), 0x2000, 3000);
    run.record(&[bytes_of(&Allocation { resized: 0x1000, ..moved })]);

    let [snapshot] = run.replay();
    assert_eq!((totals(&snapshot), snapshot.basis()), ([3, 3200, 0], "exact"));
}

#[test]
fn hits_after_an_exec_belong_to_the_next_program() {
    let mut run = Run::new(Source::Allocator);
    run.allocate(0x1000, 10);
    run.now_ns = 5 * MS;
    run.event(Event::Execed);
    run.now_ns = 9 * MS;
    run.release(kind::FREE, 0x1000);
    run.close(Source::Allocator, 1);

    let [snapshot] = run.replay();
    assert_eq!((totals(&snapshot), snapshot.basis()), ([1, 10, 0], "exact"));
    assert_eq!((snapshot.capture.ending, snapshot.capture.duration_ns), (Ending::Execed, 5 * MS));
}

#[test]
fn a_lost_free_censors_the_blocks_before_it_whether_or_not_a_hit_follows() {
    for (has_later_hit, expected) in [(true, [2, 200, 1]), (false, [1, 0, 1])] {
        let mut run = Run::new(Source::Allocator);
        run.allocate(0x1000, 10);
        run.header.lost_frees = 1;
        has_later_hit.then(|| run.allocate(0x2000, 200));
        let events = Losses { ring_full_frees: 1, ..Losses::default() };
        run.event(Event::Lost(Source::Allocator, Lost { events, ticks: 0 }));

        let [snapshot] = run.replay();
        assert_eq!((totals(&snapshot), snapshot.losses), (expected, events));
        assert_eq!(snapshot.basis(), "lower_bound");
    }
}

#[test]
fn a_malformed_record_is_a_loss_and_leaves_no_false_leak() {
    let mut run = Run::new(Source::Allocator);
    run.allocate(0x1000, 10);
    run.record(&[bytes_of(&header(1, kind::FREE))]);
    run.record(&[bytes_of(&header(1, 200))]);
    run.allocate(u64::MAX, 2);

    let [snapshot] = run.replay();
    assert_eq!((totals(&snapshot), snapshot.losses.unpaired_calls), ([1, 0, 1], 3));
}

#[test]
fn a_window_stands_for_the_gap_before_it_and_takes_no_hit_of_an_earlier_one() {
    let mut run = Run::new(Source::Allocator);
    run.allocate(0x1000, 10);
    run.now_ns = 10 * MS;
    run.close(Source::Allocator, 1);
    // A change of the sampling may cross the enforcer's detach.
    run.open(Role::Primary, Source::Allocator, 1);
    run.allocate(0x2000, 10);
    run.now_ns = 40 * MS;
    run.open(Role::Primary, Source::Allocator, 2);
    run.allocate(0x3000, 10);
    run.header.epoch = 1;
    run.allocate(0x4000, 10);
    run.now_ns = 50 * MS;
    run.close(Source::Allocator, 2);

    let [snapshot] = run.replay();
    let coverage = snapshot.capture.coverage;
    assert_eq!((coverage.windows, coverage.unprobed_ns), (2, 30 * MS));
    assert_eq!((totals(&snapshot), snapshot.basis()), ([1 + 4, 0, 1 + 4], "estimate"));
}

#[test]
fn an_exact_recording_beside_the_shim_leaves_the_sampled_one_whole() {
    let mut run = Run::new(Source::Shim);
    let sample = allocation(Header { kind: kind::SAMPLE, ..run.header }, 0x1000, 64);
    run.record(&[bytes_of(&Allocation { weight: 64, ..sample })]);
    run.now_ns = 10 * MS;
    run.event(Event::RecordingStarted { role: Role::Secondary, tick_hz: 0, unix_ns: 0 });
    run.open(Role::Secondary, Source::Allocator, 1);
    run.allocate(0x2000, 7);
    run.log.snapshot(run.now_ns, Role::Secondary, Ending::Detached);
    run.close(Source::Allocator, 1);
    let events = Losses { ring_full_frees: 1, ..Losses::default() };
    run.event(Event::Lost(Source::Allocator, Lost { events, ticks: 0 }));

    let [exact, sampled] = run.replay();
    assert_eq!((totals(&exact), exact.basis()), ([1, 7, 0], "exact"));
    let coverage = sampled.capture.coverage;
    assert_eq!((totals(&sampled), sampled.losses.total()), ([1, 64, 0], 0));
    assert_eq!(
        (coverage.windows, coverage.mode(), coverage.source()),
        (1, "sampled", Source::Shim)
    );
}

#[test]
fn no_record_panics_or_stalls_the_aggregator() {
    let (mut run, (caller, stack, _)) = (Run::new(Source::Allocator), own_stack(3));
    let code = map_own_files(&mut run);
    let mut random = fastrand::Rng::with_seed(13);
    for _ in 0..30_000 {
        let mut record = vec![0u64; random.usize(..=size_of::<Tick>() / 8 + 8)];
        for word in &mut record {
            let mapping = &code[random.usize(..code.len())];
            let (address, any) = (random.u64(mapping.start..mapping.end), random.u64(..));
            let words =
                [0, 1, 0x1000 * (any % 8), any, any >> 1, u64::MAX - any % 9, address, caller.sp];
            *word = words[random.usize(..words.len())];
        }
        let header = Header { kind: random.u8(..15), thread: random.u32(..3), ..run.header };
        let stack = &stack[..random.usize(..2000)];
        run.record(&[bytes_of(&header), cast_slice(&record), stack]);
        run.now_ns += random.u64(..MS);
        if random.u32(..3000) == 0 {
            let epoch = run.header.epoch;
            run.close(Source::Allocator, epoch);
            run.now_ns += random.u64(..1000 * MS);
            run.open(Role::Primary, Source::Allocator, epoch + 1);
        }
    }
    let [snapshot] = run.replay();
    assert!(totals(&snapshot)[0] > 1000 && snapshot.capture.ticks.seen > 100);
    assert!(snapshot.losses.unpaired_calls > 1000);
}

#[test]
fn a_damaged_file_gives_an_error_or_snapshots_but_no_panic() {
    let mut run = Run::new(Source::Allocator);
    (1..20).for_each(|block| run.allocate(block << 12, block));
    let (whole, mut random, mut errors) = (run.bytes(), fastrand::Rng::with_seed(1), 0);
    for _ in 0..3000 {
        let mut damaged = whole.clone();
        damaged[random.usize(..whole.len())] = random.u8(..);
        errors += u32::from(replay(&damaged[..]).is_err());
    }
    assert!(errors > 300);
    let error = replay(&whole[..whole.len() - 1]).unwrap_err();
    assert_eq!(error.to_string(), "it ends in the middle of an event");
}
