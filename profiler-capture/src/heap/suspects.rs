//! Remembers the leak suspects whose blocks were censored, so that a gap does not erase a leak.
//! It also remembers the contexts that were level, so that a gap does not invent one.

use rustc_hash::FxHashMap;

use profiler_profile::snapshot::Growth;

struct Suspect {
    growth: Growth,
    /// When it was last seen growing.
    seen_ns: u64,
    /// It is dropped once the process has been watched for this long in all.
    expires_ns: u64,
}

/// The live bytes of a context may come back to this multiple of their earlier level.
const LEVEL_MARGIN: f64 = 1.25;

struct Level {
    bytes: u64,
    expires_ns: u64,
}

#[derive(Default)]
pub(super) struct EarlierSuspects {
    by_context: FxHashMap<usize, Suspect>,
    levels: FxHashMap<usize, Level>,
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

    /// Takes each context's live bytes and growth when the live blocks are censored. One that grows
    /// stays a suspect until it has been watched for as long again without being seen to grow.
    pub fn note_censoring(&mut self, ns: u64, contexts: Vec<(usize, u64, Option<Growth>)>) {
        let watched_ns = self.watched_ns(ns);
        let expires_ns = watched_ns.saturating_add(watched_ns - self.watched_ns);
        for (context, bytes, growth) in contexts {
            if self.is_refilling(context, bytes, ns) {
                // Its next refill takes as long as this one would have.
                let lost_ns = watched_ns - self.watched_ns;
                self.levels
                    .entry(context)
                    .and_modify(|it| it.expires_ns = it.expires_ns.saturating_add(lost_ns));
                continue;
            }
            let Some(latest) = growth else {
                self.levels.insert(context, Level { bytes, expires_ns });
                continue;
            };
            let growth =
                self.of(context, self.since_ns).map_or(latest, |it| it.followed_by(latest));
            self.by_context.insert(context, Suspect { growth, seen_ns: ns, expires_ns });
        }
        (self.watched_ns, self.since_ns) = (watched_ns, ns.max(self.since_ns));
    }

    /// New blocks take the place of censored ones, which looks like growth. That ends at the context's
    /// earlier level, and takes no longer than the context was watched before.
    pub fn is_refilling(&self, context: usize, live_bytes: u64, ns: u64) -> bool {
        self.levels.get(&context).is_some_and(|it| {
            self.watched_ns(ns) < it.expires_ns
                && (live_bytes as f64) < LEVEL_MARGIN * it.bytes as f64
        })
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
