//! Sets probes on a file for one process, with the best kind of BPF link that the kernel has.

use std::ffi::CString;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStringExt;
use std::sync::Arc;

use anyhow::{Result, ensure};
use aya_obj::generated::BPF_F_UPROBE_MULTI_RETURN;
use profiler_common::probe::Cookie;

use super::operands::OperandTable;
use super::perf::UprobeSource;
use super::syscall::{self, Probe, ProbeArrays, TRACE_UPROBE_MULTI, TRACE_UPROBE_SESSION};
use super::{Held, Holder, Kernel};
use crate::allocators::ProbeSite;
use crate::process::MappedFile;

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum, strum::IntoStaticStr)]
#[strum(serialize_all = "lowercase")]
pub enum LinkKind {
    /// Two links for a file, which can skip a return that is not needed (Linux 6.13)
    Session,
    /// Two links for a file (Linux 6.6)
    Multi,
    /// A link for each probe, each slow to remove
    Perf,
}

/// Dropping a link removes its probes, which can block in the kernel for a tenth of a second.
pub struct Link {
    _held: Held,
    pub is_perf: bool,
}

pub struct Linker {
    kind: LinkKind,
    entry_program: OwnedFd,
    /// With session links, this program also handles the entries of the functions that it probes.
    return_program: OwnedFd,
    /// Only perf links need this.
    uprobe_source: Option<UprobeSource>,
    operands: Arc<OperandTable>,
}

impl LinkKind {
    pub fn name(self) -> &'static str {
        self.into()
    }
}

impl Linker {
    /// Loads the programs for `kind`, or for the best kind that the kernel has.
    pub fn new(kernel: &Kernel, kind: Option<LinkKind>) -> Result<Self> {
        let is_supported = |&kind: &LinkKind| supports(kernel, kind);
        ensure!(kind.iter().all(is_supported), "this kernel lacks such links; leave out --links");
        let best = || [LinkKind::Session, LinkKind::Multi].into_iter().find(is_supported);
        let kind = kind.or_else(best).unwrap_or(LinkKind::Perf);
        let (entry_type, return_name, return_type) = match kind {
            LinkKind::Session => (TRACE_UPROBE_MULTI, "on_session", TRACE_UPROBE_SESSION),
            LinkKind::Multi => (TRACE_UPROBE_MULTI, "on_return", TRACE_UPROBE_MULTI),
            LinkKind::Perf => (0, "on_perf_return", 0),
        };
        Self::load(kernel, kind, [("on_entry", entry_type), (return_name, return_type)])
    }

    /// A linker whose probes trap and do nothing, to measure the traps alone.
    pub fn empty(kernel: &Kernel) -> Result<Self> {
        ensure!(supports(kernel, LinkKind::Multi), "empty probes need Linux 6.6 or later");
        Self::load(kernel, LinkKind::Multi, [("on_nothing", TRACE_UPROBE_MULTI); 2])
    }

    /// Takes the name and the attach type of the entry program and of the return program.
    fn load(kernel: &Kernel, kind: LinkKind, [entry, exit]: [(&str, u32); 2]) -> Result<Self> {
        Ok(Self {
            kind,
            entry_program: kernel.load_program(entry.0, entry.1)?,
            return_program: kernel.load_program(exit.0, exit.1)?,
            uprobe_source: (kind == LinkKind::Perf).then(UprobeSource::find).transpose()?,
            operands: Arc::clone(&kernel.operands),
        })
    }

    pub fn kind(&self) -> LinkKind {
        self.kind
    }

