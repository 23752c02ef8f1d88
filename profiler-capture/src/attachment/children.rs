//! Follows the children that have inherited a process's breakpoints.
//!
//! Their traps run no program, so they cannot be counted. All the CPU time that a child uses while
//! it has the breakpoints is charged instead.

use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, Weak};
use std::time::Duration;

use profiler_profile::os::{self, monotonic};

use super::DetachHandle;
use crate::process;
use crate::source::Report;

/// A child is looked at again after a quarter of its age, within these limits.
const MIN_WAIT: Duration = Duration::from_micros(200);
const MAX_WAIT: Duration = Duration::from_millis(10);

/// Most children call exec before either of these, which clears their breakpoints for free.
const CLEAR_AFTER: Duration = Duration::from_millis(30);
const CLEAR_AFTER_CPU: Duration = Duration::from_millis(1);

/// If it has breakpoints for longer, they are those of its own links.
const MAX_FOLLOWED: Duration = Duration::from_secs(1);

pub struct ChildFollower(mpsc::Sender<Child>);

struct Child {
    parent: Weak<DetachHandle>,
    pid: u32,
    /// Where the busiest probes are.
    addresses: Arc<[u64]>,
    born: Duration,
    looked: Duration,
    cpu: Duration,
    awaits_clearing: bool,
}

impl ChildFollower {
    pub fn start() -> std::io::Result<Self> {
        let (sender, receiver) = mpsc::channel();
        crate::thread::spawn("children", move || follow(&receiver))?;
        Ok(Self(sender))
    }

    pub(super) fn add(
        &self,
        parent: &Arc<DetachHandle>,
        pid: u32,
        born: Duration,
        addresses: Arc<[u64]>,
    ) {
        let (parent, looked, cpu) = (Arc::downgrade(parent), born, Duration::ZERO);
        let child = Child { parent, pid, addresses, born, looked, cpu, awaits_clearing: false };
        self.0.send(child).expect("the follower runs as long as its senders");
    }
}

fn follow(receiver: &mpsc::Receiver<Child>) {
    os::set_thread_niceness(os::URGENT);
    let mut children: Vec<Child> = Vec::new();
    loop {
        children.retain_mut(|child| child.due() > monotonic() || child.look().is_some());
        let next = children.iter().map(Child::due).min();
        match receiver.recv_timeout(next.map_or(Duration::MAX, |it| it.saturating_sub(monotonic())))
        {
            Ok(child) => children.push(child),
            Err(RecvTimeoutError::Timeout) => {}
            Err(RecvTimeoutError::Disconnected) => return,
        }
        children.extend(receiver.try_iter());
    }
}

impl Child {
    fn due(&self) -> Duration {
        self.looked + ((self.looked - self.born) / 4).clamp(MIN_WAIT, MAX_WAIT)
    }

    /// Gives `None` when it need no longer be followed.
    fn look(&mut self) -> Option<()> {
        let (parent, cpu, now) = (self.parent.upgrade()?, process::cpu_time(self.pid), monotonic());
        let elapsed = now - std::mem::replace(&mut self.looked, now);
        let used = cpu.map_or(elapsed, |cpu| cpu.saturating_sub(self.cpu));
        self.cpu += used;
        let has_breakpoints = process::has_breakpoint(self.pid, &self.addresses);
        // Otherwise it has lost them since the last look. If memprofd was stopped meanwhile, most of
        // that time was without them.
        let unsure = used.min(MAX_WAIT) / 2;
        parent.charge_child(if has_breakpoints == Some(true) { used } else { unsure });
        let Some(true) = has_breakpoints else {
            has_breakpoints.is_none().then(|| parent.tracker.report(Report::ChildExited));
            return None;
        };
        let is_staying = now - self.born >= CLEAR_AFTER || self.cpu >= CLEAR_AFTER_CPU;
        if is_staying && !std::mem::replace(&mut self.awaits_clearing, true) {
            parent.tracker.report(Report::ChildKeepsBreakpoints);
        }
        (now - self.born < MAX_FOLLOWED).then_some(())
    }
}
