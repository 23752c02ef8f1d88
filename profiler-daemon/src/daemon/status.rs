//! What `memprofd status` shows. Scripts depend on the field names.

use std::io::{self, Write};

use profiler_capture::session::{ManagedProcess, ProbeState, RestCause, Session};
use profiler_profile::cgroup;
use profiler_profile::labels::Labels;
use profiler_profile::snapshot::{ProcessInfo, Safeguard};
use profiler_profile::terminal::wording::{bytes, escaped, number};
use serde::{Deserialize, Serialize};

use super::discovery::Discovery;
use super::otlp;

const SKIPPED: &str = "skipped";

#[derive(Debug, Serialize, Deserialize)]
pub struct Status {
    pub version: u32,
    pub links: String,
    pub budget: f64,
    pub hit_cost_ns: f64,
    /// It is null unless profiles are sent.
    pub otlp: Option<otlp::Report>,
    pub processes: Vec<Process>,
}

/// The numbers are null for a process that is skipped.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Process {
    pub pid: u32,
    pub exe: String,
    pub comm: String,
    pub unit: Option<String>,
    #[serde(default)]
    pub labels: Labels,
    pub state: String,
    pub reason: Option<String>,
    /// The names of the safeguards that apply, unless the process is skipped.
    #[serde(default)]
    pub safeguards: Vec<String>,
    pub source: Option<String>,
    pub coverage: Option<f64>,
    pub overhead: Option<f64>,
    pub windows: Option<u64>,
    /// These two are also null until the process has been probed.
    pub alloc_count: Option<u64>,
    pub alloc_bytes: Option<u64>,
    /// This is also null while the probes are detached.
    pub live_bytes: Option<u64>,
    pub resident_bytes: Option<u64>,
}

impl Process {
    fn new(info: &ProcessInfo, state: &str, reason: Option<&str>) -> Self {
        Self {
            pid: info.pid,
            exe: info.exe.to_string_lossy().into_owned(),
            comm: info.comm.clone(),
            unit: cgroup::unit(&info.cgroup).map(str::to_owned),
            labels: info.labels.clone(),
            state: state.to_owned(),
            reason: reason.map(str::to_owned),
            ..Self::default()
        }
    }

    pub fn of(process @ &ManagedProcess { target, state, overhead, .. }: &ManagedProcess) -> Self {
        let (summary, is_measured) = (&target.summary, target.windows > 0);
        Self {
            safeguards: target.safeguards().iter().map(|it| it.name().to_owned()).collect(),
            source: Some(target.source().name().to_owned()),
            coverage: Some(summary.coverage),
            overhead: Some(overhead),
            windows: Some(target.windows),
            alloc_count: is_measured.then(|| summary.totals.sizes.count()),
            alloc_bytes: is_measured.then_some(summary.totals.sizes.sum),
            live_bytes: (state == ProbeState::Probed).then_some(summary.live_bytes),
            resident_bytes: Some(target.memory.resident),
            ..Self::new(&target.info, state.name(), reason(process).as_deref())
        }
    }
}

fn reason(&ManagedProcess { target, state, rest_cause, .. }: &ManagedProcess) -> Option<String> {
    let (is_unaffordable, cause) = match (state, rest_cause) {
        (ProbeState::Probed, _) => return None,
        (ProbeState::Waiting, _) if target.is_starting() => {
            let reason = "for its start to be over: its allocator is in its executable, whose code a \
                          starting program may copy, and a probe in the copy would kill it";
            return Some(reason.into());
        }
        (ProbeState::Waiting, None) => {
            let reason =
                "for a link: its allocator's file has its fill, or the host's budget is spent";
            return Some(reason.into());
        }
        (_, None) => return Some("between windows, to stay inside the host's budget".into()),
        (_, Some(RestCause::Settled)) => {
            let reason =
                "between windows, which are rare while its profile and its memory do not change";
            return Some(reason.into());
        }
        (_, Some(RestCause::Forks)) => {
            (true, "it forks very often, and probes would slow its forks for good")
        }
        (_, Some(RestCause::Threads)) => {
            (true, "it starts threads very often, and probing would slow that for good")
        }
        (_, Some(RestCause::Switches)) => {
            (true, "it switches context very often, and probing would slow its switches for good")
        }
        (_, Some(RestCause::Traps { is_unaffordable })) => (is_unaffordable, "it allocates often"),
        (_, Some(RestCause::Children { is_unaffordable })) => {
            (is_unaffordable, "it forks, and its children pay for the probes that they inherit")
        }
        (_, Some(RestCause::PerfEvents { is_unaffordable })) => (
            is_unaffordable,
            "it often starts threads, switches or maps code, and probing slows those",
        ),
        (_, Some(RestCause::ShortOfCpu { is_unaffordable })) => (
            is_unaffordable,
            "it mostly waits for a CPU or is throttled, and that time earns nothing",
        ),
    };
    Some(match is_unaffordable {
        true => format!("it cannot be probed inside its budget for now: {cause}"),
        false => format!("between windows, to stay inside its budget: {cause}"),
    })
}

impl Status {
    pub(super) fn new(
        session: &Session,
        discovery: &Discovery,
        budget: f64,
        otlp: Option<otlp::Report>,
    ) -> Self {
        let managed = Vec::from_iter(session.processes().map(|it| Process::of(&it)));
        let skipped = discovery.known.values().filter_map(|known| {
            Some(Process::new(known.info.as_ref()?, SKIPPED, Some(known.refusal.as_deref()?)))
        });
        let skipped = skipped.filter(|process| !managed.iter().any(|it| it.pid == process.pid));
        Self {
            version: 1,
            links: session.link_kind().name().to_owned(),
            budget,
            hit_cost_ns: session.costs().trap_ns.round(),
            otlp,
            processes: managed.iter().cloned().chain(skipped).collect(),
        }
    }

    pub fn write_text(&self, out: &mut dyn Write) -> io::Result<()> {
        let Self { links, budget, hit_cost_ns, .. } = self;
        writeln!(
            out,
            "{links} links, {hit_cost_ns} ns a trap, a budget of {}%",
            (budget * 1e4).round() / 100.0
        )?;
        self.otlp.iter().try_for_each(|report| writeln!(out, "{report}"))?;
        let mut row = |[pid, name, state, coverage, overhead, calls, live, reason]: [&str; 8]| {
            let line = format!(
                "{pid:>8}  {name:<16} {state:<8} {coverage:>8} {overhead:>8} {calls:>14} {live:>10}  {reason}"
            );
            writeln!(out, "{}", line.trim_end())
        };
        row(["PID", "NAME", "STATE", "COVERAGE", "OVERHEAD", "ALLOCATIONS", "LIVE", "WHY"])?;
        let percent =
            |share: Option<f64>| share.map_or("-".into(), |share| format!("{:.2}%", share * 100.0));
        self.processes.iter().try_for_each(|process| {
            let safeguards = process.safeguards.iter().filter_map(|it| Safeguard::from_name(it));
            let why = process.reason.as_deref().into_iter().chain(safeguards.map(|it| it.detail()));
            row([
                &process.pid.to_string(),
                &escaped(&process.comm),
                &process.state,
                &percent(process.coverage),
                &percent(process.overhead),
                &process.alloc_count.map_or("-".into(), number),
                &process.live_bytes.map_or("-".into(), bytes),
                &escaped(&Vec::from_iter(why).join("; ")),
            ])
        })
    }
}
