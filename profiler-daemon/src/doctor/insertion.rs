//! Tells beforehand what `attach --insert` would do with a running process.

use profiler_capture::allocators::AllocatorRegistry;
use profiler_capture::insertion::{Insertion, Refusal, Verdict};

use super::Finding;
use crate::shim::SAMPLER;

const TOPIC: &str = "insertion";

pub fn examine(pid: u32, registry: &AllocatorRegistry) -> Finding {
    match Insertion::plan(pid, SAMPLER, registry) {
        Ok(Verdict::Possible(_)) => {
            Finding::ok(TOPIC, "`attach --insert` can put the sampler into it")
        }
        Ok(Verdict::Present(_)) => {
            Finding::ok(TOPIC, "it has the sampler, so `attach` needs no --insert")
        }
        Ok(Verdict::Needless) => Finding::ok(TOPIC, "it samples its allocations already"),
        Err(error) => {
            let (cause, cure) = match error.downcast_ref::<Refusal>() {
                Some(refusal) => (refusal.to_string(), refusal.instead()),
                None => (format!("{error:#}"), "use `memprofd attach` without --insert"),
            };
            Finding::warning(TOPIC, format!("`attach --insert` would refuse: {cause}"), cure)
        }
    }
}
