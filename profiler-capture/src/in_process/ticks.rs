//! Ticks for the processes that the shim records. They come from BPF, and so need its privilege.

use std::collections::VecDeque;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

use anyhow::Result;
use profiler_common::event::Tick;
use profiler_profile::snapshot::Source;
use rustc_hash::FxHashMap;

use crate::attachment::{MissedTicks, TickReading};
use crate::event::{Body, Hit, stream_number};
use crate::probes::{Kernel, Ring, SlotLease, Ticker, Timers};
use crate::process;

/// It holds the ticks of 64 busy CPUs at 1 kHz for as long as a reader sleeps.
const RING_BYTES: u32 = 1 << 20;

/// For a process whose reader is held up.
const MAX_QUEUED: usize = 1 << 16;

pub struct TickSource {
    kernel: Kernel,
    ticker: Ticker,
    hz: u32,
    incoming: Mutex<Incoming>,
}

struct Incoming {
    ring: Ring,
    /// By image number.
    queues: FxHashMap<u32, (Arc<SlotLease>, Vec<Tick>)>,
}

/// The ticks of one process image.
pub struct ProcessTicks {
    source: Arc<TickSource>,
    pid: u32,
    image: u32,
    timers: Timers,
    slot: Arc<SlotLease>,
    missed: MissedTicks,
}

impl TickSource {
    pub fn load(hz: u32) -> Result<Arc<Self>> {
        let (kernel, ring) = Kernel::load(RING_BYTES)?;
        let (ticker, queues) = (Ticker::new(&kernel, "on_tick")?, FxHashMap::default());
        Ok(Arc::new(Self { kernel, ticker, hz, incoming: Mutex::new(Incoming { ring, queues }) }))
    }

    pub fn start(self: &Arc<Self>, pid: u32, image: u32, source: Source) -> Result<ProcessTicks> {
        let slot = Arc::new(self.kernel.slots.lease()?);
        let timers = self.ticker.start(None, pid, self.hz, slot.index)?;
        self.incoming.lock().unwrap().queues.insert(image, (Arc::clone(&slot), Vec::new()));
        slot.process.store(stream_number(image, source).into(), Relaxed);
        let first = TickReading { cpu: process::cpu_time(pid), ..TickReading::default() };
        let missed = MissedTicks::new(self.hz, first);
        Ok(ProcessTicks { source: Arc::clone(self), pid, image, timers, slot, missed })
    }
}

impl ProcessTicks {
    pub fn hz(&self) -> u32 {
        self.source.hz
    }

    pub fn lost(&self) -> u64 {
        self.slot.lost.ticks.load(Relaxed)
    }

    /// Adds all that have come so far.
    pub fn fetch(&self, into: &mut VecDeque<Tick>) {
        let Incoming { ring, queues } = &mut *self.source.incoming.lock().unwrap();
        while let Some(record) = ring.next() {
            if let Some(hit @ Hit { body: Body::Tick(tick), .. }) = Hit::check(&record)
                && let Some((slot, queue)) = queues.get_mut(&hit.image())
            {
                match queue.len() {
                    MAX_QUEUED => _ = slot.lost.ticks.fetch_add(1, Relaxed),
                    _ => queue.push(*tick),
                }
            }
        }
        queues.entry(self.image).and_modify(|(_, queue)| into.extend(queue.drain(..)));
    }

    /// By how much the number of ticks that never fired has changed.
    pub fn check_missed(&mut self) -> i64 {
        let Some(timers) = self.timers.running_time() else { return 0 };
        let (cpu, fired) = (process::cpu_time(self.pid), self.slot.work.ticks.load(Relaxed));
        // Only the threads that allocate are reported.
        let exited = process::exited_cpu_time(self.pid).map(|[least, _]| least);
        self.missed.update(TickReading { fired, timers, cpu, exited })
    }
}

impl Drop for ProcessTicks {
    fn drop(&mut self) {
        self.source.incoming.lock().unwrap().queues.remove(&self.image);
    }
}
