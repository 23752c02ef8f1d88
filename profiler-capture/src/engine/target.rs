//! A front end's handle on one watched process image.

use std::collections::BTreeSet;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, MutexGuard, mpsc};
use std::time::Duration;

use anyhow::{Result, bail, ensure};

use super::linking::Job;
use super::probing::{Hold, Lost, ProbedFile, Probing};
use super::recording::{Recording, Summary};
use super::tracker::{FileEvent, Tracker};
use super::{Method, Shared, unloading};
use crate::heap::AllocationTotals;
use crate::probes::sideband::Subscription;
use crate::process::{self, Executable, ProcessImage};
use profiler_profile::file::FileId;
use profiler_profile::os::monotonic_ns;
use profiler_profile::snapshot::{ColdRule, Ending, ProcessInfo, Safeguard, Source};
use profiler_profile::symbolize::Profile;

/// How a process image came to be watched.
#[derive(Clone, Copy, Debug, Default)]
pub struct Origin {
    /// Whether it is held before its first instruction, by a tracer that stays.
    pub from_start: bool,
    /// How many images of the process were watched before it.
    pub exec_count: u32,
}

/// Dropping it removes the probes and discards the profile.
pub struct Target {
    shared: Arc<Shared>,
    pub info: ProcessInfo,
    /// An exec changes it.
    pub main_stack_top: u64,
    /// `None` where it cannot be read.
    pub executable: Option<Executable>,
    origin: Origin,
    /// The number that its events carry.
    process: u32,
    probing: Arc<Mutex<Probing>>,
    subscription: Option<Subscription>,
    resident_bytes: u64,
}

/// Reads the cost of a target's probes and turns them off, without waiting for the event thread.
#[derive(Clone)]
pub struct Switch(Arc<Mutex<Probing>>);

impl Switch {
    pub fn overhead_ns(&self) -> f64 {
        self.0.lock().unwrap().overhead_ns()
    }

    pub fn is_on(&self) -> bool {
        self.0.lock().unwrap().is_on()
    }

    pub fn turn_off(&self) {
        self.0.lock().unwrap().pause();
    }
}

impl Target {
    pub(super) fn new(
        shared: Arc<Shared>,
        pid: u32,
        origin: Origin,
        method: Method,
    ) -> Result<Self> {
        let image = ProcessImage::read(pid, origin.exec_count)?;
        let (info, main_stack_top) = (image.info.clone(), image.main_stack_top);
        let slot = shared.linking.slots.lease()?;
        slot.main_stack_top.store(main_stack_top, Relaxed);
        let process = shared.next_process.fetch_add(1, Relaxed);
        slot.is_traced.store(origin.from_start.into(), Relaxed);
        let linking = Arc::clone(&shared.linking);
        let probing =
            Arc::new(Mutex::new(Probing::new(linking, slot, pid, image.exe, process, method)));

        let (jobs, weak) = (shared.jobs.clone(), Arc::downgrade(&probing));
        let new_files = shared.new_files.clone();
        let on_file = move |event| {
            if matches!(event, FileEvent::Mapped(..)) {
                let _already_told = new_files.try_send(());
            }
            drop(jobs.send(Job::File(weak.clone(), event)));
        };
        let executable = shared.files.open_executable(pid).ok();
        let executable = executable.map(|file| Executable::new(file, image.code_start));
        let recording = Recording::new(method, Lost::default());
        let mut tracker = Tracker::new(image, executable.clone(), recording, Box::new(on_file));
        tracker.read_mappings(&shared.files);
        shared.stream().watched.trackers.insert(process, tracker);
        let target = Self {
            shared,
            info,
            main_stack_top,
            executable,
            origin,
            process,
            probing,
            subscription: None,
            resident_bytes: 0,
        };
        target.settle_mappings();
        Ok(target)
    }

