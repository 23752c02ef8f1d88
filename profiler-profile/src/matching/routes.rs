//! Follows a context through a build's machine code, to the call of `operator new` that it reaches.
//!
//! Inlining and cloning leave many copies of one `new`. From each copy, the search climbs the direct
//! calls that agree with the context's frames. The copy from which it climbs highest is the one.

use std::cmp::Reverse;

use profiler_memprof::Frame;
use rustc_hash::{FxHashMap, FxHashSet};

use super::build::{Build, CallSite};

/// A binary of the build, and the address of a function in it.
type Function = (usize, u64);

/// A function's GUID and a line offset.
type Line = (u64, u32);

/// How many tail calls in a row LLVM looks through: `-memprof-tail-call-search-depth`.
const MAX_TAIL_CALLS: u8 = 5;

pub struct Routes<'a> {
    /// The calls to `operator new`, under each line of their inline chains.
    news: FxHashMap<Line, Vec<&'a CallSite>>,
    /// The direct calls, under their callee and each function of their inline chains.
    calls: FxHashMap<(Function, u64), Vec<&'a CallSite>>,
    /// The tail calls, under their callee.
    jumps: FxHashMap<Function, Vec<&'a CallSite>>,
    /// The columns at which each line has a call.
    columns: FxHashMap<Line, FxHashSet<u32>>,
}

#[derive(Default)]
pub struct Route<'a> {
    /// The calls to `operator new` that the context reaches. Unrolling a loop makes several.
    pub news: Vec<&'a CallSite>,
    /// How many of the context's frames, from the leaf, are joined by inlining and direct calls.
    pub depth: usize,
}

/// A call on the way up from an `operator new`.
#[derive(Clone, Copy)]
struct Step<'a> {
    site: &'a CallSite,
    /// How many of the context's frames are accounted for.
    depth: usize,
    /// How many frames of the code the context lacks. A tail call in the profiled build loses one.
    extra_frames: usize,
    /// Whether the site's real function is such a frame.
    ends_in_extra_frame: bool,
    tail_calls: u8,
}

/// How well a way up explains a context. The greater is the better.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Fit {
    depth: usize,
    is_original: bool,
    extra_frames: Reverse<usize>,
}

impl<'a> Routes<'a> {
    pub fn new(build: &'a Build) -> Self {
        let (news, calls, jumps, columns) = Default::default();
        let mut routes = Self { news, calls, jumps, columns };
        for site in &build.sites {
            let callee = site.call.callee_address.map(|address| (site.binary, address));
            for frame in &site.chain {
                routes.columns.entry(line(frame)).or_default().insert(frame.column);
                match callee {
                    _ if site.is_new => add(routes.news.entry(line(frame)).or_default(), site),
                    Some(to) => add(routes.calls.entry((to, frame.guid)).or_default(), site),
                    None => {}
                }
            }
            if let Some(callee) = callee.filter(|_| site.call.is_tail_call) {
                routes.jumps.entry(callee).or_default().push(site);
            }
        }
        routes
    }

    /// `frames` are a context's, leaf first.
    pub fn follow(&self, frames: &[Frame]) -> Route<'a> {
        let frames = frames.strip_suffix(&[Frame::FOLDED]).unwrap_or(frames);
        let copies = frames.first().and_then(|leaf| self.news.get(&line(leaf)));
        let fits =
            copies.into_iter().flatten().filter_map(|&it| Some((self.climb(it, frames)?, it)));
        let fits = Vec::from_iter(fits);
        let Some(best) = fits.iter().map(|&(fit, _)| fit).max() else { return Route::default() };
        let news = fits.into_iter().filter(|&(fit, _)| fit == best).map(|(_, site)| site);
        Route { news: news.collect(), depth: best.depth }
    }

    /// The best of the ways up from one call to `operator new`.
    fn climb(&self, new: &'a CallSite, frames: &[Frame]) -> Option<Fit> {
        let mut steps = vec![self.step(new, 0, 0, frames)?];
        let (mut best, mut fewest_extra) = (None, FxHashMap::default());
        while let Some(step) = steps.pop() {
            let Step { site, depth, extra_frames, tail_calls, .. } = step;
            let is_original = !site.is_in_clone();
            // A way up may end early at a call through a pointer or from another binary. Such a call
            // enters the function that the context names, and never a clone of it.
            if depth == frames.len() || (is_original && !step.ends_in_extra_frame) {
                best =
                    best.max(Some(Fit { depth, is_original, extra_frames: Reverse(extra_frames) }));
            }
            let Some(caller) = frames.get(depth) else { continue };
            let function = (site.binary, site.call.caller_address);
            let fewest = fewest_extra.entry((function, depth)).or_insert(usize::MAX);
            if extra_frames >= *fewest {
                continue;
            }
            *fewest = extra_frames;

            let calls = self.calls.get(&(function, caller.guid)).into_iter().flatten();
            steps.extend(calls.filter_map(|call| self.step(call, depth, extra_frames, frames)));
            let jumps = self.jumps.get(&function).filter(|_| tail_calls < MAX_TAIL_CALLS);
            steps.extend(jumps.into_iter().flatten().map(|&site| Step {
                site,
                depth,
                extra_frames: extra_frames + site.chain.len().max(1),
                ends_in_extra_frame: true,
                tail_calls: tail_calls + 1,
            }));
        }
        best
    }

    /// Lays a site's inline chain over the context's frames from `start`. One at least must agree.
    fn step(
        &self,
        site: &'a CallSite,
        start: usize,
        extra_frames: usize,
        frames: &[Frame],
    ) -> Option<Step<'a>> {
        let mut step =
            Step { site, depth: start, extra_frames, ends_in_extra_frame: false, tail_calls: 0 };
        for built in &site.chain {
            let agrees = frames.get(step.depth).is_some_and(|profiled| {
                is_same_call(profiled, built)
                    || (step.depth > 0 && self.may_have_moved(profiled, built))
            });
            step.depth += usize::from(agrees);
            step.extra_frames += usize::from(!agrees);
            step.ends_in_extra_frame = !agrees;
        }
        (step.depth > start).then_some(step)
    }

    /// After an edit, a call that is no longer in its place may be any call of the same function.
    fn may_have_moved(&self, profiled: &Frame, built: &Frame) -> bool {
        let has_it = |all: &FxHashSet<u32>| profiled.column == 0 || all.contains(&profiled.column);
        profiled.guid == built.guid && !self.columns.get(&line(profiled)).is_some_and(has_it)
    }
}

/// A profile of a g++ build has no columns.
fn is_same_call(profiled: &Frame, built: &Frame) -> bool {
    line(profiled) == line(built) && (profiled.column == 0 || profiled.column == built.column)
}

fn line(frame: &Frame) -> Line {
    (frame.guid, frame.line_offset)
}

/// An inline chain may name a function twice.
fn add<'a>(sites: &mut Vec<&'a CallSite>, site: &'a CallSite) {
    if !sites.last().is_some_and(|&last| std::ptr::eq(last, site)) {
        sites.push(site);
    }
}
