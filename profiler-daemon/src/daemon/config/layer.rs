//! The daemon's flags, which are also the keys of its file.

use std::path::PathBuf;

use profiler_capture::allocators::FunctionSpec;
use profiler_profile::labels::{Key, Label, LabelRule};
use regex_lite::Regex;

use super::values::{
    self, Address, Density, FunctionName, Hertz, Interval, Links, SampleSize, Share, Size, Time,
    Version,
};
use crate::daemon::otlp::{self, Compression, Secret};
use crate::daemon::selection::Rules;
use crate::daemon::store::MergeUser;

const OTLP: &str = "OTLP (the OTEL_EXPORTER_OTLP_* variables work too)";

/// The settings from one source, either the flags or the file. A key in the file is its flag's name
/// with underscores.
#[derive(Clone, Debug, Default, clap::Args, serde::Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Layer {
    #[arg(skip)]
    #[serde(rename = "version")]
    pub(super) _version: Option<Version>,
    /// Where to serve metrics [default: 127.0.0.1:9477]
    #[arg(long, value_name = "ADDR")]
    pub(super) listen: Option<Address>,
    /// Where to store profiles [default: /var/lib/memprofd]
    #[arg(long, value_name = "DIR")]
    pub(super) state_dir: Option<PathBuf>,
    /// Where to put the control socket [default: /run/memprofd]
    #[arg(long, value_name = "DIR")]
    pub(super) runtime_dir: Option<PathBuf>,
    /// How often profiles are written [default: 60s]
    #[arg(long, value_name = "TIME")]
    pub(super) interval: Option<Interval>,
    /// The share of its usable time that a process may lose to profiling [default: 1%]
    #[arg(long, value_name = "PERCENT")]
    pub(super) budget: Option<Share>,
    /// The share of the host's total CPU time that profiling may use [default: 2%, or twice the budget]
    #[arg(long, value_name = "PERCENT")]
    pub(super) host_budget: Option<Share>,
    /// How many processes may have probes on the same file at one time [default: 32]
    #[arg(long, value_name = "N")]
    pub(super) max_links: Option<Links>,
    /// Sample one allocation in about this many bytes [default: only in busy processes]
    #[arg(long, value_name = "SIZE")]
    pub(super) sample: Option<SampleSize>,
    /// Access samples (ticks) per second of a thread's CPU time; 0 turns them off [default: 100]
    #[arg(long, value_name = "N")]
    pub(super) access_hz: Option<Hertz>,
    /// The minimum mean lifetime of a cold context [default: 200s]
    #[arg(long, value_name = "TIME")]
    pub(super) cold_lifetime: Option<Time>,
    /// A cold context has fewer accesses per byte per second than this [default: 0.05]
    #[arg(long, value_name = "D")]
    pub(super) cold_density: Option<Density>,
    /// Keep the state directory within this size, by thinning the history and then deleting the oldest profiles [default: 1GiB]
    #[arg(long, value_name = "SIZE")]
    pub(super) max_size: Option<Size>,
    /// Delete a profile when it has not changed for this long [default: 7days]
    #[arg(long, value_name = "TIME")]
    pub(super) max_age: Option<Time>,
    /// Whose evidence a build's merged profile takes in: names, uids, `first` or `all` [default: first]
    #[arg(long, value_name = "USER", value_delimiter = ',')]
    #[serde(deserialize_with = "values::list")]
    pub(super) merge_users: Vec<MergeUser>,
    /// Serve pprof profiles at /debug/pprof/heap and /debug/pprof/allocs
    #[arg(long)]
    pub(super) pprof: bool,
    /// Look for debug files here too
    #[arg(long, value_name = "DIR", value_parser = values::parsed::<PathBuf>)]
    #[serde(deserialize_with = "values::list")]
    pub(super) debug_dir: Vec<PathBuf>,
    /// Never show this function as a site, but its caller; a final * matches any rest of a name
    #[arg(long, value_name = "NAME")]
    #[serde(deserialize_with = "values::list")]
    pub(super) wrapper: Vec<FunctionName>,
    /// Show this function as the site, even though it wraps the allocator
    #[arg(long, value_name = "NAME")]
    #[serde(deserialize_with = "values::list")]
    pub(super) not_wrapper: Vec<FunctionName>,
    /// Add this label to every process; may be repeated
    #[arg(long, value_name = "KEY=VALUE")]
    #[serde(deserialize_with = "values::pairs")]
    pub(super) label: Vec<Label>,
    /// Also serve metrics that are grouped by these labels, as memprofd_group_*
    #[arg(long, value_name = "KEY", value_delimiter = ',')]
    #[serde(deserialize_with = "values::list")]
    pub(super) group_by: Vec<Key>,
    #[arg(skip)]
    #[serde(deserialize_with = "values::list")]
    pub(super) allocator: Vec<FunctionSpec>,
    /// Send profiles to this receiver of OTLP over HTTP, such as http://localhost:4318
    #[arg(long, value_name = "URL", help_heading = OTLP)]
    pub(super) otlp_endpoint: Option<Secret>,
    /// Send this header; give a secret in the file or in OTEL_EXPORTER_OTLP_HEADERS, since `ps` shows flags
    #[arg(long, alias = "otlp-header", value_name = "NAME=VALUE", help_heading = OTLP)]
    #[serde(deserialize_with = "values::pairs")]
    pub(super) otlp_headers: Vec<Secret>,
    /// Trust only the authorities in this PEM file [default: those of the system]
    #[arg(long, value_name = "FILE", help_heading = OTLP)]
    pub(super) otlp_certificate: Option<PathBuf>,
    /// Show the receiver the certificate in this PEM file
    #[arg(long, value_name = "FILE", help_heading = OTLP)]
    pub(super) otlp_client_certificate: Option<PathBuf>,
    /// The PEM file with that certificate's key
    #[arg(long, value_name = "FILE", help_heading = OTLP)]
    pub(super) otlp_client_key: Option<PathBuf>,
    /// How long a first attempt waits for the receiver [default: 10s]
    #[arg(long, value_name = "TIME", help_heading = OTLP)]
    pub(super) otlp_timeout: Option<Interval>,
    /// How requests are compressed [default: none]
    #[arg(long, value_name = "KIND", help_heading = OTLP)]
    pub(super) otlp_compression: Option<Compression>,
    #[command(
        flatten,
        next_help_heading = "Selection (a process must match one rule of each kind that is given)"
    )]
    pub(super) select: Rules,
    #[command(
        flatten,
        next_help_heading = "Exclusion (a process that matches any rule is not profiled)"
    )]
    #[serde(skip)]
    pub(super) exclude_flags: ExcludeFlags,
    #[arg(skip)]
    pub(super) exclude: Rules,
}

