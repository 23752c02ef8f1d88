//! Each thread's countdown of bytes until its next sample.

use core::sync::atomic::Ordering::Relaxed;
use core::sync::atomic::{AtomicBool, AtomicU64};

use crate::thread::{Thread, stack_pointer, thread};

use crate::pages::{self, Call};
use crate::{inserted, live, markers, poisson, recording, report, samples, shared};

const WIDEST_FOR_ROOM: u64 = 512 << 10;

/// Varies the seeds of new threads, which may reuse an address.
static THREAD_SEEDS: AtomicU64 = AtomicU64::new(0);

/// Whether a block can be freed at any time without the shim's knowledge.
static MISSES_FREES: AtomicBool = AtomicBool::new(false);

/// Whether a block has been sampled since the last [`forget_any`].
static HAS_NEW_SAMPLES: AtomicBool = AtomicBool::new(false);

impl Thread {
    /// Gives the block that the program is to get. An empty block counts as one byte, or it could
    /// never be sampled.
    #[inline(always)]
    pub fn count(&self, address: usize, size: u64, call: Call) -> usize {
        match self.countdown.get().saturating_sub(size.max(1)) {
            0 if inserted::IS_BUILT => inserted::around_sample(|| sample(address, size, call)),
            0 => sample(address, size, call),
            left => {
                self.countdown.set(left);
                address
            }
        }
    }

    /// Seeds the thread if it has not drawn yet, and tells whether that was so.
    fn seed_if_new(&self) -> bool {
        let is_new = self.interval.get() == 0;
        if is_new {
            // The address varies the seed between runs.
            let mut number = THREAD_SEEDS.fetch_add(1, Relaxed);
            self.random.set(&raw const *self as u64 ^ poisson::random(&mut number));
        }
        is_new
    }

    pub fn next_random(&self) -> u64 {
        let mut state = self.random.get();
        let number = poisson::random(&mut state);
        self.random.set(state);
        number
    }

    fn draw(&self) -> u64 {
        let mut interval =
            if recording::is_on() { recording::sample_bytes() } else { markers::interval() };
        if pages::IS_BUILT {
            // At its narrow interval, a large heap would overflow the set of live blocks.
            let for_room = samples::interval().min(WIDEST_FOR_ROOM);
            interval = if for_room > markers::DEFAULT_INTERVAL {
                interval.max(for_room)
            } else {
                interval
            };
            pages::note_interval(interval);
        }
        if inserted::IS_BUILT && !markers::is_watched() {
            // The first sample after waking comes from this draw, and must not dwarf the others.
            interval = 4 * shared::insertion::INTERVAL;
        }
        self.interval.set(interval);
        poisson::gap(self.next_random(), self.interval.get())
    }
}

/// Only the build that places blocks passes the `function` that has given this one.
pub extern "C" fn count(address: usize, size: u64, function: usize) -> usize {
    thread().count(
        address,
        size,
        if pages::IS_BUILT { pages::call_of(function) } else { Call::Other },
    )
}

/// Handles a block that has used up the countdown, and returns its address.
#[cold]
#[inline(never)]
fn sample(mut address: usize, size: u64, call: Call) -> usize {
    let thread = thread();
    if thread.seed_if_new()
        && let left @ 1.. = thread.draw().saturating_sub(size.max(1))
    {
        thread.countdown.set(left);
        return address;
    }
    let interval = thread.interval.get();
    thread.countdown.set(thread.draw());
    let is_nested = thread.outer_call.get() > stack_pointer();
    if !is_nested {
        thread.outer_call.set(0);
    }
    let is_asleep = inserted::IS_BUILT && !markers::is_watched();
    if address != 0
        && !is_nested
        && !is_asleep
        && poisson::is_kept(thread.next_random(), size.max(1), interval)
    {
        address = take(address, size, interval, call);
        HAS_NEW_SAMPLES.store(true, Relaxed);
        if misses_frees() {
            forget_any();
        }
    }
    address
}

