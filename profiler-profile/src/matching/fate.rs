//! Decides whether a cold context gets the cold hint, and why not.

use profiler_memprof::Frame;
use profiler_memprof::class::Class;

use super::build::CallSite;
use super::hints::ColdHint;
use super::mismatch::{Mismatch, SiteIndex};
use super::records::{Position, RecordIndex, leaf_call};
use super::routes::Route;
use super::tally::CauseAndCure;

pub enum Fate {
    Hinted,
    /// Another build, or a change to the source, would give it the hint.
    Missed(CauseAndCure),
    /// Its allocation is no `new` that clang compiles for this build.
    Unhintable(CauseAndCure),
}

const INVOKE: CauseAndCure = (
    "the `new` is in a scope with a destructor, a `try` or `noexcept`, where LLVM passes no hint",
    "move the `new` into a noinline function of its own; if it was inlined, compiling with -mllvm \
     -optimize-hot-cold-new -mllvm -memprof-ambiguous-attributes=false may do",
);
const NOT_CLONED: CauseAndCure = (
    "they share their `new` with contexts that are not cold, and no clone separates them",
    "use LLVM 22 with the same thresholds, and link with -enable-memprof-context-disambiguation; or \
     compile with -mllvm -memprof-matching-cold-threshold=PERCENT",
);
const INSEPARABLE: CauseAndCure = (
    "they share their `new` with contexts that are not cold, and no chain of direct calls tells them \
     apart",
    "compile with -mllvm -memprof-matching-cold-threshold=PERCENT, which hints a `new` whose bytes \
     are mostly cold",
);
const OTHER_CLASS: CauseAndCure = (
    "their `new` passes a hint that is not cold",
    "give clang the same profile and the same thresholds",
);
const OTHER_VALUE: CauseAndCure = (
    "their `new` passes another cold hint than --cold-hint-value",
    "give that value to LLVM as -cold-new-hint-value, wherever it has -optimize-hot-cold-new",
);
const NO_HINT: CauseAndCure = (
    "their `new` passes no hint",
    "compile its file with -fmemory-profile-use and the same thresholds; a direct call of \
     ::operator new also needs -optimize-nobuiltin-hot-cold-new-new",
);
const IN_LIBRARY: CauseAndCure = (
    "they allocate inside a shared library",
    "if you rebuild that library, add it with another --binary",
);
const BY_GCC: CauseAndCure = (
    "their `new` was compiled by g++, as in a static libstdc++",
    "if the code is yours, compile it with clang",
);

pub struct Judge<'a> {
    pub sites: &'a SiteIndex<'a>,
    /// False if the build has no hints, so that the fates are predictions.
    pub is_rebuilt: bool,
    pub cold_hint: ColdHint,
    pub not_cold: NotCold,
}

/// The stacks of the contexts that are not cold, sorted.
pub struct NotCold(Vec<Vec<Position>>);

impl NotCold {
    pub fn new(index: &RecordIndex) -> Self {
        let contexts = index.profile.contexts();
        let not_cold = contexts.filter(|it| index.thresholds.classify(it.mib) != Class::Cold);
        let mut stacks: Vec<Vec<_>> =
            not_cold.map(|context| context.frames().map(|it| it.position()).collect()).collect();
        stacks.sort();
        Self(stacks)
    }

    /// The most frames, from the leaf, that a context has in common with one of these.
    fn shared_frames(&self, frames: &[Frame]) -> usize {
        let stack = Vec::from_iter(frames.iter().map(Frame::position));
        let after = self.0.partition_point(|other| *other < stack);
        let neighbours = self.0[after.saturating_sub(1)..].iter().take(2);
        let shared = |other: &Vec<_>| other.iter().zip(&stack).take_while(|(a, b)| a == b).count();
        neighbours.map(shared).max().unwrap_or(0)
    }
}

impl<'a> Judge<'a> {
    /// The fate of a cold context, and the call that shows it.
    pub fn fate(
        &self,
        frames: &[Frame],
        route: &Route<'a>,
        is_matched: bool,
    ) -> (Fate, Option<&'a CallSite>) {
        if route.news.is_empty() || !(self.is_rebuilt || is_matched) {
            return self.without_a_call(frames);
        }
        let shared = self.not_cold.shared_frames(frames);
        // LLVM clones the functions up to the first caller that only cold contexts have.
        let is_separable = shared < route.depth;
        let fate_at = |site: &CallSite| match site.call.hint {
            _ if self.cold_hint.is_passed_by(site) => Fate::Hinted,
            _ if self.is_rebuilt && is_by_gcc(site) => Fate::Unhintable(BY_GCC),
            Some(hint) if ColdHint::BelowNotCold.includes(hint) => Fate::Missed(OTHER_VALUE),
            _ if site.call.has_landing_pad && !site.call.takes_hint() => Fate::Missed(INVOKE),
            _ if !is_separable => Fate::Missed(INSEPARABLE),
            _ if !self.is_rebuilt => Fate::Hinted,
            _ if shared > 0 => Fate::Missed(NOT_CLONED),
            _ if site.call.takes_hint() => Fate::Missed(OTHER_CLASS),
            _ => Fate::Missed(NO_HINT),
        };
        // The profile does not say how the bytes divide among copies, so all must pass the hint.
        let mut fates = route.news.iter().map(|&site| (fate_at(site), Some(site)));
        fates.find(|(fate, _)| !matches!(fate, Fate::Hinted)).unwrap_or((Fate::Hinted, None))
    }

    fn without_a_call(&self, frames: &[Frame]) -> (Fate, Option<&'a CallSite>) {
        let leaf = Vec::from_iter(leaf_call(frames.iter().copied()));
        let (mismatch, site) = self.sites.mismatch(&leaf);
        let is_import = |it: &&CallSite| {
            !it.is_new && it.call.callee.is_some() && it.call.callee_address.is_none()
        };
        // A function that is missing may also have been renamed, and then its hint is lost.
        if mismatch == Mismatch::Elsewhere
            && let Some(call) = self.sites.innermost(frames.iter().copied()).filter(is_import)
        {
            return (Fate::Unhintable(IN_LIBRARY), Some(call));
        }
        match mismatch {
            Mismatch::NotNew => (Fate::Unhintable(mismatch.cause_and_cure()), site),
            _ => (Fate::Missed(mismatch.cause_and_cure()), site),
        }
    }
}

fn is_by_gcc(site: &CallSite) -> bool {
    site.call.frames.iter().flat_map(|frame| &frame.source).any(|at| at.from_gcc)
}
