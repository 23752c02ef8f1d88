//! Turns one process image's events into snapshots. It reads no clock and nothing in `/proc`, so
//! the same events always give the same snapshot.

mod address_set;
mod bursts;
mod cross_check;
mod frames;
mod gaps;
mod interrupted;
mod numbered;
mod python;
mod recording;
mod residency;
mod survival;
mod tick_count;
#[cfg(test)]
mod window_tests;
mod windows;

use profiler_common::event::Allocation;
use profiler_common::python::Code;
use profiler_profile::snapshot::{Ending, Python, Safeguard, Snapshot, Source, Truncation};

pub use recording::Summary;

use crate::access::Sampler;
use crate::arch::StackCopy;
use crate::event::{
    Annotations, Body, Call, EarlierSamples, Event, Hit, Lost, NUMBERED_STACK, NumberedStack,
    PlainCall, Role, SOURCES, Start, UNWOUND_STACK,
};
use crate::heap::{ContextId, Stacks};
use crate::unwind::{self, AddressSpace, LastStack, Unloading};
use cross_check::CrossCheck;
use frames::AllocatorFrames;
use interrupted::InterruptedStacks;
use numbered::NumberedStacks;
use python::PythonFrames;
use recording::Recording;
use residency::{Images, Residency};

/// Where some threads' mappings go unreported, they are listed again at most this often.
const RELIST_NS: u64 = 20_000_000;

/// What became of an event.
pub enum Outcome {
    Applied,
    /// It was applied, and this file can now be closed.
    Unloaded(Box<Unloading>),
    /// It was not applied, because that would take long and the caller has no time.
    NeedsTime,
    /// It was not applied, because its stack is in code that is not known yet. The caller lists
    /// the mappings and tries again.
    NeedsMappings,
    /// It was applied, and the caller should read this Python code from the process.
    NeedsPythonCode {
        address: u64,
        id: u64,
    },
}

#[derive(Default)]
pub struct Aggregator {
    start: Start,
    /// When the process replaced this image.
    execed_ns: Option<u64>,
    /// From when on unknown code is a reason to list the mappings again.
    relist_ns: u64,
    space: AddressSpace,
    frames: AllocatorFrames,
    images: Images,
    /// The stack of the hit at hand.
    locations: Vec<u32>,
    /// By the low bits of the thread's id.
    last_stacks: [LastStack; 4],
    interrupted: InterruptedStacks,
    stacks: Stacks,
    numbered: NumberedStacks,
    python: PythonFrames,
    interpreter: Option<Python>,
    sampler: Sampler,
    recordings: Vec<Recording>,
    /// A large one takes long to free, so the caller chooses when.
    ended: Option<Box<Recording>>,
    /// By source.
    lost: [Lost; SOURCES.len()],
    closed_epochs: [Option<u8>; SOURCES.len()],
    annotations: Annotations,
}

impl Aggregator {
    pub fn new(start: Start) -> Self {
        let (space, frames) =
            (AddressSpace::new(start.main_stack_top), AllocatorFrames::new(start.exe));
        Self { start, relist_ns: u64::MAX, space, frames, ..Self::default() }
    }

    pub fn space(&self) -> &AddressSpace {
        &self.space
    }

    /// The count of lost frees that its recordings know of.
    pub fn lost_frees(&self) -> u32 {
        self.recordings.iter().filter_map(Recording::lost_frees_of_shim).min().unwrap_or(0)
    }

    /// Whether it follows the blocks that outlive a window, which must then be read.
    pub fn follows_survivors(&self, time_ns: u64) -> bool {
        self.recordings.iter().any(|it| it.is_growing(time_ns))
    }

    /// The address and the size of each block that an [`Event::BlocksRead`] should now tell of.
    pub fn due_survivors(&self, time_ns: u64) -> Vec<(u64, u64)> {
        self.recordings.iter().flat_map(|it| it.due_survivors(time_ns)).collect()
    }

    pub fn has_execed(&self) -> bool {
        self.execed_ns.is_some()
    }

    /// Without `has_time`, it neither parses an unwind table nor walks a large heap.
    #[inline(always)]
    pub fn apply(&mut self, time_ns: u64, event: &Event, has_time: bool) -> Outcome {
        match event {
            Event::Hit(hit) if self.execed_ns.is_none() => self.hit(time_ns, hit, has_time),
            _ => self.apply_rare(time_ns, event, has_time),
        }
    }

