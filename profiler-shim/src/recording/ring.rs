//! The writing side of the [ring](crate::shared::ring).

use core::arch::asm;
use core::arch::x86_64::_rdtsc;
use core::sync::atomic::AtomicU64;
use core::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release, SeqCst};

use crate::shared::ring::{
    CONTROL_BYTES, Control, IN_NANOSECONDS, MAX_VALUE, PATIENCE_NS, Tag, VERSION,
};
use crate::{clock, sandbox, sys, thread};

const PREFETCH_WORDS: u64 = 48;

const NAP_NS: u64 = 25_000_000;

pub struct Ring {
    pub control: &'static Control,
    /// A power of two.
    words: u64,
    /// A sampled process never waits in an allocation.
    pub may_wait: bool,
    /// One more than the tail at which the reader was last given up on.
    stalled_at: AtomicU64,
}

/// Measures a wait, without the time for which the whole process was stopped.
pub struct Patience {
    checked_ns: u64,
    waited_ns: u64,
}

impl Patience {
    pub fn new() -> Self {
        Self { checked_ns: clock::ns(clock::MONOTONIC_COARSE), waited_ns: 0 }
    }

    pub fn is_over(&mut self) -> bool {
        let now_ns = clock::ns(clock::MONOTONIC_COARSE);
        self.waited_ns += now_ns.saturating_sub(self.checked_ns).min(4 * NAP_NS);
        self.checked_ns = now_ns;
        self.waited_ns >= PATIENCE_NS
    }
}

impl Ring {
    /// # Safety
    /// That many bytes must stay mapped there.
    pub unsafe fn at(address: usize, bytes: usize) -> Option<Self> {
        let words =
            Some(bytes.checked_sub(CONTROL_BYTES)? as u64 / 8).filter(|it| it.is_power_of_two())?;
        // SAFETY: the caller's promise, and it holds only atomics.
        let control = unsafe { &*(address as *const Control) };
        let settings = &control.settings.0;
        let may_wait = settings.sample_bytes.load(Relaxed) == 0;
        (settings.version.load(Relaxed) == VERSION).then_some(Self {
            control,
            words,
            may_wait,
            stalled_at: AtomicU64::new(0),
        })
    }

    /// One that takes nothing, in zeroed memory.
    ///
    /// # Safety
    /// Two pages must stay mapped there.
    pub unsafe fn closed_at(address: usize) -> Self {
        // SAFETY: the caller's promise.
        let control = unsafe { &*(address as *const Control) };
        control.settings.0.is_closed.store(1, Relaxed);
        Self { control, words: 1, may_wait: false, stalled_at: AtomicU64::new(0) }
    }

    /// The address and the size of its memory.
    pub fn memory(&self) -> [usize; 2] {
        [&raw const *self.control as usize, CONTROL_BYTES + 8 * self.words as usize]
    }

    #[inline(always)]
    pub fn is_closed(&self) -> bool {
        self.control.settings.0.is_closed.load(Relaxed) != 0
    }

    /// Waits for room as far as it may, and gives the head.
    #[inline(always)]
    pub fn head_with_room(&self, words: u64) -> Option<u64> {
        loop {
            let head = self.control.head.0.load(Relaxed);
            let needed_tail = (head + words).saturating_sub(self.words);
            if self.control.tail.0.load(Acquire) >= needed_tail {
                return Some(head);
            }
            (self.may_wait && self.wait_for_tail(needed_tail)).then_some(())?;
        }
    }