    fn probing(&self) -> MutexGuard<'_, Probing> {
        self.probing.lock().unwrap()
    }

    fn tracker<T>(&self, visit: impl FnOnce(&mut Tracker) -> T) -> T {
        visit(
            self.shared
                .stream()
                .watched
                .trackers
                .get_mut(&self.process)
                .expect("a target has a tracker"),
        )
    }

    /// Returns when every file that the process has mapped so far has been searched for an
    /// allocator, and probed unless the target is paused. That happens by itself too, a moment later.
    pub fn settle_mappings(&self) {
        self.shared.stream().watched.read_sideband();
        let (done, wait) = mpsc::sync_channel(1);
        if self.shared.jobs.send(Job::Flush(done)).is_ok() {
            let _ = wait.recv();
        }
    }

    pub fn allocator_files(&self) -> Vec<FileId> {
        self.probing().allocator_files()
    }

    pub fn check_allocator(&self) -> Result<()> {
        let cure = match self.probing().maps_go_code {
            true => "it is a Go program, whose own heap only Go's runtime/pprof can see",
            false => "a static program needs its symbol table, and another allocator --allocator",
        };
        let pid = self.info.pid;
        ensure!(
            !self.allocator_files().is_empty(),
            "process {pid} maps no file that names a known allocator; {cure}"
        );
        Ok(())
    }

    /// Fails where it must get no probes.
    pub fn check_safety(&self) -> Result<()> {
        match self.probing().refusal() {
            Some(reason) => bail!("process {} is left alone: {}", self.info.pid, reason.detail()),
            None => Ok(()),
        }
    }

    pub fn safeguards(&self) -> BTreeSet<Safeguard> {
        self.probing().safeguards()
    }

    pub fn note_safeguard(&self, safeguard: Safeguard) {
        self.probing().risks.safeguards.insert(safeguard);
    }

    /// Removes the probes for good. The profile says why, and is not exact.
    pub fn give_up(&self, reason: Safeguard) {
        self.probing().give_up(reason);
    }

    pub fn probes_executable(&self) -> bool {
        self.probing().probes_executable()
    }

    /// Whether a copy of probed code is to be expected.
    pub fn may_copy_probes(&self) -> bool {
        let probing = self.probing();
        probing.risks.copies_code && probing.is_on() && probing.probes_executable()
    }

    pub fn checks_leaks(&self) -> bool {
        self.probing().risks.checks_leaks
    }

    pub fn probed_files(&self) -> Vec<ProbedFile> {
        self.probing().probed_files()
    }

    /// No thread is held from now on, as nobody would take the signal.
    pub fn note_tracer_gone(&self) {
        self.probing().slot.is_traced.store(0, Relaxed);
    }

    /// Gives a function that, once the target is finished, waits for its last link to close.
    pub fn wait_for_unlinking(&self) -> impl FnOnce() + use<> {
        let slot = Arc::downgrade(&self.probing().slot);
        move || {
            while slot.strong_count() > 0 {
                std::thread::sleep(Duration::from_micros(200));
            }
        }
    }

    pub fn source(&self) -> Source {
        self.probing().source()
    }

    /// While it is held, the tracer settles its mappings whenever it has mapped code.
    pub fn set_hold(&self, hold: Hold) {
        self.probing().hold = hold;
        self.note_protection();
    }

    /// Whether probes wait for the loader to make memory read-only.
    pub fn awaits_protection(&self) -> bool {
        self.probing().is_deferred()
    }

    pub fn note_protection(&self) {
        self.probing().link_if_deferred();
    }

    /// Whether the kernel programs have sent a signal to hold a thread, which the caller takes away.
    pub fn take_hold(&self) -> bool {
        self.probing()
            .slot
            .holds
            .fetch_update(Relaxed, Relaxed, |holds| holds.checked_sub(1))
            .is_ok()
    }

    pub fn switch(&self) -> Switch {
        Switch(Arc::clone(&self.probing))
    }

    pub fn is_unlinking(&self) -> bool {
        self.probing().is_unlinking()
    }

    /// Whether a notice comes for every fork.
    pub fn reports_every_fork(&self) -> bool {
        self.subscription.as_ref().is_some_and(|it| it.is_complete)
    }

    pub fn has_execed(&self) -> bool {
        self.tracker(|tracker| tracker.ended_ns.is_some())
    }

    pub fn ticks(&self) -> u64 {
        self.probing().slot.work.ticks.load(Relaxed)
    }

    /// Sets the probes, or changes those that are on.
    pub fn resume(&mut self, method: &Method) -> Result<()> {
        self.follow_mappings();
        if !self.probing().can_change_to(method) {
            self.probing().pause();
        }
        self.settle_window();
        let mut probing = self.probing();
        probing.slot.is_governed.store(method.is_governed.into(), Relaxed);
        if probing.is_on() {
            let sampling = probing.sampling;
            self.tracker(|tracker| tracker.note_sampling(sampling));
            return probing.change(method);
        }
        if probing.ended_window.is_some() {
            // It was turned off just now.
            return Ok(());
        }
        probing.link_all(method)?;
        let epoch = probing.slot.epoch.load(Relaxed) as u8;
        self.tracker(|tracker| tracker.begin_window(epoch));
        // Only now, so that no block is seen whose free could be missed.
        probing.open_window();
        Ok(())
    }

    fn follow_mappings(&mut self) {
        if self.subscription.is_none() {
            let subscription = self.shared.stream().watched.sideband.subscribe(self.info.pid);
            self.tracker(|tracker| {
                tracker.sees_every_mapping = subscription.is_complete;
                tracker.read_mappings(&self.shared.files);
            });
            self.subscription = Some(subscription);
            self.settle_mappings();
        } else if !self.switch().is_on() {
            self.look_for_moved_code();
        }
    }

    /// No record comes when a copy of its code is moved into place.
    fn look_for_moved_code(&self) {
        let Some(executable) = self.executable.as_ref().filter(|_| self.probes_executable()) else {
            return;
        };
        let pid = self.info.pid;
        let code = process::executable_mappings(pid).unwrap_or_default();
        // After an exec, another program's code may lie there.
        if code.iter().any(|it| executable.code_replaced_by(it).is_some())
            && process::exe_id(pid).is_ok_and(|it| it == executable.file.id)
        {
            self.probing().note_moved_code(&self.info.exe, &executable.file);
        }
    }

    /// Returns once the plugins that it has unmapped are closed, so that it can rewrite them.
    pub fn close_unmapped_plugins(&self) {
        if self.probing().hold != Hold::InDlopen {
            return;
        }
        unloading::close_unmapped(&self.shared, self.process, self.info.pid);
        self.settle_mappings();
        while self.probing().is_unlinking_any_file() {
            std::thread::sleep(Duration::from_micros(200));
        }
    }

    /// Removes the probes, and all else that the kernel holds for this process.
    pub fn suspend(&mut self) {
        self.probing().pause();
        self.settle_window();
        self.subscription = None;
    }

    /// If the probes have gone off, tells the heap so, and returns what their window saw.
    pub fn settle_window(&self) -> Option<AllocationTotals> {
        let window = self.probing().ended_window.take()?;
        self.note_sampling();
        self.shared.stream().catch_up();
        self.tracker(|tracker| {
            let totals = *tracker.recordings.last()?.heap.window_totals();
            tracker.epoch = None;
            tracker.recordings.iter_mut().for_each(|recording| recording.end_window(window));
            Some(totals)
        })
    }

    /// For the recordings that have had a part in the latest window.
    fn note_sampling(&self) {
        let sampling = self.probing().sampling;
        self.tracker(|tracker| tracker.note_sampling(sampling));
    }

    pub fn clear_children(&self) -> Result<()> {
        self.probing().clear_children()
    }

    /// Kept for the last profile, when there is no process left to ask.
    pub fn read_memory(&mut self) -> process::Memory {
        self.look_for_moved_code();
        let memory = process::memory(self.info.pid);
        if memory.resident > 0 {
            self.resident_bytes = memory.resident;
        }
        memory
    }

    pub fn set_cold_rule(&self, rule: ColdRule) {
        self.tracker(|tracker| tracker.recordings[0].method.cold_rule = rule);
    }

    pub fn summary(&self) -> Summary {
        let lost = self.probing().lost();
        self.tracker(|tracker| tracker.recordings[0].summary(monotonic_ns(), lost))
    }

    /// Starts a second profile from the same probes. [`Self::finish_guest`] ends it.
    pub fn add_guest(&self, method: Method) {
        self.settle_window();
        self.shared.stream().catch_up();
        let probing = self.probing();
        let mut recording = Recording::new(method, probing.lost());
        if probing.is_on() {
            recording.begin_window(monotonic_ns());
        }
        self.tracker(|tracker| tracker.recordings.push(recording));
    }

    pub fn finish_guest(&mut self, ending: Ending) -> Profile {
        let profile = self.profile(1, ending);
        self.tracker(|tracker| tracker.recordings.truncate(1));
        profile
    }

    pub fn snapshot(&mut self) -> Profile {
        self.profile(0, Ending::Running)
    }

    /// Removes the probes, and gives everything up to now.
    pub fn finish(mut self, ending: Ending) -> Profile {
        self.settle_window();
        let now_ns = monotonic_ns();
        let mut probing = self.probing();
        probing.pause();
        // The end of the profile is no gap in it: what is live stays so.
        probing.ended_window.take_if(|window| window.end_ns >= now_ns);
        drop(probing);
        let (lost, now_ns) = self.catch_up(ending);
        let tracker = self.take_tracker().expect("a target has a tracker");
        self.completed(tracker.into_profile(now_ns, ending, lost))
    }

    fn profile(&mut self, recording: usize, ending: Ending) -> Profile {
        let (lost, now_ns) = self.catch_up(ending);
        self.completed(self.tracker(|tracker| tracker.profile(recording, now_ns, ending, lost)))
    }

    /// Has every event handled up to the moment that it gives.
    fn catch_up(&mut self, ending: Ending) -> (Lost, u64) {
        self.settle_window();
        if matches!(ending, Ending::Running | Ending::Detached) {
            self.read_memory();
        }
        self.note_sampling();
        // Read first, so that these losses are of events that the catching up has passed.
        let (lost, now_ns) = (self.probing().lost(), monotonic_ns());
        self.shared.stream().catch_up();
        (lost, now_ns)
    }

    fn take_tracker(&self) -> Option<Tracker> {
        self.shared.stream().watched.trackers.remove(&self.process)
    }

    fn completed(&self, mut profile: Profile) -> Profile {
        profile.snapshot.capture.safeguards = self.safeguards();
        profile.snapshot.capture.from_start = self.origin.from_start;
        profile.snapshot.capture.resident_bytes = self.resident_bytes;
        profile
    }
}

impl Drop for Target {
    fn drop(&mut self) {
        self.probing().pause();
        drop(self.take_tracker());
    }
}