    /// For a process whose one recording takes every call from a ring. Returns `false` if the call
    /// must come as a hit instead.
    #[inline(always)]
    pub fn plain_call(&mut self, time_ns: u64, cpu: u16, lost_frees: u32, call: PlainCall) -> bool {
        let context = |stack: u32| self.numbered.get(stack.into()).map(|it| it.0);
        self.recordings
            .first_mut()
            .is_some_and(|it| it.plain_call(time_ns, cpu, lost_frees, call, context))
    }

    #[inline(never)]
    fn apply_rare(&mut self, time_ns: u64, event: &Event, has_time: bool) -> Outcome {
        let mut recordings = self.recordings.iter_mut();
        match event {
            &Event::Lost(source, lost) => self.lost[source as usize] = lost,
            Event::Annotated(annotations) => {
                recordings.for_each(|it| it.cold_rule = annotations.cold_rules[it.role as usize]);
                self.annotations.clone_from(annotations);
            }
            &Event::RecordingStarted { role, tick_hz, unix_ns } => {
                self.recordings.retain(|it| it.role != role);
                let mut recording = Recording::new(role, tick_hz, time_ns, unix_ns);
                let began_empty = self.start.from_start && !self.start.is_forked;
                recording.cross_check = CrossCheck::new(began_empty);
                recording.residency = Residency::new(began_empty);
                self.recordings.push(recording);
            }
            // Links outlive an exec, and their hits then belong to another image.
            Event::Hit(_) => {}
            _ if self.execed_ns.is_some() => {}
            Event::Mapped { mapping, about, file } => {
                about.iter().for_each(|about| self.frames.add(about));
                if let Some((about, file)) = about.as_ref().zip(file.as_ref()) {
                    self.images.add(mapping, about, file);
                }
                // Its environment may be unreadable at a later listing.
                self.interpreter = self.interpreter.or(about.as_ref().and_then(|it| it.python));
                self.space.map(mapping.clone(), file.clone());
            }
            &Event::MappingsListed { is_complete } => {
                self.relist_ns = if is_complete { u64::MAX } else { time_ns + RELIST_NS };
                self.space.forget_anonymous_code();
            }
            &Event::Unloaded(file) => {
                self.frames.remove(file);
                self.images.remove(file);
                // It remembers code by the module's index, which another module may get.
                self.sampler = Sampler::default();
                if let Some(unloading) = self.space.unload(file) {
                    return Outcome::Unloaded(unloading.into());
                }
            }
            Event::ThreadStarted => recordings.for_each(|it| it.tick_count.thread_started()),
            Event::ThreadStack(stack) => recordings.for_each(|it| {
                it.tick_count.thread_started();
                it.cross_check.note_stack(stack.clone());
            }),
            Event::Stack(stack) => self.number_stack(stack),
            Event::EarlierSamples(earlier) => self.take_earlier(time_ns, earlier),
            Event::PagesScanned(scan) => recordings.for_each(|it| it.take_scan(time_ns, scan)),
            &Event::FootprintRead(footprint) => {
                let primary = recordings.filter(|it| it.role == Role::Primary);
                primary.for_each(|it| it.note_footprint(time_ns, footprint));
            }
            Event::BlocksRead(readings) => {
                recordings.for_each(|it| it.take_block_readings(time_ns, readings));
            }
            Event::Execed => self.execed_ns = Some(time_ns),
            // The enforcer has closed this window while its sampling was being changed.
            Event::WindowOpened { window, .. }
                if self.closed_epochs[window.source as usize] == Some(window.epoch) => {}
            &Event::WindowOpened { role, window } => {
                recordings.filter(|it| it.role == role).for_each(|it| it.open(time_ns, window));
            }
            Event::WindowClosed { .. } if !has_time && recordings.any(|it| it.is_large()) => {
                return Outcome::NeedsTime;
            }
            &Event::WindowClosed { source, epoch, overhead_ns, cpu_ns } => {
                self.closed_epochs[source as usize] = Some(epoch);
                self.recordings
                    .iter_mut()
                    .for_each(|it| it.close(source, time_ns, overhead_ns, cpu_ns, &self.lost));
            }
            &Event::MemoryRead(reading) => recordings.for_each(|it| it.read_memory(reading)),
            Event::ResidentRead(reading)
                if !has_time && recordings.any(|it| it.is_slow_to_divide(reading)) =>
            {
                return Outcome::NeedsTime;
            }
            Event::ResidentRead(reading) => (self.recordings.iter_mut())
                .for_each(|it| it.read_resident(time_ns, reading, &self.images, &self.lost)),
            Event::LateProbe => recordings.for_each(|it| it.own_losses.late_probes += 1),
            Event::OutlivedRecord => recordings.for_each(|it| it.own_losses.outlived_record = 1),
            &Event::TicksMissed(source, change) => {
                recordings.for_each(|it| it.miss_ticks(source, change));
            }
        }
        Outcome::Applied
    }