    /// Returns the position after the record, or `None` if it had to be dropped.
    #[inline(always)]
    pub fn send<const N: usize>(
        &self,
        kind: u8,
        values: [u64; N],
        frames: impl ExactSizeIterator<Item = usize>,
    ) -> Option<u64> {
        let (words, (time, cpu)) = ((2 + N + frames.len()) as u64, self.moment());
        (words <= self.words).then_some(())?;
        let start = loop {
            let head = self.head_with_room(words)?;
            if self.move_head(head, head + words) {
                break head;
            }
        };
        // These are copied, because the compiler would read the fields again after every store.
        let (control, mask) = (self.control, self.words - 1);
        let first = (&raw const *control as usize + CONTROL_BYTES) as *const AtomicU64;
        // SAFETY: the index is in the ring.
        let word = |position: u64| unsafe { &*first.add((position & mask) as usize) };
        // The reader has had these lines, and a store that misses would hold up the next reservation.
        // SAFETY: a prefetch is a hint.
        unsafe {
            asm!("prefetchw [{}]", in(reg) word(start + PREFETCH_WORDS), options(readonly, nostack, preserves_flags))
        };
        let mut end = start + 1;
        let mut put = |value: u64| {
            word(end).store(value.min(MAX_VALUE), Relaxed);
            end += 1;
        };
        put(time);
        values.into_iter().for_each(&mut put);
        frames.for_each(|frame| put(frame as u64));
        // The reader skips a record that holds it up for too long.
        (control.tail.0.load(Relaxed) <= start).then_some(())?;
        let tag = Tag { kind, cpu, words: words as u16 };
        word(start).store(tag.pack(start >> mask.trailing_ones()), Release);
        if (start ^ end) > mask / 4 && super::is_on() {
            self.wake_reader();
        }
        Some(end)
    }

    /// Tells whether it was still at `old`.
    #[inline(always)]
    fn move_head(&self, old: u64, new: u64) -> bool {
        let head = &self.control.head.0;
        if !thread::is_alone() {
            return head.compare_exchange(old, new, AcqRel, Relaxed).is_ok();
        }
        let found: u64;
        // SAFETY: the word is valid. One instruction needs no lock against a signal handler.
        unsafe {
            asm!("cmpxchg [{}], {}", in(reg) head, in(reg) new, inout("rax") old => found, options(nostack))
        };
        found == old
    }

    #[inline(always)]
    fn moment(&self) -> (u64, u16) {
        /// The segment whose limit the kernel sets to the number of the CPU.
        const CPU_SEGMENT: u64 = 0x7b;
        let (settings, mut cpu) = (&self.control.settings.0, 0u64);
        // SAFETY: these only read the processor's registers.
        let time = unsafe {
            match settings.has_rdpid.load(Relaxed) {
                0 => {
                    asm!("lsl {0:e}, {1:e}", inout(reg) cpu, in(reg) CPU_SEGMENT, options(nomem, nostack))
                }
                _ => asm!("rdpid {}", out(reg) cpu, options(nomem, nostack, preserves_flags)),
            }
            match settings.uses_counter.load(Relaxed) {
                _ if sandbox::forbids_counter() => {
                    clock::ns(clock::MONOTONIC_COARSE) | IN_NANOSECONDS
                }
                0 => clock::ns(clock::MONOTONIC) | IN_NANOSECONDS,
                _ => _rdtsc() & (IN_NANOSECONDS - 1),
            }
        };
        (time, cpu as u16 & 0xfff)
    }

    /// Has the reader handle all before `end` now.
    pub fn flush(&self, end: u64, waits: bool) {
        self.wake_reader();
        waits.then(|| self.wait_for_tail(end));
    }

    #[cold]
    fn wake_reader(&self) {
        self.control.wake_reader.fetch_add(1, SeqCst);
        sys::wake(&self.control.wake_reader);
    }

    /// Tells whether the reader has got that far.
    #[cold]
    #[inline(never)]
    fn wait_for_tail(&self, wanted: u64) -> bool {
        let Control { tail, wake_writers, has_waiters, .. } = self.control;
        let mut last = tail.0.load(Acquire);
        if self.stalled_at.load(Relaxed) == last + 1 {
            return last >= wanted;
        }
        let mut patience = Patience::new();
        loop {
            let wakes = wake_writers.load(SeqCst);
            has_waiters.store(1, SeqCst);
            match tail.0.load(SeqCst) {
                now if now >= wanted => return true,
                now if now != last => (last, patience) = (now, Patience::new()),
                _ if self.is_closed() || patience.is_over() => break,
                _ => {}
            }
            self.wake_reader();
            sys::wait(wake_writers, wakes, NAP_NS);
        }
        self.stalled_at.store(last + 1, Relaxed);
        false
    }
}
