//! Sends the process's calls, or its samples, to memprofd through shared memory.

pub mod calls;
mod connect;
mod offer;
pub mod programs;
pub mod python;
mod ring;
mod stacks;

use core::cell::UnsafeCell;
use core::iter::empty;
use core::mem::MaybeUninit;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use core::sync::atomic::{AtomicBool, AtomicU8, AtomicU32, AtomicU64, AtomicUsize, compiler_fence};

use connect::Address;
use ring::Ring;
use stacks::Slots;

use crate::python::KnownCode;
use crate::shared::ring::{Control, NO_SLOT, SAMPLES_BEFORE_RING, STACK_SLOTS, StackChange, kind};
use crate::thread::{Thread, thread};
use crate::unwind::{Cursor, cache, stack};
use crate::{inserted, markers, sandbox, sys};

/// Code in no file is announced by the megabyte, and this many times at most.
const MAX_ANONYMOUS_ANNOUNCEMENTS: u32 = 1024;

/// The values of [`Connection::state`].
const NEW: u8 = 0;
const CONNECTING: u8 = 1;
const OPEN: u8 = 2;
const FAILED: u8 = 3;

/// The kernel gives a forked child zeros here, however it was forked. It then gets its own ring.
#[repr(C)]
struct Connection {
    state: AtomicU8,
    ring: UnsafeCell<MaybeUninit<Ring>>,
    /// The calls that other threads have made while one was connecting.
    missed: AtomicU64,
    /// The samples that have fired a probe while a ring was wanted.
    traps: AtomicU32,
    anonymous_announcements: AtomicU32,
    /// The code that the reader has been told of.
    announced: [AtomicUsize; 256],
    slots: Slots,
    known_code: [KnownCode; python::KNOWN_SETS],
}

/// 0 until a ring is needed.
static CONNECTION: AtomicUsize = AtomicUsize::new(0);
/// Whether the ring is a recorder's. Otherwise the shim makes it for a reader of its probes.
static IS_RECORDED: AtomicBool = AtomicBool::new(false);
static SAMPLE_BYTES: AtomicU64 = AtomicU64::new(0);

static mut RECORDER: Address = Address::NONE;
static THREADS: AtomicU32 = AtomicU32::new(0);

/// Connects to the recorder that the variable names, if that wants the process.
///
/// # Safety
/// It may run only once, before the program has a second thread.
pub unsafe fn start(variable: &[u8]) {
    let Some(address) = Address::parse(variable) else { return };
    let Some(memory) =
        stacks::reserve(1).and_then(|()| sys::map_wiped_on_fork(size_of::<Connection>()))
    else {
        return drop(address.connect());
    };
    // SAFETY: the caller's promise.
    unsafe { RECORDER = address };
    CONNECTION.store(memory, Relaxed);
    IS_RECORDED.store(true, Relaxed);
    match connection().filter(|it| it.connect()).and_then(Connection::ring) {
        Some(ring) => {
            SAMPLE_BYTES.store(ring.control.settings.0.sample_bytes.load(Relaxed), Relaxed)
        }
        None => {
            IS_RECORDED.store(false, Relaxed);
            CONNECTION.store(0, Relaxed);
        }
    }
}

#[inline(always)]
fn connection() -> Option<&'static Connection> {
    // SAFETY: the memory stays mapped, and all zeros is a valid value.
    unsafe { (CONNECTION.load(Relaxed) as *const Connection).as_ref() }
}

#[inline(always)]
pub fn is_on() -> bool {
    IS_RECORDED.load(Relaxed)
}

/// Maps a second slot for stacks, which a signal handler needs if it interrupts a call.
pub fn reserve_for_handler() {
    stacks::reserve(2);
}

/// The interval that the recorder has asked for, or 0.
pub fn sample_bytes() -> u64 {
    SAMPLE_BYTES.load(Relaxed)
}

pub fn is_exact() -> bool {
    is_on() && sample_bytes() == 0
}

impl Connection {
    #[inline(always)]
    fn any_ring(&self) -> Option<&Ring> {
        // SAFETY: it was written before the state.
        (self.state.load(Acquire) == OPEN).then(|| unsafe { (*self.ring.get()).assume_init_ref() })
    }

