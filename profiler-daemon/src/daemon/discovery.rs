//! Finds processes by reading `/proc`, and admits the selected ones to the session.
//!
//! A tracepoint on exec would be quicker, but would run in every process of the host, selected or
//! not. Also, most new processes are gone before they are worth probing.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use procfs::process::StatFlags;
use profiler_capture::session::Session;
use profiler_capture::{YOUNG, process};
use profiler_profile::file::FileId;
use profiler_profile::labels::Labels;
use profiler_profile::snapshot::{Capture, Ending, ProcessInfo};

use super::config::Config;
use super::listing::{Lister, Listing};
use super::store;

/// A process is examined from the second scan that sees it.
const SCAN_EVERY: Duration = Duration::from_millis(200);

const CHECK_EXE_EVERY: Duration = Duration::from_millis(600);
const EXAMINE_EVERY: Duration = Duration::from_secs(20);

/// A scan stops examining processes after this long, and leaves the rest to the next one.
const MAX_SCAN: Duration = Duration::from_millis(150);

pub struct Known {
    /// `None` until it is examined, and for kernel threads.
    pub info: Option<ProcessInfo>,
    /// Why it is not profiled.
    pub refusal: Option<String>,
    exe: Option<FileId>,
    is_kernel_thread: bool,
    seen: Instant,
    next_exe_check: Instant,
    next_examination: Instant,
}

pub struct Discovery {
    pub known: BTreeMap<u32, Known>,
    lister: Lister,
    next_scan: Instant,
}

impl Discovery {
    pub fn new() -> Self {
        Self { known: BTreeMap::new(), lister: Lister::new(), next_scan: Instant::now() }
    }

    /// Tells whether a scan was due. Without `may_admit`, it examines no process that is new.
    pub fn scan_if_due(&mut self, session: &mut Session, config: &Config, may_admit: bool) -> bool {
        let now = Instant::now();
        if now < self.next_scan {
            return false;
        }
        self.next_scan = now + SCAN_EVERY;
        match self.lister.list(now) {
            Listing::All(pids) => {
                self.known.retain(|pid, _| pids.binary_search(pid).is_ok());
                pids.into_iter()
                    .for_each(|pid| _ = self.known.entry(pid).or_insert_with(|| Known::new(now)));
            }
            // Any earlier process with such an id has gone.
            Listing::New(pids) => {
                self.known.extend(pids.into_iter().map(|pid| (pid, Known::new(now))))
            }
        }
        let (affords_young, mut gone) = (session.affords_young(), Vec::new());
        let stays_selected = !config.selection.can_change_its_verdict();
        for (&pid, known) in &mut self.known {
            // Otherwise a stream of brief processes could keep the host's budget spent for ever.
            let must_wait = !affords_young && known.info.is_none() && now - known.seen < YOUNG;
            let must_wait = must_wait || (!may_admit && !session.has(pid));
            if !must_wait && known.is_due(pid, now) && now.elapsed() < MAX_SCAN {
                if known.refusal.is_none() && stays_selected && session.target(pid).is_some() {
                    known.next_examination = now + EXAMINE_EVERY;
                    continue;
                }
                match process::exists(pid) {
                    true => known.examine(pid, session, config),
                    false => gone.push(pid),
                }
            }
        }
        gone.iter().for_each(|pid| _ = self.known.remove(pid));
        true
    }

    pub fn examine(&mut self, pid: u32, session: &mut Session, config: &Config) {
        let known = self.known.entry(pid).or_insert_with(|| Known::new(Instant::now()));
        known.examine(pid, session, config);
    }

    /// The session has released the process's image.
    pub fn note_end(&mut self, pid: u32, capture: &Capture) {
        match (capture.ending, self.known.get_mut(&pid)) {
            (Ending::Detached, Some(known)) => {
                let safeguard = capture.safeguards.iter().find(|it| it.forbids_probes());
                let reason =
                    safeguard.map_or("its probes could not be set: see the log", |it| it.detail());
                known.refusal.get_or_insert_with(|| reason.into());
            }
            (Ending::Execed, _) => drop(self.known.insert(pid, Known::new(Instant::now()))),
            _ => drop(self.known.remove(&pid)),
        }
    }

