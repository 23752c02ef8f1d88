//! What a process's seccomp filters would do to a system call, found without touching the process.

mod action;
mod evaluator;
#[cfg(test)]
mod kernel_tests;
mod reader;
#[cfg(test)]
mod tests;
mod word;

use anyhow::{Context, Result, ensure};
use profiler_common::seccomp::Instruction;
use rustc_hash::FxHashSet;

use self::action::Effect;
use self::reader::Reader;
use crate::process;

/// A native system call. The address that it is made from is never known.
#[derive(Clone, Copy, Debug)]
pub struct Call {
    pub name: &'static str,
    pub number: i64,
    /// `None` is a value that is not known beforehand. A filter also sees the registers that the
    /// call does not use, and the high half of an `int`.
    pub arguments: [Option<u64>; 6],
}

/// From best to worst.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Outcome {
    Allowed,
    /// The call may return an error without being made.
    Fails,
    /// The words can follow the call's name in a message.
    Harms(&'static str),
}

/// A program of classic BPF.
type Filter = Vec<Instruction>;

/// The seccomp state of every thread of a process, when it was read. A thread can add a filter at
/// any time.
#[derive(Debug, Default)]
pub struct Filters {
    /// The filters of each thread that has some, newest first.
    stacks: FxHashSet<Vec<Filter>>,
    has_strict_mode: bool,
    has_user_dispatch: bool,
}

impl Filters {
    /// Needs BPF only if a thread has a filter. But `/proc` does not show Syscall User Dispatch, so
    /// that goes unseen where BPF cannot be used.
    pub fn of(pid: u32) -> Result<Self> {
        process::check_proc_mount()?;
        // This names a pid that is missing or a thread's.
        process::open_pidfd(pid)?;
        let filters = match Reader::load() {
            Ok(mut reader) => reader.read(pid),
            Err(cause) => Self::without_bpf(pid, cause),
        };
        filters.with_context(|| format!("cannot read the seccomp filters of process {pid}"))
    }

    fn without_bpf(pid: u32, cause: anyhow::Error) -> Result<Self> {
        let modes = process::seccomp_modes(pid)?;
        ensure!(!modes.is_empty(), "it has exited");
        if modes.iter().any(|&mode| mode > libc::SECCOMP_MODE_STRICT) {
            return Err(cause);
        }
        log::debug!("cannot look for Syscall User Dispatch in process {pid}: {cause:#}");
        Ok(Self { has_strict_mode: modes.contains(&libc::SECCOMP_MODE_STRICT), ..Self::default() })
    }

    /// The worst over all threads, and all values of what is not known. Where a filter compares an
    /// unknown value twice, it can be worse than any real call's, but it is never better.
    pub fn outcome(&self, call: &Call) -> Outcome {
        let modes =
            [(self.has_strict_mode, Effect::Strict), (self.has_user_dispatch, Effect::Dispatched)];
        let of_modes = modes.into_iter().filter_map(|(is_on, effect)| is_on.then_some(effect));
        let results = self.stacks.iter().flat_map(|stack| results(stack, call));
        results.map(Effect::of).chain(of_modes).max().map_or(Outcome::Allowed, Effect::outcome)
    }

    /// Whether no thread has a filter, strict mode or Syscall User Dispatch.
    pub fn is_empty(&self) -> bool {
        self.stacks.is_empty() && !self.has_strict_mode && !self.has_user_dispatch
    }

    /// The highest `Seccomp_filters` of any thread.
    pub fn count(&self) -> u32 {
        self.stacks.iter().map(|stack| stack.len() as u32).max().unwrap_or(0)
    }
}

/// The results that the kernel may act on, for a thread with these filters.
fn results(stack: &[Filter], call: &Call) -> Vec<u32> {
    action::prevailing(&Vec::from_iter(stack.iter().map(|it| evaluator::results(it, call))))
}