    /// Probes `sites` of `file` in process `pid` only. The hits are accounted to `slot`. For perf
    /// links, `pid` may be any thread of the process.
    pub fn link(
        &self,
        holder: Option<&Arc<Holder>>,
        file: &MappedFile,
        sites: &[ProbeSite],
        pid: u32,
        slot: u32,
    ) -> Result<Vec<Link>> {
        ensure!(pid != 0, "0 is not a process id");
        let probe = |site: &ProbeSite| {
            let mut signature = site.signature;
            if let Some(operands) = site.operands {
                [signature.size, signature.count] = self.operands.number(operands)?.to_le_bytes();
            }
            let cookie = bytemuck::cast(Cookie { slot: slot as u16, flags: site.flags, signature });
            anyhow::Ok(Probe { offset: site.file_offset, semaphore: site.semaphore, cookie })
        };
        let probes = sites.iter().map(probe).collect::<Result<Vec<_>>>()?;
        let mut probes = Vec::from_iter(sites.iter().zip(probes));
        let path = CString::new(file.descriptor_path().into_os_string().into_vec())?;
        let (entry, exit, mut links) = (&self.entry_program, &self.return_program, Vec::new());
        let elf = file.elf.file.as_fd();

        // A return probe is always set before its entry probe, so that no call is seen to start
        // and never to end.
        if let Some(source) = self.uprobe_source {
            // Each of these links is slow to close, so the busiest functions come first.
            probes.sort_by_key(|(site, _)| !site.is_busiest());
            for (site, probe) in probes {
                let returns = site.needs_return_probe().then_some((exit, true));
                for (program, is_return) in returns.into_iter().chain([(entry, false)]) {
                    // The rarer functions wait until every process's busiest ones are closed.
                    let is_urgent = site.is_busiest() || site.operands.is_some();
                    let _held = Held::link(holder, is_urgent, [program.as_fd(), elf], || {
                        let event = source.open(&path, probe, is_return, pid)?;
                        syscall::link_to_event(program, &event, probe.cookie)
                    })?;
                    links.push(Link { _held, is_perf: true });
                }
            }
            return Ok(links);
        }
        let mut link = |program: &OwnedFd, attach_type, flags, wants: fn(&ProbeSite) -> bool| {
            let wanted = Vec::from_iter(probes.iter().filter(|it| wants(it.0)).map(|it| it.1));
            if !wanted.is_empty() {
                let wanted = ProbeArrays::from_iter(wanted);
                let _held = Held::link(holder, true, [program.as_fd(), elf], || {
                    syscall::link_uprobes(program, attach_type, flags, &path, &wanted, pid)
                })?;
                links.push(Link { _held, is_perf: false });
            }
            anyhow::Ok(())
        };
        if self.kind == LinkKind::Session {
            // When any other process traps at a site with a session link, the kernel installs a
            // return probe in that process too: see `uprobe_prog_run`. So only the sites that can
            // safely have a return probe get a session link.
            link(entry, TRACE_UPROBE_MULTI, 0, |site| !site.needs_return_probe())?;
            link(exit, TRACE_UPROBE_SESSION, 0, ProbeSite::needs_return_probe)?;
        } else {
            link(
                exit,
                TRACE_UPROBE_MULTI,
                BPF_F_UPROBE_MULTI_RETURN,
                ProbeSite::needs_return_probe,
            )?;
            link(entry, TRACE_UPROBE_MULTI, 0, |_| true)?;
        }
        Ok(links)
    }
}

/// Detects support by asking for invalid links. The errors show how far the kernel got.
fn supports(kernel: &Kernel, kind: LinkKind) -> bool {
    let attach_type = match kind {
        LinkKind::Session => TRACE_UPROBE_SESSION,
        LinkKind::Multi => TRACE_UPROBE_MULTI,
        LinkKind::Perf => return true,
    };
    let Ok(program) = kernel.load_program("on_nothing", attach_type) else { return false };
    let probes = ProbeArrays::from_iter([Probe::default()]);
    let error_for = |pid| {
        let link = syscall::link_uprobes(&program, attach_type, 0, c"/", &probes, pid);
        link.err()?.raw_os_error()
    };
    // The first kernels with multi links matched only one thread of a process. The fix, commit
    // 46ba0e49b642, came together with a check for negative pids, which is what we look for.
    error_for(std::process::id()) == Some(libc::EBADF) && error_for(u32::MAX) == Some(libc::EINVAL)
}
