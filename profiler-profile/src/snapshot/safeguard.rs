//! The restrictions that memprofd puts on itself to avoid harming a process.

use strum::{EnumString, IntoStaticStr};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, EnumString, IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
pub enum Safeguard {
    CopiesCode,
    CodeMoved,
    ShadowStack,
    Translator,
    Plugin,
    UnsafeMarkers,
    RecordsStacks,
    Sanitizer,
    LeakChecker,
    Debugger,
    BypassesShim,
    MainThreadExited,
    OutlivedRecord,
    StrippedAllocator,
    PagesAllocator,
    PagesSeccomp,
    PagesPrivilege,
    PagesOtherReader,
    StalePointer,
    /// A safeguard that a later release added.
    Unknown,
}

impl Safeguard {
    /// The stable name, in reports and in the snapshot file.
    pub fn name(self) -> &'static str {
        self.into()
    }

    pub fn from_name(name: &str) -> Option<Self> {
        name.parse().ok()
    }

    pub fn forbids_probes(self) -> bool {
        matches!(self, Self::CopiesCode | Self::CodeMoved | Self::ShadowStack | Self::Translator)
    }

    pub fn stops_page_evidence(self) -> bool {
        matches!(
            self,
            Self::PagesAllocator
                | Self::PagesSeccomp
                | Self::PagesPrivilege
                | Self::PagesOtherReader
        )
    }

    /// Explains the restriction and its reason.
    pub fn detail(self) -> &'static str {
        match self {
            Self::CopiesCode => {
                "its allocator is in its executable, which is known to copy its own code; a probe \
                 in the copy would kill it, so only `memprofd record` probes it"
            }
            Self::CodeMoved => {
                "it has moved its allocator's code out of the file, as to huge pages; no probe \
                 can be set there, so later calls are not seen"
            }
            Self::ShadowStack => {
                "a function of its allocator begins with a call, and this kernel cannot probe a \
                 call safely beside shadow stacks, so it is not probed"
            }
            Self::Translator => {
                "it runs under Valgrind or another translator, which would copy a probe into the \
                 code that it runs and so kill it"
            }
            Self::Plugin => {
                "a plugin has an allocator or markers of its own; probes would corrupt it if it \
                 were rewritten and loaded again, so only `memprofd record` probes those"
            }
            Self::UnsafeMarkers => {
                "the kernel cannot probe its USDT markers safely, as they are long nops or share \
                 a page between segments, so its allocator is probed instead"
            }
            Self::RecordsStacks => {
                "its allocator may record its callers, which a return probe would hide, so results \
                 are taken at each `ret`, which is slower"
            }
            Self::Sanitizer => {
                "a sanitizer owns its heap and records its callers, so the shim stands aside and \
                 results are taken at each `ret`, which is slower"
            }
            Self::LeakChecker => {
                "LeakSanitizer needs ptrace for itself, so `record` does not follow this \
                 process's children or its exec"
            }
            Self::Debugger => "a debugger or tracer took it over, so its profile ends there",
            Self::BypassesShim => {
                "it has an allocator that the shim cannot wrap, because it was loaded later or is \
                 private to a library; its blocks are missing, and `--exact` counts them"
            }
            Self::MainThreadExited => {
                "its main thread exited, and the kernel ties probes to a thread; they were set \
                 again for another one, and the calls in between were not seen"
            }
            Self::OutlivedRecord => {
                "it was still running when `record` ended, so its profile ends there; \
                 `--linger` waits longer"
            }
            Self::StrippedAllocator => {
                "its executable contains jemalloc, tcmalloc or mimalloc without symbols, so that \
                 allocator's blocks are missing; install the program's debug file"
            }
            Self::PagesAllocator => {
                "its allocator is not one whose blocks can safely get pages of their own, or it \
                 checks its heap or has freed a whole heap, so no more blocks are placed"
            }
            Self::PagesSeccomp => {
                "a seccomp filter might kill it for calling madvise, so no more blocks are placed; \
                 if it was started under filters that allow that, set MEMPROFD_ALLOWS_MADVISE=1 for it"
            }
            Self::PagesPrivilege => {
                "memprofd may not read or clear the accessed bits of its pages, which takes \
                 CAP_SYS_NICE and the system call process_madvise"
            }
            Self::PagesOtherReader => {
                "another memprofd was clearing the accessed bits of its pages, and two would hide \
                 accesses from each other, so this one left them alone"
            }
            Self::StalePointer => {
                "it calls `malloc` or `free` by an address that it took before the sampler came, so \
                 some blocks are missing or censored; `--exact` sees their leaks"
            }
            Self::Unknown => "a later release of memprofd applied it; upgrade to see what it is",
        }
    }
}

impl serde::Serialize for Safeguard {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map([("kind", self.name()), ("detail", self.detail())])
    }
}
