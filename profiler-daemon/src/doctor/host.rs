//! Checks the kernel and our privileges, and then tries a real probe on memprofd's own code.

use std::fs;
use std::path::Path;

use anyhow::Result;
use procfs::KernelVersion;
use profiler_capture::HostLimits;
use profiler_capture::probes::{self, Costs, LinkKind, Privileges, UPROBE_TYPE, VMLINUX};
use profiler_capture::session::{self, Session};
use profiler_capture::wake::Waker;
use profiler_profile::terminal::wording::number;

use super::{Finding, Verdict, container, safety};

const MIN_KERNEL: (u8, u8) = (6, 1);

const ADD_IT: &str = "add that capability, or run memprofd with sudo";

/// A `malloc` and its `free` trap three times: at the entry of each, and when `malloc` returns.
const TRAPS_IN_A_PAIR: f64 = 3.0;

pub fn examine(options: session::Options) -> Vec<Finding> {
    let mut findings = vec![kernel(), btf(), uprobes(), privileges(), ptrace()];
    findings.extend(container::examine());
    if findings.iter().any(|finding| finding.verdict == Verdict::Problem) {
        findings.push(Finding::warning(
            "probes",
            "not tried, so their cost is not measured",
            "see above",
        ));
        return findings;
    }
    findings.extend(safety::of_host(options.registry.hazards));
    match try_probes(options) {
        Ok((links, costs)) => findings.extend([link_kind(links), cost(costs), ticks()]),
        Err(error) => {
            findings.push(Finding::problem("probes", format!("{error:#}"), &refusal_cure()))
        }
    }
    findings
}

fn setting(path: &str) -> String {
    fs::read_to_string(path).unwrap_or_default().trim().to_owned()
}

fn kernel() -> Finding {
    let name = format!("Linux {}", setting("/proc/sys/kernel/osrelease"));
    match KernelVersion::current() {
        Ok(KernelVersion { major, minor, .. }) if (major, minor) >= MIN_KERNEL => {
            Finding::ok("kernel", name)
        }
        Ok(_) => Finding::warning(
            "kernel",
            format!("{name} is older than any that is tested"),
            "use Linux 6.1 or later",
        ),
        Err(_) => Finding::problem("kernel", "/proc does not tell its version", "mount /proc"),
    }
}

fn btf() -> Finding {
    let cure = "mount /sys, and use a kernel with CONFIG_DEBUG_INFO_BTF";
    match Path::new(VMLINUX).exists() {
        true => Finding::ok("btf", "the kernel describes its types"),
        false => Finding::problem("btf", format!("{VMLINUX} is missing"), cure),
    }
}

fn uprobes() -> Finding {
    let cure = "mount /sys, and use a kernel with CONFIG_UPROBE_EVENTS";
    match Path::new(UPROBE_TYPE).exists() {
        true => Finding::ok("uprobes", "the kernel has them"),
        false => Finding::problem("uprobes", "perf has no source of events for them", cure),
    }
}

fn privileges() -> Finding {
    let privileges = Privileges::held().unwrap_or_default();
    if privileges.is_in_user_namespace {
        let detail = "this is a user namespace, whose root may not load BPF";
        Finding::problem(
            "privileges",
            detail,
            "run memprofd on the host, or in a privileged container; `record` works here as it is",
        )
    } else if !privileges.may_probe {
        let detail = "neither CAP_SYS_ADMIN, nor CAP_BPF with CAP_PERFMON";
        let cure =
            "run memprofd as root, with sudo; `record` and stored profiles need no privilege";
        Finding::problem("privileges", detail, &grant("SYS_ADMIN", cure))
    } else if !privileges.reaches_other_users {
        let detail = "without CAP_SYS_PTRACE, other users' processes are out of reach";
        Finding::warning("privileges", detail, &grant("SYS_PTRACE", ADD_IT))
    } else if !privileges.reads_any_file {
        let detail = "without CAP_DAC_OVERRIDE or CAP_DAC_READ_SEARCH, other users' processes get no Python frames, leak candidates or parts of memory";
        Finding::warning("privileges", detail, &grant("DAC_OVERRIDE", ADD_IT))
    } else if !privileges.may_clear_pages {
        let detail = "without CAP_SYS_NICE, a busy host may starve the reader of events, and --watch-pages finds nothing";
        Finding::warning("privileges", detail, &grant("SYS_NICE", ADD_IT))
    } else {
        Finding::ok("privileges", "enough to probe any process")
    }
}

/// How to get a capability. A pod has no sudo.
fn grant(capability: &str, outside_a_pod: &str) -> String {
    match container::is_pod() {
        true => format!("run as user 0, with {capability} in securityContext.capabilities.add"),
        false => outside_a_pod.to_owned(),
    }
}

fn ptrace() -> Finding {
    match setting("/proc/sys/kernel/yama/ptrace_scope").as_str() {
        "3" => Finding::warning(
            "ptrace",
            "kernel.yama.ptrace_scope is 3, so `record` cannot hold its command",
            "use `attach`, or boot with a lower value",
        ),
        _ => Finding::ok("ptrace", "no setting keeps `record` from holding its command"),
    }
}

fn try_probes(options: session::Options) -> Result<(LinkKind, Costs)> {
    let session = Session::start(options, Some(HostLimits::NONE), &Waker::new()?)?;
    Ok((session.link_kind(), session.costs()))
}

fn refusal_cure() -> String {
    if setting("/sys/kernel/security/lockdown").contains("[confidentiality]") {
        "the kernel is locked down for confidentiality; boot with lockdown=integrity".into()
    } else if Privileges::held().is_ok_and(|it| !it.is_admin) {
        let how = grant("SYS_ADMIN", ADD_IT);
        format!(
            "before Linux 6.6, or with kernel.perf_event_paranoid above 2, probes need CAP_SYS_ADMIN; {how}"
        )
    } else {
        "run as root, outside any seccomp filter or security policy that denies bpf and perf_event_open".into()
    }
}

fn link_kind(links: LinkKind) -> Finding {
    let detail = format!("they work, through {} links", links.name());
    match links {
        LinkKind::Perf => {
            let cure = "Linux 6.6 removes all of a file's probes at once";
            Finding::warning("probes", format!("{detail}, which are slow to remove"), cure)
        }
        _ => Finding::ok("probes", detail),
    }
}

fn cost(Costs { trap_ns, .. }: Costs) -> Finding {
    let pair_us = TRAPS_IN_A_PAIR * trap_ns / 1e3;
    let pairs = number((0.01 * 1e6 / pair_us / 10.0) as u64 * 10);
    let detail = format!(
        "{trap_ns:.0} ns a trap, measured now; so a malloc and its free take about {pair_us:.1} µs, \
         and 1% of a second pays for at most {pairs} of them"
    );
    Finding::ok("cost", detail)
}

fn ticks() -> Finding {
    match probes::try_own_clock() {
        Ok(_) => Finding::ok("accesses", "a thread's clock can be sampled"),
        Err(error) => Finding::warning(
            "accesses",
            format!("a thread's clock cannot be sampled: {error}"),
            "lower kernel.perf_event_paranoid to 2, or profile with --access-hz 0",
        ),
    }
}