    fn number_stack(&mut self, stack: &NumberedStack) {
        let (space, locations) = (&mut self.space, &mut self.locations);
        let truncation =
            self.numbered.locate(stack, |it| self.python.location(space, it), locations);
        self.frames.remove_shim(space, locations);
        let is_library_call = self.frames.is_library_call(space, locations);
        self.numbered.set(stack.number, self.stacks.intern(locations, truncation), is_library_call);
    }

    fn take_earlier(&mut self, time_ns: u64, earlier: &EarlierSamples) {
        for recording in self.recordings.iter_mut().filter(|it| it.wants_earlier_samples()) {
            let with_contexts = earlier.samples.iter().map(|sample| {
                let frames =
                    sample.frames.iter().map(|&it| self.python.location(&mut self.space, it));
                let truncation = numbered::collect(frames, sample.end, &mut self.locations);
                (sample, self.stacks.intern(&self.locations, truncation))
            });
            recording.take_earlier(time_ns, earlier, with_contexts);
        }
    }

    #[inline(always)]
    fn hit(&mut self, time_ns: u64, hit: &Hit, has_time: bool) -> Outcome {
        // Code is described once, perhaps in a window that no recording takes.
        match hit.body {
            Body::PythonCode(code, piece) => {
                self.python.codes.add_piece(code, piece);
                return Outcome::Applied;
            }
            Body::UnreadPythonCode(&Code { address, id, .. })
                if self.python.codes.get(id).is_none() =>
            {
                return Outcome::NeedsPythonCode { address, id };
            }
            Body::UnreadPythonCode(_) => return Outcome::Applied,
            Body::PythonStack(id, words) => {
                self.python.keep_stack(id, words);
                return Outcome::Applied;
            }
            _ => {}
        }
        let mut is_wanted = false;
        for recording in self.recordings.iter().filter(|it| it.takes(hit)) {
            if !has_time && recording.would_walk_heap(time_ns, hit, &self.stacks) {
                return Outcome::NeedsTime;
            }
            is_wanted = true;
        }
        if !is_wanted {
            return Outcome::Applied;
        }
        if let (Body::Tick(tick), Source::Shim) = (hit.body, hit.source)
            && self.frames.has_stale_address(&self.space, &tick.user)
        {
            self.recordings
                .iter_mut()
                .filter(|it| it.takes(hit))
                .for_each(Recording::note_stale_address);
        }
        self.space.may_parse_tables = has_time;
        let (context, addresses) = match hit.body {
            Body::Returned(call, event, _) if event.stack_len == NUMBERED_STACK => {
                let is_mapping = matches!(call, Call::Map | Call::Remap);
                let known = self.numbered.get(event.stack_base).filter(|_| event.address != 0);
                (known.filter(|it| !(is_mapping && it.1)).map(|it| it.0), &[][..])
            }
            Body::Returned(call, event, stack) if event.address != 0 && event.weight != 0 => {
                match self.context(time_ns, call, event, stack) {
                    Ok(context) => (context, &[][..]),
                    Err(outcome) => return outcome,
                }
            }
            Body::InterruptedStack(event, stack) => {
                self.interrupted.keep(event, stack);
                return Outcome::Applied;
            }
            // The shim's registers hold the addresses of blocks that it never touches.
            Body::Tick(tick) if self.frames.is_in_shim(&self.space, tick.user.ip) => {
                (None, &[][..])
            }
            Body::Tick(tick) if !self.space.can_decode(tick.user.ip) => return Outcome::NeedsTime,
            Body::Tick(tick) => (None, self.sampler.addresses(tick, &self.space)),
            _ => (None, &[][..]),
        };
        for recording in self.recordings.iter_mut().filter(|it| it.takes(hit)) {
            recording.hit(time_ns, hit, context, addresses);
            recording.check(hit, context.is_some(), |address| {
                self.frames.caller_at(&self.space, address)
            });
        }
        Outcome::Applied
    }

