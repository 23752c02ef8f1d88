//! Puts probes on a file for one process, by the best kind of link that the kernel has.

use std::ffi::CString;
use std::num::NonZeroU32;
use std::os::fd::{AsFd, IntoRawFd, OwnedFd, RawFd};
use std::os::unix::ffi::OsStringExt;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use profiler_common::probe::Cookie;

use super::operands::OperandTable;
use super::perf::UprobeSource;
use super::syscall::{
    self, MultiLink, Probe, RETURN_PROBE, TRACE_UPROBE_MULTI, TRACE_UPROBE_SESSION,
};
use super::{Kernel, uninterrupted};
use crate::allocators::ProbeSite;
use crate::process::MappedFile;

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum LinkKind {
    /// Two links for a file, which can skip a return that is not needed (Linux 6.13)
    Session,
    /// Two links for a file (Linux 6.6)
    Multi,
    /// A link for each probe, each slow to remove
    Perf,
}

/// Removes its probes when dropped, which waits for the kernel for up to a tenth of a second.
pub struct Link(RawFd);

impl From<OwnedFd> for Link {
    fn from(descriptor: OwnedFd) -> Self {
        Self(descriptor.into_raw_fd())
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        // SAFETY: the descriptor is this link's alone.
        let _ = unsafe { uninterrupted::syscall(libc::SYS_close, [self.0 as usize, 0, 0, 0, 0]) };
    }
}

enum Programs {
    Session { entry: OwnedFd, both: OwnedFd },
    Multi { entry: OwnedFd, exit: OwnedFd },
    Perf { entry: OwnedFd, exit: OwnedFd, source: UprobeSource },
}

pub struct Linker {
    programs: Programs,
    operands: Arc<OperandTable>,
}

impl LinkKind {
    pub fn name(self) -> &'static str {
        match self {
            Self::Session => "session",
            Self::Multi => "multi",
            Self::Perf => "perf",
        }
    }
}

impl Linker {
    /// Loads the programs for `kind`, or for the best kind that the kernel has.
    pub fn new(kernel: &Kernel, kind: Option<LinkKind>) -> Result<Self> {
        let kind = match kind {
            Some(kind) => {
                ensure!(supports(kernel, kind), "this kernel lacks such links; leave out --links");
                kind
            }
            None => [LinkKind::Session, LinkKind::Multi]
                .into_iter()
                .find(|&kind| supports(kernel, kind))
                .unwrap_or(LinkKind::Perf),
        };
        let programs = match kind {
            LinkKind::Session => Programs::Session {
                entry: kernel.load_program("on_entry", TRACE_UPROBE_MULTI)?,
                both: kernel.load_program("on_session", TRACE_UPROBE_SESSION)?,
            },
            LinkKind::Multi => Programs::Multi {
                entry: kernel.load_program("on_entry", TRACE_UPROBE_MULTI)?,
                exit: kernel.load_program("on_return", TRACE_UPROBE_MULTI)?,
            },
            LinkKind::Perf => Programs::Perf {
                entry: kernel.load_program("on_entry", 0)?,
                exit: kernel.load_program("on_perf_return", 0)?,
                source: UprobeSource::find()?,
            },
        };
        Ok(Self { programs, operands: Arc::clone(&kernel.operands) })
    }

    /// A linker whose probes trap and do nothing, to measure the traps alone.
    pub fn empty(kernel: &Kernel) -> Result<Self> {
        ensure!(supports(kernel, LinkKind::Multi), "empty probes need Linux 6.6 or later");
        let load = || kernel.load_program("on_nothing", TRACE_UPROBE_MULTI);
        let programs = Programs::Multi { entry: load()?, exit: load()? };
        Ok(Self { programs, operands: Arc::clone(&kernel.operands) })
    }

    pub fn kind(&self) -> LinkKind {
        match self.programs {
            Programs::Session { .. } => LinkKind::Session,
            Programs::Multi { .. } => LinkKind::Multi,
            Programs::Perf { .. } => LinkKind::Perf,
        }
    }