fn take(mut address: usize, size: u64, interval: u64, call: Call) -> usize {
    // The table keeps a sample of the samples, if its own interval is wider.
    let [weight, kept_weight] =
        [interval, interval.max(samples::interval())].map(|it| poisson::weight(size.max(1), it));
    // An inserted sampler keeps nothing while it has no reader.
    let is_kept = !inserted::IS_BUILT
        && !recording::is_on()
        && thread().next_random() % kept_weight.max(1) < weight;
    let sample =
        if is_kept || report::wants_stack() { samples::add(address, size, kept_weight) } else { 0 };
    if pages::IS_BUILT && sample != 0 && (is_kept || report::is_watched()) {
        address = pages::place(address, size, call, sample);
        samples::set_address(sample, address);
    }
    if is_kept {
        samples::set_live(sample, true);
        (sample == 0).then(samples::note_loss);
    }
    // A reader that comes meanwhile finds the block in the table, or is told of it, or both.
    let is_watched = report::is_watched();
    if is_watched {
        report::alloc(address, size, weight, sample);
    }
    if !is_kept {
        samples::remove(sample);
    }
    // The free of a placed block must be seen, even if its reader has just left.
    if is_kept || is_watched || (pages::IS_BUILT && sample != 0) {
        live::insert(address, if is_kept { sample } else { 0 });
    }
    address
}

/// From now on, every call takes the exports' slow paths.
pub fn stop() {
    thread().countdown.set(0);
}

/// Must run before the allocator frees the block, since another thread may then get the address.
/// Tells whether it is a placed block, which only a function that takes no size may free.
pub extern "C" fn forget(address: usize) -> bool {
    live::remove(address).is_some_and(|sample| {
        pages::note_freed(sample);
        samples::remove(sample);
        report::free(address);
        pages::unwatch(address)
    })
}

/// As [`forget`], for a call that may fail. If it returns `true`, [`end_resize`] must follow.
#[inline(always)]
pub fn begin_resize(address: usize) -> bool {
    live::remove(address).map(|sample| begin_sampled_resize(address, sample)).is_some()
}

#[cold]
fn begin_sampled_resize(address: usize, sample: samples::Sample) {
    samples::set_live(sample, false);
    // A call that is nested in another has the same block, or has interrupted that one.
    let outer = thread().resized.replace((address, sample));
    if outer.0 == address {
        thread().resized.set(outer);
    } else {
        samples::remove(outer.1);
    }
    report::begin_resize(address);
    if pages::unwatch(address) {
        thread().resized_placed.set(address);
    }
}

/// No new block for a size other than 0 means that the old one is still there.
#[cold]
pub fn end_resize(old: usize, new: usize, size: u64) {
    let (_, sample) = thread().resized.take();
    let has_failed = new == 0 && size != 0;
    let stays_placed = pages::IS_BUILT
        && thread().resized_placed.take() == old
        && (has_failed || new == old)
        && pages::keep_unwatched(old);
    if has_failed {
        samples::set_live(sample, true);
        live::insert(old, sample);
    } else {
        pages::note_freed(sample);
        samples::remove(sample);
        stays_placed.then(|| live::insert(old, 0));
    }
    report::end_resize(old, new, size);
}

/// An exception leaves the allocator.
pub fn abandon_call() {
    thread().outer_call.set(0);
    if let (old @ 1.., _) = thread().resized.get() {
        end_resize(old, 0, 1);
    }
}

/// The allocator is about to free blocks that the call does not name.
pub fn forget_any() {
    if HAS_NEW_SAMPLES.swap(false, Relaxed) {
        samples::doubt_all();
        pages::note_unreported_frees();
        report::unreported_frees();
    }
}

#[inline(always)]
pub fn misses_frees() -> bool {
    MISSES_FREES.load(Relaxed)
}

/// From now on, no block may count as live.
pub fn stop_following() {
    MISSES_FREES.store(true, Relaxed);
    pages::note_unreported_frees();
    forget_any();
}

/// Gives the thread the random state that its child is to inherit, and returns a seed with which
/// the parent goes on. A countdown has no memory, so drawing it again biases nothing.
pub fn seed_child() -> u64 {
    thread().seed_if_new();
    let mut state = thread().random.get();
    seed(poisson::random(&mut state));
    poisson::random(&mut state)
}

pub fn seed(mut state: u64) {
    let thread = thread();
    THREAD_SEEDS.store(poisson::random(&mut state), Relaxed);
    thread.random.set(poisson::random(&mut state));
    thread.countdown.set(thread.draw());
}
