//! Remembers the leak suspects whose blocks were censored, so that a gap does not erase a leak.

use rustc_hash::FxHashMap;

use profiler_profile::snapshot::Growth;

struct Suspect {
    growth: Growth,
    /// When it was last seen growing.
    seen_ns: u64,
    /// It is dropped once the process has been watched for this long in all.
    expires_ns: u64,
}

#[derive(Default)]
pub(super) struct EarlierSuspects {
    by_context: FxHashMap<usize, Suspect>,
    /// For how long the process was watched before `since_ns`.
    watched_ns: u64,
    /// The time of the latest censoring, or the start of the window.
    since_ns: u64,
    is_in_gap: bool,
}

impl EarlierSuspects {
    fn watched_ns(&self, ns: u64) -> u64 {
        self.watched_ns + if self.is_in_gap { 0 } else { ns.saturating_sub(self.since_ns) }
    }

    /// Takes the contexts that are growing when the live blocks are censored. Each stays a suspect
    /// until it has been watched for as long again without being seen to grow.
    pub fn note_censoring(&mut self, ns: u64, growing: impl Iterator<Item = (usize, Growth)>) {
        let watched_ns = self.watched_ns(ns);
        for (context, latest) in growing {
            let growth =
                self.of(context, self.since_ns).map_or(latest, |it| it.followed_by(latest));
            let expires_ns = watched_ns.saturating_add(watched_ns - self.watched_ns);
            self.by_context.insert(context, Suspect { growth, seen_ns: ns, expires_ns });
        }
        (self.watched_ns, self.since_ns) = (watched_ns, ns.max(self.since_ns));
    }

    pub fn begin_gap(&mut self) {
        self.is_in_gap = true;
    }

    pub fn end_gap(&mut self, ns: u64) {
        (self.is_in_gap, self.since_ns) = (false, ns);
    }

    pub fn of(&self, context: usize, ns: u64) -> Option<Growth> {
        let suspect = self.by_context.get(&context)?;
        let unconfirmed_seconds = ns.saturating_sub(suspect.seen_ns) as f64 * 1e-9;
        (self.watched_ns(ns) < suspect.expires_ns)
            .then_some(Growth { unconfirmed_seconds, ..suspect.growth })
    }
}