    #[inline(always)]
    fn ring(&self) -> Option<&Ring> {
        self.any_ring().filter(|it| !it.is_closed())
    }

    /// Tells whether there is a ring, which may be closed.
    #[cold]
    #[inline(never)]
    fn connect(&self) -> bool {
        // If a signal handler forked meanwhile, its child would go on with its parent's ring.
        if self.state.load(Acquire) == NEW && !sandbox::has_filter() {
            sys::without_signals(|mask| {
                if self.state.compare_exchange(NEW, CONNECTING, Acquire, Acquire).is_ok()
                    && self.open(mask).is_none()
                {
                    let _is_child =
                        self.state.compare_exchange(CONNECTING, FAILED, Release, Relaxed);
                }
            });
        }
        let state = self.state.load(Acquire);
        self.missed.fetch_add((state == CONNECTING).into(), Relaxed);
        state == OPEN
    }

    fn open(&self, mask: u64) -> Option<()> {
        let is_same_process = || self.state.load(Relaxed) == CONNECTING;
        // SAFETY: the address no longer changes, the ring stays mapped, and nothing reads it yet.
        let control = unsafe {
            let (address, bytes) = match is_on() {
                true => { RECORDER }.ask_for_ring(mask, is_same_process),
                false => offer::make_ring(),
            }?;
            (*self.ring.get()).write(Ring::at(address, bytes)?).control
        };
        self.state.store(OPEN, Release);
        control.lost_frees.fetch_add(self.missed.load(Relaxed), Relaxed);
        control.is_accepted.store(1, Release);
        Some(())
    }
}

/// Runs `write` if there is a ring.
#[inline(always)]
fn with_ring<T>(write: impl FnOnce(&Connection, &Ring, &Thread) -> T) -> Option<T> {
    let (connection, thread) = (connection()?, thread());
    // No record is open yet, since a handler may jump out of the wait for a ring.
    if connection.state.load(Relaxed) != OPEN && is_on() {
        connection.connect();
    }
    thread.open_records.update(|it| it.wrapping_add(1));
    compiler_fence(SeqCst);
    let mut outcome = None;
    if let Some(ring) = connection.ring() {
        if thread.number.get() == 0 {
            introduce(ring, thread);
        }
        outcome = Some(write(connection, ring, thread));
    }
    compiler_fence(Release);
    thread.open_records.update(|it| it.wrapping_sub(1));
    outcome
}

/// Runs `write`, with the thread's number, if the samples go to a ring.
pub fn with_sample_ring<T>(write: impl FnOnce(&Ring, u64) -> Option<T>) -> Option<T> {
    (is_on() || markers::is_ring_wanted()).then_some(())?;
    with_ring(|_, ring, thread| write(ring, thread.number.get().into()))?
}

/// Counts a sample or its end that a recorder's ring has not taken.
pub fn count_loss(counter: fn(&Control) -> &AtomicU64) {
    is_on().then(|| with_ring(|_, ring, _| counter(ring.control).fetch_add(1, Relaxed)));
}

/// A sample has fired a probe.
pub fn note_trap() {
    if is_on() || !markers::is_ring_wanted() || sandbox::has_filter() {
        return;
    }
    if connection().is_none()
        && let Some(memory) = sys::map_wiped_on_fork(size_of::<Connection>())
    {
        let _another_thread_was_first = CONNECTION.compare_exchange(0, memory, Relaxed, Relaxed);
    }
    if let Some(connection) = connection()
        && connection.traps.fetch_add(1, Relaxed) == SAMPLES_BEFORE_RING
    {
        connection.connect();
    }
}

#[cold]
fn introduce(ring: &Ring, thread: &Thread) {
    inserted::IS_BUILT.then(sandbox::ask_about_counter);
    let (earlier, stack) = (THREADS.fetch_add(1, Relaxed), stack::of(thread));
    // No thread has such an id, which the probes use for the same purpose.
    thread.number.set((1 << 30) | (earlier % (1 << 30)));

    thread.stack_slot.set((earlier as usize % STACK_SLOTS) as u8);
    if is_on() && !stack::is_top_of_main(stack.end) {
        ring.send(kind::THREAD_STACK, [stack.start as u64, stack.len() as u64], empty());
    }
}

