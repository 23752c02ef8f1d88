//! Why a process gets no sampler, and what to do instead.

use std::fmt;

use profiler_profile::snapshot::Safeguard;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Refusal {
    Privilege,
    NoForcedWrites,
    /// The id of the process that traces it.
    Debugger(u32),
    Stopped,
    /// The name of a resource.
    Limit(&'static str),
    Safeguard(Safeguard),
    NoLoader,
    UnknownLoader,
    Starting,
    LoaderIsBusy,
    StaticAllocator,
    SecondLibc,
    TooManyFunctions,
    NoRoom,
    ComparesAddress {
        file: String,
        function: String,
    },
    UnreadableFilter(String),
    Filter {
        call: &'static str,
        effect: &'static str,
    },
}

impl Refusal {
    /// Whether it is likely to pass in a moment.
    pub(super) fn is_transient(&self) -> bool {
        matches!(self, Self::Starting | Self::LoaderIsBusy | Self::UnknownLoader)
    }

    /// The next best way to the process's leaks.
    pub fn instead(&self) -> &'static str {
        match self {
            Self::Privilege => {
                "run memprofd as root, with CAP_DAC_OVERRIDE, and CAP_SYS_ADMIN or CAP_CHECKPOINT_RESTORE"
            }
            Self::Stopped => "continue it first",
            Self::Limit(_) => "raise that limit with prlimit",
            Self::Starting | Self::LoaderIsBusy => "try again in a moment",
            Self::Debugger(_) => {
                "detach the debugger first, or use `memprofd attach` without --insert"
            }
            Self::Safeguard(Safeguard::Translator) => "profile a run without it",
            Self::Safeguard(_) => "use that tool's own report, or `memprofd attach --exact`",
            Self::NoLoader | Self::StaticAllocator | Self::SecondLibc => {
                "use the daemon's leak candidates, or `memprofd attach --exact`, which slows it"
            }
            _ => {
                "restart it with `memprofd shim`, or use the daemon's leak candidates or \
                 `memprofd attach --exact`, which need no restart"
            }
        }
    }
}

impl fmt::Display for Refusal {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(match self {
            Self::Privilege => "memprofd may not load BPF programs or write to its memory",
            Self::NoForcedWrites => {
                "this kernel forbids writes to read-only pages through /proc (proc_mem.force_override)"
            }
            Self::Debugger(tracer) => {
                return write!(out, "a debugger or another tracer, process {tracer}, is attached to it");
            }
            Self::Stopped => "it is stopped",
            Self::Limit(resource) => return write!(out, "it is too near its limit on {resource}"),
            Self::Safeguard(Safeguard::Sanitizer) => "a sanitizer owns its heap",
            Self::Safeguard(Safeguard::Translator) => "it runs under Valgrind or another translator",
            Self::Safeguard(_) => "a heap profiler records its allocator's callers",
            Self::NoLoader => "it is linked statically, so no slot leads to its allocator",
            Self::UnknownLoader => "its dynamic loader has no lock where glibc's has one",
            Self::Starting => "it has not loaded a C library yet",
            Self::LoaderIsBusy => "it is in the middle of loading a library",
            Self::StaticAllocator => {
                "its allocator is linked statically into its executable, so no slot leads to it"
            }
            Self::SecondLibc => "it has loaded a second C library, whose frees would not be seen",
            Self::TooManyFunctions => "it has more allocator functions than the sampler has wrappers",
            Self::NoRoom => "its code has no unused bytes through which a call could be led safely",
            Self::ComparesAddress { file, function } => {
                return write!(
                    out,
                    "{file:?} compares pointers with the address of {function:?}, which would change"
                );
            }
            Self::UnreadableFilter(cause) => {
                return write!(out, "its seccomp filter cannot be read: {cause}");
            }
            Self::Filter { call, effect } => {
                return write!(out, "under its seccomp filter, the sampler's call of {call} {effect}");
            }
        })
    }
}

impl std::error::Error for Refusal {}
