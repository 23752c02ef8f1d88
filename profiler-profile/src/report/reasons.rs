//! Says why a context has its class, and for `unknown` what would settle it.

use crate::snapshot::{BlindSpot, Capture, ContextStats, MAX_TOUCHED_SHARE, MIN_SAMPLES, Reason};
use crate::terminal::wording::{counted, duration};

const MORE_RUNS: &str = "only the evidence of more runs, merged, would settle it";

pub fn explain(reason: Reason, stats: &ContextStats, capture: &Capture) -> String {
    let pages = stats.pages.as_deref().copied().unwrap_or_default();
    let (time, share) = (
        |seconds: f64| duration(seconds * 1e6),
        |it: f64| format!("{:.1}%", (it * 1000.0).ceil() / 10.0),
    );
    match reason {
        Reason::Imported(_) => "by LLVM's rule".to_owned(),
        Reason::Untouched(bound) => format!(
            "the pages of {} were touched in at most {} of {}",
            counted(pages.blocks, "block"),
            share(bound),
            time(pages.watched_s)
        ),
        Reason::FewAccesses(bound) => format!("at most {bound:.4} accesses per byte per second"),
        Reason::ShortLived => {
            format!("its mean life is under {}", time(capture.cold_rule.lifetime_ms as f64 / 1e3))
        }
        Reason::PartlyBrief => "too many of its blocks live for less than a second".to_owned(),
        Reason::ManyAccesses => "ticks have found too many accesses".to_owned(),
        Reason::Touched if pages.touched_share() >= MAX_TOUCHED_SHARE => {
            format!("its pages were touched in {} of the time", share(pages.touched_share()))
        }
        Reason::Touched => format!("the pages of {} of its blocks were in constant use", share(pages.busy_share())),
        Reason::TouchedOnce => "its pages were in use in one of the merged profiles".to_owned(),
        Reason::NotMeasured if capture.pages.is_some() => {
            match capture.safeguards.iter().find(|it| it.stops_page_evidence()) {
                Some(it) => format!("its pages were not watched; a run without the safeguard {} would settle it", it.name()),
                None => "none of its blocks was placed; an exact profile with a high --access-hz would settle it".to_owned(),
            }
        }
        Reason::NotMeasured if capture.ticks.hz > 0 => {
            "its blocks are older than the profile; --watch-pages would settle it".to_owned()
        }
        Reason::NotMeasured => "--access-hz or --watch-pages would measure it".to_owned(),
        Reason::Unwatched => "ticks have not watched all of its blocks from their start to their end; `record` would settle it".to_owned(),
        Reason::SystemCalls => {
            "it is passed to system calls, so only --watch-pages would settle it".to_owned()
        }
        Reason::TooFewTicks { seconds, hz } => {
            let is_long = seconds.is_some_and(|it| it * 1e3 > capture.cold_rule.lifetime_ms as f64);
            let or_pages = if is_long && capture.pages.is_none() { ", or sooner with --watch-pages" } else { "" };
            let wait =
                seconds.map(|it| format!("cold after {} more without a tick in it", time(it)));
            match (wait, hz) {
                (Some(wait), Some(hz)) => format!("{wait}, or with --access-hz {hz}{or_pages}"),
                (Some(wait), None) => format!("{wait}{or_pages}"),
                (None, Some(hz)) => format!("--access-hz {hz} would settle it"),
                (None, None) => MORE_RUNS.to_owned(),
            }
        }
        Reason::Blind(spot) => blind_spot(spot).to_owned(),
        Reason::TooFewSamples => format!(
            "its placed blocks make only {} of {MIN_SAMPLES} samples; more processes, merged, or a smaller --sample would settle it",
            pages.samples.floor()
        ),
        Reason::TooFewReadings { seconds: Some(seconds) } => {
            format!("cold after {} more without a touch of its pages", time(seconds))
        }
        Reason::TooFewReadings { seconds: None } => {
            "its blocks were not watched for long enough; a longer run would settle it".to_owned()
        }
    }
}

fn blind_spot(spot: BlindSpot) -> &'static str {
    match spot {
        BlindSpot::NotCleared => {
            "the accessed bits of its pages could not be cleared; an exact profile with a high --access-hz would settle it"
        }
        BlindSpot::Unwritten => {
            "some of its pages were read and never written, and have no accessed bit; filling the blocks would settle it"
        }
        BlindSpot::ClearedByOther => {
            "something else clears the accessed bits, such as madvise, clear_refs or reclaim; a run without that would settle it"
        }
        BlindSpot::NotPlaced => {
            "some of its blocks were past a cap or could not be placed; an exact profile with a high --access-hz would settle it"
        }
        BlindSpot::Swapped => "its pages were swapped out; a run with more memory would settle it",
        BlindSpot::Forked => {
            "a forked child could read its pages unseen; a run without forks would settle it"
        }
        BlindSpot::Locked => {
            "its pages are locked, so their accessed bits cannot be cleared; a run without mlock would settle it"
        }
    }
}