/// The address and the size of the ring, if a call that a signal has interrupted may be using it.
/// Otherwise zeros.
pub fn interrupted_ring() -> [usize; 2] {
    let ring = connection().and_then(Connection::any_ring);
    ring.filter(|_| thread().open_records.get() > 0).map_or([0, 0], Ring::memory)
}

/// Call this in a new child, with its parent's [`interrupted_ring`]. It connects now, because it may
/// go on to leave the recorder's reach.
pub fn after_fork([address, bytes]: [usize; 2]) {
    let Some(connection) = connection().filter(|_| address != 0) else {
        with_ring(|_, _, _| {});
        return;
    };
    // The interrupted record is finished in memory of no use. A second fork inherits that.
    sys::map_zeros_at(address, bytes);
    // SAFETY: that memory stays mapped. The interrupted call may still read the ring's fields.
    unsafe { (*connection.ring.get()).write(Ring::closed_at(address)) };
    connection.state.store(OPEN, Release);
}

/// Sends a record that may end a block or a mapping. The thread's number follows the values.
#[inline(always)]
fn release<const N: usize>(kind: u8, values: impl FnOnce(u64) -> [u64; N]) {
    with_ring(
        #[inline(always)]
        |_, ring, thread| {
            if ring.send(kind, values(thread.number.get().into()), empty()).is_none() {
                ring.control.lost_frees.fetch_add(1, Relaxed);
            }
        },
    );
}

#[inline(never)]
pub fn free(kind: u8, address: usize, caller: usize) {
    release(kind, |_| [address as u64, caller as u64]);
}

pub fn begin_resize(address: usize) {
    release(kind::RESIZE, |thread| [address as u64, thread]);
}

/// Sends a record that has only a kind.
pub fn notice(kind: u8) {
    release(kind, |_| []);
}

/// Sends a new block or mapping, with its stack.
#[inline(always)]
pub fn result(kind: u8, address: usize, size: u64, resized: usize, caller: Cursor) {
    with_ring(
        #[inline(always)]
        move |connection, ring, thread| {
            if connection
                .slots
                .send(ring, thread, kind, [address as u64, size, resized as u64], caller)
                .is_none()
            {
                ring.control.lost_allocations.fetch_add(1, Relaxed);
                ring.control.lost_frees.fetch_add((resized != 0).into(), Relaxed);
            }
        },
    );
}

/// The values for a result without a stack.
pub fn bare(address: usize, size: u64, resized: usize, thread: u64) -> [u64; 4] {
    let change = StackChange { thread: thread as u32, slot: NO_SLOT, ..StackChange::default() };
    [address as u64, size, resized as u64, change.pack()]
}

/// Has the reader look at the mappings while they are as they are.
fn await_listing(ring: &Ring, kind: u8) {
    ring.send(kind, [], empty()).into_iter().for_each(|end| ring.flush(end, ring.may_wait));
}

/// A stack has an address in a file that was loaded after the start, or in no file.
pub fn announce_code(bias: Option<usize>, address: usize) {
    if !is_on() {
        return;
    }
    with_ring(|connection, ring, _| {
        let key = bias.unwrap_or(address >> 20) ^ !cache::generation().rotate_right(16);
        let place = &connection.announced[key.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 56];
        let count_anonymous = || connection.anonymous_announcements.fetch_add(1, Relaxed);
        if place.load(Relaxed) != key
            && (bias.is_some() || count_anonymous() < MAX_ANONYMOUS_ANNOUNCEMENTS)
        {
            await_listing(ring, kind::CODE_MAPPED);
            place.store(key, Relaxed);
        }
    });
}

/// The reader must have listed a library before it goes, and be done with it before the program
/// rewrites it or loads another in its place. So even a sampled process waits here.
pub fn around_unloading(kind: u8) {
    let send = |ring: &Ring| ring.send(kind, [], empty()).map(|end| ring.flush(end, true));
    is_on().then(|| with_ring(|_, ring, _| send(ring)));
}

/// The recorder reads the resident memory once more, before it is gone.
pub extern "C" fn before_exit() {
    around_unloading(kind::EXITING);
}

/// A library may have an allocator of its own, and then be in no stack.
#[cold]
fn after_loading() {
    with_ring(|_, ring, _| await_listing(ring, kind::CODE_MAPPED));
}
