//! What the kernel does with the results of filters: see `seccomp_run_filters` and
//! `__seccomp_filter` in `kernel/seccomp.c`.

use libc::{
    SECCOMP_RET_ACTION_FULL, SECCOMP_RET_ALLOW, SECCOMP_RET_DATA, SECCOMP_RET_ERRNO,
    SECCOMP_RET_KILL_THREAD, SECCOMP_RET_LOG, SECCOMP_RET_TRACE, SECCOMP_RET_TRAP,
    SECCOMP_RET_USER_NOTIF,
};

use super::Outcome;

/// From best to worst, which is not the kernel's order of precedence.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Effect {
    Allowed,
    Fails,
    Traced,
    Notifies,
    FakesSuccess,
    Dispatched,
    Traps,
    KillsThread,
    Strict,
    KillsProcess,
}

impl Effect {
    pub fn of(result: u32) -> Self {
        match result & SECCOMP_RET_ACTION_FULL {
            SECCOMP_RET_ALLOW | SECCOMP_RET_LOG => Self::Allowed,
            SECCOMP_RET_TRACE => Self::Traced,
            SECCOMP_RET_USER_NOTIF => Self::Notifies,
            SECCOMP_RET_ERRNO if result & SECCOMP_RET_DATA == 0 => Self::FakesSuccess,
            SECCOMP_RET_ERRNO => Self::Fails,
            SECCOMP_RET_TRAP => Self::Traps,
            SECCOMP_RET_KILL_THREAD => Self::KillsThread,
            // The kernel does the same for an action that it does not know.
            _ => Self::KillsProcess,
        }
    }

    pub fn outcome(self) -> Outcome {
        Outcome::Harms(match self {
            Self::Allowed => return Outcome::Allowed,
            Self::Fails => return Outcome::Fails,
            Self::Traced => "would be handed to a tracer",
            Self::Notifies => "would be handed to a supervisor",
            Self::FakesSuccess => "would seem to succeed without being made",
            Self::Dispatched => "could raise SIGSYS, by Syscall User Dispatch",
            Self::Traps => "would raise SIGSYS",
            Self::KillsThread => "would kill the thread",
            Self::Strict => "would kill a thread that is in strict mode",
            Self::KillsProcess => "would kill the process",
        })
    }
}

/// Of the results that each filter of a thread can give, newest filter first, those that can take
/// precedence. The lowest action does, and among equals the newest filter's.
pub fn prevailing(possible: &[Vec<u32>]) -> Vec<u32> {
    let rank = |result: &u32| i64::from((result & SECCOMP_RET_ACTION_FULL).cast_signed());
    let highest = |results: &Vec<u32>| results.iter().map(rank).max().unwrap_or(i64::MAX);
    let mut ceiling = possible.iter().map(highest).min().unwrap_or(i64::MAX);
    let mut prevailing = Vec::new();
    for results in possible {
        prevailing.extend(results.iter().filter(|it| rank(it) <= ceiling));
        ceiling = ceiling.min(highest(results) - 1);
    }
    prevailing
}