    /// After a reload, detaches at once from the processes that are no longer selected.
    pub fn reconsider_all(&mut self, session: &mut Session, config: &Config) {
        self.known.values_mut().for_each(|known| known.next_examination = Instant::now());
        for pid in session.pids() {
            self.examine(pid, session, config);
        }
    }
}

impl Known {
    fn new(now: Instant) -> Self {
        let next = now + SCAN_EVERY / 2;
        Self {
            info: None,
            refusal: None,
            exe: None,
            is_kernel_thread: false,
            seen: now,
            next_exe_check: next,
            next_examination: next,
        }
    }

    fn is_due(&mut self, pid: u32, now: Instant) -> bool {
        if self.is_kernel_thread {
            return false;
        }
        // The session sees the exec of a process that it has admitted.
        if self.refusal.is_some() && now >= self.next_exe_check && now < self.next_examination {
            self.next_exe_check = now + CHECK_EXE_EVERY;
            return process::exe_id(pid).ok() != self.exe;
        }
        now >= self.next_examination
    }

    fn examine(&mut self, pid: u32, session: &mut Session, config: &Config) {
        let (now, exe) = (Instant::now(), process::exe_id(pid).ok());
        if std::mem::replace(&mut self.exe, exe).is_some_and(|earlier| Some(earlier) != exe) {
            self.seen = now;
        }
        self.refusal = self.admit(pid, session, config).err();
        // While it is young, a process often changes its program, name or user.
        let is_young =
            now - self.seen < YOUNG || self.info.as_ref().is_some_and(process::awaits_pod_name);
        let wait = match self.refusal.is_some() && is_young {
            true => 2 * SCAN_EVERY,
            false => EXAMINE_EVERY.mul_f64(0.5 + fastrand::f64()),
        };
        (self.next_examination, self.next_exe_check) = (now + wait, now + CHECK_EXE_EVERY);
    }

    /// Reading them takes far longer than the rest of an examination.
    fn labels_still_true_of(&self, now: &ProcessInfo) -> Option<Labels> {
        let known = self
            .info
            .as_ref()
            .filter(|it| !it.labels.is_empty() && self.seen.elapsed() >= YOUNG)?;
        let is_same = (known.start_ticks, &known.exe, &known.cgroup)
            == (now.start_ticks, &now.exe, &now.cgroup);
        (is_same && !process::lacks_pod_name(known)).then(|| known.labels.clone())
    }

    fn admit(&mut self, pid: u32, session: &mut Session, config: &Config) -> Result<(), String> {
        let in_words = |error: anyhow::Error| format!("{error:#}");
        let stat = process::stat(pid).map_err(in_words)?;
        self.is_kernel_thread = stat.flags & StatFlags::PF_KTHREAD.bits() != 0;
        let mut info = process::describe(&stat).map_err(in_words)?;
        // Finding them reads the process's memory, which must not happen to one that is ruled out.
        if config.selection.refusal_without_labels(&info).is_none() {
            info.labels = self.labels_still_true_of(&info).unwrap_or_else(|| {
                process::labels_of(&info).into_iter().chain(config.fixed.labels.clone()).collect()
            });
        }
        let info = self.info.insert(info);
        let own = std::process::id();
        if [pid, stat.ppid as u32].contains(&own) || self.exe == process::exe_id(own).ok() {
            return Err("it is part of memprofd".into());
        }
        // Until then, a rule on its namespace could not exclude it.
        if process::awaits_pod_name(info) && !session.has(pid) {
            return Err("the kubelet has not named its container yet".into());
        }
        if let Some(refusal) = config.selection.refusal(info) {
            session.release(pid, Ending::Detached);
            return Err(refusal.into());
        }
        if session.has(pid) {
            return Ok(());
        }
        let exec_count =
            store::first_unused_count(&config.fixed, info, session.next_exec_count(info));
        session.admit(pid, exec_count, self.seen, config.policy).map_err(in_words)?;
        // It may have changed its program since it was read. It has no probes until the next step.
        let refusal = session.target(pid).and_then(|it| config.selection.refusal(&it.info));
        refusal.inspect(|_| session.discard(pid)).map_or(Ok(()), |it| Err(it.into()))
    }
}
