//! What `memprofd status` shows. Scripts depend on the names.

use std::io::{self, Write};

use serde::{Deserialize, Serialize};

use super::discovery::Discovery;
use profiler_capture::governor::{Governor, Member, State};
use profiler_profile::cgroup;
use profiler_profile::snapshot::{ProcessInfo, Safeguard};
use profiler_profile::terminal::wording::{bytes, escaped, number};

const SKIPPED: &str = "skipped";

#[derive(Debug, Serialize, Deserialize)]
pub struct Status {
    pub version: u32,
    pub links: String,
    pub budget: f64,
    pub hit_cost_ns: f64,
    pub processes: Vec<Process>,
}

/// The numbers are null for a process that is skipped.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Process {
    pub pid: u32,
    pub exe: String,
    pub comm: String,
    pub unit: Option<String>,
    pub state: String,
    pub reason: Option<String>,
    /// The kinds of those that apply to a process that is not skipped.
    #[serde(default)]
    pub safeguards: Vec<String>,
    pub source: Option<String>,
    pub coverage: Option<f64>,
    pub overhead: Option<f64>,
    pub windows: Option<u64>,
    pub alloc_count: Option<u64>,
    pub alloc_bytes: Option<u64>,
    /// Also null while the probes are off.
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
            state: state.to_owned(),
            reason: reason.map(str::to_owned),
            ..Self::default()
        }
    }

    pub fn of_member(member: &Member) -> Self {
        let (state, summary) = (member.state(), member.target.summary());
        let reason = match state {
            State::Probed => None,
            State::Resting => Some("between windows, to stay inside its budget or the host's"),
            State::Waiting if member.is_starting() => Some(
                "for its start to be over: its allocator is in its executable, whose code a \
                 starting program may copy, and a probe in the copy would kill it",
            ),
            State::Waiting => {
                Some("for a link: its allocator's file has its fill, or the host's budget is spent")
            }
        };
        Self {
            safeguards: member.target.safeguards().iter().map(|it| it.name().to_owned()).collect(),
            source: Some(member.target.source().name().to_owned()),
            coverage: Some(summary.coverage),
            overhead: Some(member.overhead()),
            windows: Some(summary.windows),
            alloc_count: Some(summary.totals.sizes.count()),
            alloc_bytes: Some(summary.totals.sizes.sum),
            live_bytes: (state == State::Probed).then_some(summary.live_bytes),
            resident_bytes: Some(member.memory.resident),
            ..Self::new(&member.target.info, state.name(), reason)
        }
    }
}

impl Status {
    pub(super) fn new(governor: &Governor, discovery: &Discovery, budget: f64) -> Self {
        let skipped = discovery.known.values().filter_map(|known| {
            Some(Process::new(known.info.as_ref()?, SKIPPED, Some(known.refusal.as_deref()?)))
        });
        let skipped = skipped.filter(|process| !governor.members().contains_key(&process.pid));
        Self {
            version: 1,
            links: governor.engine.link_kind().name().to_owned(),
            budget,
            hit_cost_ns: governor.costs.trap_ns.round(),
            processes: governor.members().values().map(Process::of_member).chain(skipped).collect(),
        }
    }

    pub fn write_text(&self, out: &mut dyn Write) -> io::Result<()> {
        let Self { links, budget, hit_cost_ns, .. } = self;
        writeln!(
            out,
            "{links} links, {hit_cost_ns} ns a trap, a budget of {}%",
            (budget * 1e4).round() / 100.0
        )?;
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
            let safeguards = process.safeguards.iter().filter_map(|it| Safeguard::named(it));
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