    /// Gives `None` for a mapping that is not the program's own.
    #[inline(never)]
    fn context(
        &mut self,
        time_ns: u64,
        call: Call,
        event: &Allocation,
        bytes: &[u8],
    ) -> Result<Option<ContextId>, Outcome> {
        let (space, stack) = (&mut self.space, &mut self.locations);
        let last = &mut self.last_stacks[event.header.thread as usize % 4];
        let mut truncation = if call == Call::Sample && event.stack_base & !0xff == UNWOUND_STACK {
            let words = bytes.as_chunks().0.iter().map(|&it| u64::from_le_bytes(it));
            let frames = words.map(|it| self.python.location(space, it));
            numbered::collect(frames, event.stack_base as u8, stack)
        } else {
            let (copy, interrupted) =
                (StackCopy { base: event.stack_base, bytes }, || self.interrupted.under(event));
            unwind::unwind(space, last, event.caller, copy, interrupted, stack)
        };
        if std::mem::take(&mut space.lacks_table) {
            return Err(Outcome::NeedsTime);
        }
        if truncation == Some(Truncation::UnknownCode) && time_ns > self.relist_ns {
            return Err(Outcome::NeedsMappings);
        }
        if event.python_stack != 0 {
            let sent = (event.python_stack, StackCopy { base: event.stack_base, bytes });
            let outcome = self.python.interleave(space, sent, last.stack_pointers(), stack);
            truncation = truncation.or(outcome.err());
        }
        if call == Call::Sample && event.stack_base < UNWOUND_STACK {
            stack.drain(..self.frames.below_call(space, stack));
        }
        self.frames.remove_shim(space, stack);
        let is_mapping = matches!(call, Call::Map | Call::Remap);
        let is_own = !(is_mapping && self.frames.is_library_call(space, stack));
        Ok(is_own.then(|| self.stacks.intern(stack, truncation)))
    }

    pub fn summary(&self, role: Role, time_ns: u64) -> Summary {
        let recording = self.recordings.iter().find(|it| it.role == role);
        let summary = recording.map(|it| it.summary(time_ns, &self.lost)).unwrap_or_default();
        Summary { contexts: self.stacks.all().len(), ..summary }
    }

    /// The state of one recording. Unless `ending` is `Running`, that recording is over, and after
    /// the primary one no event may follow. `before_copy` is called when the last recording's unwind
    /// tables have been freed, so that their memory and the snapshot's need not add up.
    pub fn snapshot(
        &mut self,
        role: Role,
        time_ns: u64,
        ending: Ending,
        before_copy: impl FnOnce(usize),
    ) -> Option<Snapshot> {
        let index = self.recordings.iter().position(|it| it.role == role)?;
        let (process, (modules, locations)) =
            (self.start.info.clone(), self.space.describe(self.start.exe));
        let mut snapshot = Snapshot { process, modules, locations, ..Snapshot::default() };
        self.python.describe(&mut snapshot.locations);
        if role == Role::Primary && ending != Ending::Running {
            (self.space, self.python) = Default::default();
            before_copy(self.stacks.all().len());
        }
        let end_ns = self.execed_ns.unwrap_or(time_ns);
        self.recordings[index].fill(&mut snapshot, &self.stacks, end_ns, &self.lost);

        let (capture, annotations) = (&mut snapshot.capture, &self.annotations);
        (capture.from_start, capture.python) = (self.start.from_start, self.interpreter);
        let safeguards = annotations.safeguards.iter().filter_map(|it| Safeguard::from_name(it));
        capture.safeguards.extend(safeguards);
        capture.resident_bytes = annotations.resident_bytes;
        if ending != Ending::Running {
            capture.ending = if self.has_execed() { Ending::Execed } else { ending };
            self.ended = Some(self.recordings.remove(index).into());
        }
        Some(snapshot)
    }

    pub fn free_ended(&mut self) {
        self.ended = None;
    }
}