#[derive(Clone, Debug, Default, clap::Args)]
pub(super) struct ExcludeFlags {
    #[arg(long, value_name = "REGEX")]
    pub(super) exclude_comm: Vec<Regex>,
    #[arg(long, value_name = "GLOB")]
    pub(super) exclude_exe: Vec<glob::Pattern>,
    #[arg(long, value_name = "PATH")]
    pub(super) exclude_cgroup: Vec<String>,
    #[arg(long, value_name = "NAME")]
    pub(super) exclude_unit: Vec<String>,
    #[arg(long, value_name = "N", value_parser = values::parsed::<u32>)]
    pub(super) exclude_uid: Vec<u32>,
    #[arg(long, value_name = "KEY=GLOB")]
    pub(super) exclude_label: Vec<LabelRule>,
}

impl Layer {
    pub(super) fn otlp(&self) -> otlp::Given {
        otlp::Given {
            endpoint: self.otlp_endpoint.clone().filter(|it| !it.0.is_empty()),
            has_whole_url: false,
            headers: self.otlp_headers.clone(),
            certificate: self.otlp_certificate.clone(),
            client_certificate: self.otlp_client_certificate.clone(),
            client_key: self.otlp_client_key.clone(),
            timeout: self.otlp_timeout.as_ref().map(|it| it.0),
            compression: self.otlp_compression,
        }
    }
}
