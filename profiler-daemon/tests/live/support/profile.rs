//! The output of `memprofd report --format json`. These types are separate from the product's, so
//! that renaming a field fails the tests.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::process::Command;

use serde::Deserialize;

use super::{Ledger, Object, memprofd, nullable, run};

#[derive(Deserialize)]
struct Report {
    version: u32,
    processes: Vec<Profile>,
}

#[derive(Debug, Deserialize)]
pub struct Profile {
    pub pid: u32,
    pub exe: PathBuf,
    pub labels: BTreeMap<String, String>,
    pub exact: bool,
    pub basis: String,
    pub mode: String,
    pub source: String,
    pub windows: u64,
    pub sample_bytes: u64,
    #[serde(deserialize_with = "nullable")]
    pub mapped_bytes: Option<u64>,
    pub live_bytes: u64,
    pub earlier_bytes: u64,
    pub ending: String,
    pub exec_count: u32,
    pub inner_pid: u32,
    pub lost_events: u64,
    pub losses: BTreeMap<String, u64>,
    safeguards: Vec<BTreeMap<String, String>>,
    pub unknown_frees: u64,
    pub failed_allocations: u64,
    pub ticks: BTreeMap<String, u64>,
    #[serde(deserialize_with = "nullable")]
    pub pages: Option<BTreeMap<String, u64>>,
    pub cut_stacks: u64,
    pub contexts: Vec<Context>,
}

#[derive(Debug, Deserialize)]
pub struct Context {
    pub kind: String,
    #[serde(deserialize_with = "nullable")]
    pub error: Option<Margins>,
    #[serde(deserialize_with = "nullable")]
    pub growth: Option<Object>,
    #[serde(deserialize_with = "nullable")]
    pub leak_candidate: Option<Object>,
    pub frames: Vec<Frame>,
    #[serde(rename = "site", deserialize_with = "nullable")]
    pub site_index: Option<usize>,
    #[serde(deserialize_with = "nullable")]
    pub cut: Option<String>,
    pub alloc_count: u64,
    pub alloc_bytes: u64,
    pub live_count: u64,
    pub live_bytes: u64,
    pub censored_count: u64,
    #[serde(deserialize_with = "nullable")]
    pub accesses: Option<u64>,
    #[serde(deserialize_with = "nullable")]
    pub histogram: Option<Vec<u64>>,
    #[serde(deserialize_with = "nullable")]
    pub coarse_histogram: Option<Vec<u64>>,
    pub class: String,
    pub class_reason: String,
    #[serde(deserialize_with = "nullable")]
    pub pages: Option<Pages>,
    #[serde(deserialize_with = "nullable")]
    pub evidence: Option<Evidence>,
}

#[derive(Debug, Deserialize)]
pub struct Margins {
    pub alloc_count: u64,
    pub alloc_bytes: u64,
    #[serde(deserialize_with = "nullable")]
    pub live_bytes: Option<u64>,
}

#[derive(Debug, Deserialize)]
pub struct Evidence {
    pub ticks: u64,
    pub kernel_ticks: u64,
    pub unwatched_blocks: u64,
    pub unseen_s: f64,
}

#[derive(Debug, Deserialize)]
pub struct Pages {
    pub watched_s: f64,
    #[serde(deserialize_with = "nullable")]
    pub blind_spot: Option<String>,
}

#[derive(Debug, Deserialize)]
pub struct Frame {
    #[serde(deserialize_with = "nullable")]
    pub function: Option<String>,
    pub inline: bool,
    #[serde(deserialize_with = "nullable")]
    pub module: Option<String>,
    pub offset: u64,
}

impl Profile {
    pub fn all_under(path: &Path) -> Vec<Self> {
        Self::reported(memprofd().arg("report").arg(path))
    }

    pub fn reported(report: &mut Command) -> Vec<Self> {
        let json = run(report.args(["--format", "json"])).stdout;
        let report: Report = serde_json::from_str(&json).unwrap();
        assert_eq!(report.version, 1);
        report.processes
    }

    pub fn alloc_count(&self) -> u64 {
        self.contexts.iter().map(|context| context.alloc_count).sum()
    }

    /// Returns the kind of each safeguard.
    pub fn safeguards(&self) -> Vec<&str> {
        self.safeguards.iter().map(|it| &*it["kind"]).collect()
    }

    /// Returns the context of a site, and fails unless there is exactly one.
    #[track_caller]
    pub fn context_of(&self, site: &str) -> &Context {
        let found: Vec<_> = self.contexts.iter().filter(|c| c.site() == Some(site)).collect();
        assert_eq!(found.len(), 1, "contexts of {site}: {found:#?}");
        found[0]
    }

    #[track_caller]
    pub fn assert_exact(&self) {
        assert!(self.exact && self.lost_events == 0, "events were lost: {:?}", self.losses);
    }

    #[track_caller]
    pub fn assert_true_to(&self, truth: &Ledger) {
        self.assert_exact();
        let measured = Ledger::measured_in(self);
        assert!(measured == *truth, "measured: {measured:#?}\ntruth: {truth:#?}");
    }

    /// Asserts that each site is the innermost frame. Use it for fixtures whose sites call the
    /// allocator directly.
    #[track_caller]
    pub fn assert_sites_are_leaves(&self) {
        let contexts = Vec::from_iter(self.contexts.iter().filter(|it| !it.is_exception()));
        assert!(contexts.iter().any(|it| it.site().is_some()), "no site in {self:#?}");
        for context in contexts {
            assert_eq!(context.site(), context.frames[0].site(), "{context:#?}");
        }
    }
}

impl Context {
    /// The innermost function that is named `site_*`.
    pub fn site(&self) -> Option<&str> {
        self.frames.iter().find_map(Frame::site)
    }

    pub fn is_exception(&self) -> bool {
        self.functions()[0] == "__cxa_allocate_exception"
    }

    /// Returns the function names, leaf first, with `?` for an unknown name.
    pub fn functions(&self) -> Vec<&str> {
        self.frames.iter().map(|frame| frame.function.as_deref().unwrap_or("?")).collect()
    }
}

impl Frame {
    pub fn is_in(&self, module: &str) -> bool {
        self.module.as_ref().is_some_and(|it| it.contains(module))
    }

    pub fn site(&self) -> Option<&str> {
        let mut identifiers = self.function.as_ref()?.split(['(', ':', '.']);
        identifiers.find(|identifier| identifier.starts_with("site_"))
    }
}
