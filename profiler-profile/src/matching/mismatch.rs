//! The likely reason why a context matches no call.

use profiler_memprof::{Frame, hash};
use rustc_hash::{FxHashMap, FxHashSet};

use super::build::{Build, CallSite};
use super::records::Position;
use super::tally::CauseAndCure;
use crate::snapshot::operators_new;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mismatch {
    NoDebugInfo,
    NoFrames,
    OperatorAsLeaf,
    TailCall,
    NotNew,
    Inlining,
    Columns,
    Lines,
    NoCall,
    Elsewhere,
}

impl Mismatch {
    pub fn cause_and_cure(self) -> CauseAndCure {
        match self {
            Self::NoDebugInfo => (
                "the binary has no debug info for them, or only that of -gmlt",
                "build with -g, or with -gmlt -fdebug-info-for-profiling",
            ),
            Self::NoFrames => (
                "none of their frames had debug info when they were profiled",
                "build with -g, or run `memprofd symbolize` with the debug files",
            ),
            Self::OperatorAsLeaf => (
                "their stacks begin inside operator new",
                "make the profile from the raw file with `memprofd merge`, which removes that frame",
            ),
            Self::TailCall => (
                "operator new is reached by a tail call, whose frame is in no stack",
                "profile a build with -fno-optimize-sibling-calls",
            ),
            Self::NotNew => (
                "they call malloc, or allocate in a library without debug info",
                "clang hints only the `new` that it compiles; for std::string, use -std=c++20",
            ),
            Self::Inlining => (
                "the call is there, but inlined into callers under which they are not listed",
                "`memprofd merge` with a larger --early-inline-depth or --max-depth, or profile this build",
            ),
            Self::Columns => (
                "the call is on its line, but at another column",
                "profile a clang build, and drop -gno-column-info",
            ),
            Self::Lines => (
                "the function calls operator new on other lines, so it was edited",
                "profile again, or compile with -mllvm -memprof-salvage-stale-profile",
            ),
            Self::NoCall => (
                "the function no longer has this call",
                "profile again, with the sources and flags of this build",
            ),
            Self::Elsewhere => (
                "their function is not in the binary",
                "add the library that has it with another --binary",
            ),
        }
    }
}

/// A build's call sites, indexed by each property that a context's leaf may share with them.
pub struct SiteIndex<'a> {
    build: &'a Build,
    by_position: FxHashMap<Position, &'a CallSite>,
    news_by_line: FxHashMap<(u64, u32), &'a CallSite>,
    news_by_function: FxHashMap<u64, &'a CallSite>,
    /// Calls to `operator new` that have no frames to match, by the GUID of their symbol.
    news_without_debug_info: FxHashMap<u64, &'a CallSite>,
    /// The symbols of the functions that end by jumping to `operator new`.
    tail_callers: FxHashSet<&'a str>,
    operators: Vec<u64>,
    lacks_debug_info: bool,
}

impl<'a> SiteIndex<'a> {
    pub fn new(build: &'a Build) -> Self {
        let leaves = || build.sites.iter().filter_map(|site| Some((site.chain.first()?, site)));
        let (news, others) =
            (|| leaves().filter(|it| it.1.is_new), leaves().filter(|it| !it.1.is_new));
        let callers = || {
            let news = build.sites.iter().filter(|site| site.is_new);
            news.filter_map(|site| Some((site.call.caller.as_deref()?, site)))
        };
        Self {
            build,
            lacks_debug_info: !build.sites.is_empty() && leaves().next().is_none(),
            by_position: others.chain(news()).map(|(leaf, site)| (leaf.position(), site)).collect(),
            news_by_line: news()
                .map(|(leaf, site)| ((leaf.guid, leaf.line_offset), site))
                .collect(),
            news_by_function: news().map(|(leaf, site)| (leaf.guid, site)).collect(),
            news_without_debug_info: (callers().filter(|(_, site)| site.chain.is_empty()))
                .map(|(name, site)| (hash::guid(name), site))
                .collect(),
            tail_callers: callers().filter(|it| it.1.call.is_tail_call).map(|it| it.0).collect(),
            operators: operators_new().iter().map(|name| hash::guid(name)).collect(),
        }
    }

    /// The innermost of a context's calls that the build has.
    pub fn innermost(&self, mut frames: impl Iterator<Item = Frame>) -> Option<&'a CallSite> {
        frames.find_map(|frame| self.by_position.get(&frame.position()).copied())
    }

    /// Returns the reason and the closest call site. `frames` are the context's call to the
    /// allocator.
    pub fn mismatch(&self, frames: &[Frame]) -> (Mismatch, Option<&'a CallSite>) {
        let (leaf, real) = (frames[0], frames[frames.len() - 1]);
        let found =
            |mismatch, site: Option<&&'a CallSite>| site.map(|&site| (mismatch, Some(site)));
        if self.operators.contains(&leaf.guid) {
            return (Mismatch::OperatorAsLeaf, None);
        }
        if let Some(&site) = self.by_position.get(&leaf.position()) {
            let mismatch = match site.call.callee.as_deref() {
                _ if site.is_new => Mismatch::Inlining,
                Some(callee) if self.tail_callers.contains(callee) => Mismatch::TailCall,
                _ => Mismatch::NotNew,
            };
            return (mismatch, Some(site));
        }
        let on_its_line = if leaf.column == 0 { Mismatch::Inlining } else { Mismatch::Columns };
        let otherwise = match self.build.functions.contains(&real.guid) {
            _ if self.lacks_debug_info => Mismatch::NoDebugInfo,
            true => Mismatch::NoCall,
            false => Mismatch::Elsewhere,
        };
        found(on_its_line, self.news_by_line.get(&(leaf.guid, leaf.line_offset)))
            .or_else(|| found(Mismatch::Lines, self.news_by_function.get(&leaf.guid)))
            .or_else(|| found(Mismatch::NoDebugInfo, self.news_without_debug_info.get(&real.guid)))
            .unwrap_or((otherwise, None))
    }
}