    /// Probes `sites` of `file` in process `pid` alone, with hits charged to `slot`.
    pub fn link(
        &self,
        file: &MappedFile,
        sites: &[ProbeSite],
        pid: u32,
        slot: u32,
    ) -> Result<Vec<Link>> {
        let pid = NonZeroU32::new(pid).context("0 is no process")?;
        let probe = |site: &ProbeSite| {
            let mut signature = site.signature;
            if let Some(operands) = site.operands {
                [signature.size, signature.count] = self.operands.number(operands)?.to_le_bytes();
            }
            let cookie = bytemuck::cast(Cookie { slot: slot as u16, flags: site.flags, signature });
            anyhow::Ok(Probe { offset: site.file_offset, semaphore: site.semaphore, cookie })
        };
        let entries = sites.iter().map(probe).collect::<Result<Vec<_>>>()?;
        let returns = sites.iter().filter(|site| site.needs_return_probe());
        let returns = returns.map(probe).collect::<Result<Vec<_>>>()?;

        let path = CString::new(file.descriptor_path().into_os_string().into_vec())?;
        let multi = |program: &OwnedFd, attach_type, flags, probes: &[Probe]| {
            let (program, pid) = (program.as_fd(), pid.get() as i32);
            let link = MultiLink { program, attach_type, flags, path: &path, probes, pid };
            (!probes.is_empty()).then(|| anyhow::Ok(Link::from(link.create()?)))
        };
        // Returns first: an entry that is seen must have its return seen.
        match &self.programs {
            // In any other process that traps there, the kernel answers for a session link that it
            // wants a return probe: see `uprobe_prog_run`. So only such sites get one as can bear it.
            Programs::Session { entry, both } => {
                let others = sites.iter().zip(entries).filter(|it| !it.0.needs_return_probe());
                [
                    multi(entry, TRACE_UPROBE_MULTI, 0, &Vec::from_iter(others.map(|it| it.1))),
                    multi(both, TRACE_UPROBE_SESSION, 0, &returns),
                ]
                .into_iter()
                .flatten()
                .collect()
            }
            Programs::Multi { entry, exit } => [
                multi(exit, TRACE_UPROBE_MULTI, RETURN_PROBE, &returns),
                multi(entry, TRACE_UPROBE_MULTI, 0, &entries),
            ]
            .into_iter()
            .flatten()
            .collect(),
            Programs::Perf { entry, exit, source } => {
                // Each takes long to close, so the busiest functions come first.
                let mut sites = Vec::from_iter(sites.iter().zip(entries));
                sites.sort_by_key(|(site, _)| !site.is_busiest());
                let mut links = Vec::new();
                for (site, probe) in sites {
                    let returns = site.needs_return_probe().then_some((exit, true));
                    for (program, is_return) in returns.into_iter().chain([(entry, false)]) {
                        let event = source.open(&path, probe, is_return, pid.get())?;
                        links.push(syscall::link_to_event(program, &event, probe.cookie)?.into());
                    }
                }
                Ok(links)
            }
        }
    }
}

/// Asks for links that cannot be made, and tells from the errors how far the kernel got.
fn supports(kernel: &Kernel, kind: LinkKind) -> bool {
    let attach_type = match kind {
        LinkKind::Session => TRACE_UPROBE_SESSION,
        LinkKind::Multi => TRACE_UPROBE_MULTI,
        LinkKind::Perf => return true,
    };
    let Ok(program) = kernel.load_program("on_nothing", attach_type) else { return false };
    let error_for = |pid| {
        let program = program.as_fd();
        let probes = &[Probe::default()];
        let link = MultiLink { program, attach_type, flags: 0, path: c"/", probes, pid };
        link.create().err().and_then(|error| error.raw_os_error())
    };
    // The first multi links matched one thread of a process and missed the others. The fix,
    // commit 46ba0e49b642, came with a check for negative pids.
    error_for(std::process::id() as i32) == Some(libc::EBADF) && error_for(-1) == Some(libc::EINVAL)
}
