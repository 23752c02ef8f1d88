//! The contexts whose blocks outlive the windows of a process that grows.

use rustc_hash::FxHashMap;

use super::sites;
use crate::snapshot::{Ending, LeakCandidate, Snapshot, View};
use crate::terminal::wording::{bytes, counted, duration};

pub struct Candidate {
    /// An index into [`View::contexts`].
    pub context: usize,
    pub site: String,
    pub evidence: LeakCandidate,
}

/// In the order of their ranks. One site may leak through many stacks, so the fastest site comes
/// first, and within it the fastest context.
pub fn candidates(view: &View) -> Vec<Candidate> {
    let mut all =
        Vec::from_iter(view.contexts.iter().enumerate().filter_map(|(index, context)| {
            let evidence = *context.stats().leak_candidate.as_deref()?;
            Some(Candidate { context: index, site: sites::name(view, context), evidence })
        }));
    let mut site_rates = FxHashMap::<String, f64>::default();
    for it in &all {
        *site_rates.entry(it.site.clone()).or_default() += it.evidence.bytes_per_second;
    }
    all.sort_by(|a, b| {
        let by_site = site_rates[&b.site].total_cmp(&site_rates[&a.site]).then(a.site.cmp(&b.site));
        by_site.then(b.evidence.bytes_per_second.total_cmp(&a.evidence.bytes_per_second))
    });
    all
}

impl Candidate {
    pub(super) fn rate(&self) -> String {
        let LeakCandidate { survivors, bytes_per_second, age_seconds } = self.evidence;
        let (rate, age) = (bytes(bytes_per_second as u64), duration(age_seconds * 1e6));
        format!("roughly {rate} a second, from {} in {age}", counted(survivors, "survivor"))
    }
}

/// How to turn the evidence into a measure.
pub(super) fn next_step(snapshot: &Snapshot) -> String {
    let is_running =
        snapshot.capture.ending != Ending::Exited && snapshot.capture.ending != Ending::Execed;
    match is_running && snapshot.recordings().len() == 1 {
        true => format!("to measure them: memprofd attach {} --insert", snapshot.process.pid),
        false => "to measure them in a running process: memprofd attach PID --insert".into(),
    }
}
