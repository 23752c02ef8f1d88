//! The daemon's settings. Flags override the file, which overrides the defaults.

mod file;
#[cfg(test)]
mod tests;
pub mod values;

use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, ensure};
use profiler_capture::allocators::FunctionSpec;
use profiler_capture::{CaptureConfig, HostLimits, Policy};
use profiler_profile::export::otlp::MAX_USER_LABELS;
use profiler_profile::labels::{self, Key, Label, LabelRule, Labels};
use profiler_profile::snapshot::{ColdRule, WrapperNames};
use regex_lite::Regex;

use super::otlp::{self, Compression, Secret};
use super::selection::{Rules, Selection};
use super::store::{MergeUser, MergeUsers, Retention};
use crate::own_labels;
use values::{
    Address, Density, FunctionName, Hertz, Interval, Links, SampleSize, Share, Size, Time, Version,
};

pub const DEFAULT_RUNTIME_DIR: &str = "/run/memprofd";

const OTLP: &str = "OTLP (the OTEL_EXPORTER_OTLP_* variables work too)";

/// The queue for OTLP gets one part in this many of `max_size`.
const OTLP_QUEUE_SHARE: u64 = 8;

/// The settings from one source, either the flags or the file. A key in the file is its flag's name
/// with underscores.
#[derive(Clone, Debug, Default, clap::Args, serde::Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Layer {
    #[arg(skip)]
    #[serde(rename = "version")]
    _version: Option<Version>,
    /// Where to serve metrics [default: 127.0.0.1:9477]
    #[arg(long, value_name = "ADDR")]
    listen: Option<Address>,
    /// Where to store profiles [default: /var/lib/memprofd]
    #[arg(long, value_name = "DIR")]
    state_dir: Option<PathBuf>,
    /// Where to put the control socket [default: /run/memprofd]
    #[arg(long, value_name = "DIR")]
    runtime_dir: Option<PathBuf>,
    /// How often profiles are written [default: 60s]
    #[arg(long, value_name = "TIME")]
    interval: Option<Interval>,
    /// The share of its usable time that a process may lose to profiling [default: 1%]
    #[arg(long, value_name = "PERCENT")]
    budget: Option<Share>,
    /// The share of the host's total CPU time that profiling may use [default: 2%, or twice the budget]
    #[arg(long, value_name = "PERCENT")]
    host_budget: Option<Share>,
    /// How many processes may have probes on the same file at one time [default: 32]
    #[arg(long, value_name = "N")]
    max_links: Option<Links>,
    /// Sample one allocation in about this many bytes [default: only in busy processes]
    #[arg(long, value_name = "SIZE")]
    sample: Option<SampleSize>,
    /// Access samples (ticks) per second of a thread's CPU time; 0 turns them off [default: 100]
    #[arg(long, value_name = "N")]
    access_hz: Option<Hertz>,
    /// The minimum mean lifetime of a cold context [default: 200s]
    #[arg(long, value_name = "TIME")]
    cold_lifetime: Option<Time>,
    /// A cold context has fewer accesses per byte per second than this [default: 0.05]
    #[arg(long, value_name = "D")]
    cold_density: Option<Density>,
    /// Delete the oldest profiles when the state directory exceeds this size [default: 1GiB]
    #[arg(long, value_name = "SIZE")]
    max_size: Option<Size>,
    /// Delete a profile when it has not changed for this long [default: 7days]
    #[arg(long, value_name = "TIME")]
    max_age: Option<Time>,
    /// Whose evidence a build's merged profile takes in: names, uids, `first` or `all` [default: first]
    #[arg(long, value_name = "USER", value_delimiter = ',')]
    #[serde(deserialize_with = "values::list")]
    merge_users: Vec<MergeUser>,
    /// Serve pprof profiles at /debug/pprof/heap
    #[arg(long)]
    pprof: bool,
    /// Look for debug files here too
    #[arg(long, value_name = "DIR", value_parser = values::parsed::<PathBuf>)]
    #[serde(deserialize_with = "values::list")]
    debug_dir: Vec<PathBuf>,
    /// Never show this function as a site, but its caller; a final * matches any rest of a name
    #[arg(long, value_name = "NAME")]
    #[serde(deserialize_with = "values::list")]
    wrapper: Vec<FunctionName>,
    /// Show this function as the site, even though it wraps the allocator
    #[arg(long, value_name = "NAME")]
    #[serde(deserialize_with = "values::list")]
    not_wrapper: Vec<FunctionName>,
    /// Add this label to every process; may be repeated
    #[arg(long, value_name = "KEY=VALUE")]
    #[serde(deserialize_with = "values::pairs")]
    label: Vec<Label>,
    /// Also serve metrics that are grouped by these labels, as memprofd_group_*
    #[arg(long, value_name = "KEY", value_delimiter = ',')]
    #[serde(deserialize_with = "values::list")]
    group_by: Vec<Key>,
    #[arg(skip)]
    #[serde(deserialize_with = "values::list")]
    allocator: Vec<FunctionSpec>,
    /// Send profiles to this receiver of OTLP over HTTP, such as http://localhost:4318
    #[arg(long, value_name = "URL", help_heading = OTLP)]
    otlp_endpoint: Option<Secret>,
    /// Send this header; give a secret in the file or in OTEL_EXPORTER_OTLP_HEADERS, since `ps` shows flags
    #[arg(long, alias = "otlp-header", value_name = "NAME=VALUE", help_heading = OTLP)]
    #[serde(deserialize_with = "values::pairs")]
    otlp_headers: Vec<Secret>,
    /// Trust only the authorities in this PEM file [default: those of the system]
    #[arg(long, value_name = "FILE", help_heading = OTLP)]
    otlp_certificate: Option<PathBuf>,
    /// Show the receiver the certificate in this PEM file
    #[arg(long, value_name = "FILE", help_heading = OTLP)]
    otlp_client_certificate: Option<PathBuf>,
    /// The PEM file with that certificate's key
    #[arg(long, value_name = "FILE", help_heading = OTLP)]
    otlp_client_key: Option<PathBuf>,
    /// How long a first attempt waits for the receiver [default: 10s]
    #[arg(long, value_name = "TIME", help_heading = OTLP)]
    otlp_timeout: Option<Interval>,
    /// How requests are compressed [default: none]
    #[arg(long, value_name = "KIND", help_heading = OTLP)]
    otlp_compression: Option<Compression>,
    #[command(
        flatten,
        next_help_heading = "Selection (a process must match one rule of each kind that is given)"
    )]
    select: Rules,
    #[command(
        flatten,
        next_help_heading = "Exclusion (a process that matches any rule is not profiled)"
    )]
    #[serde(skip)]
    exclude_flags: ExcludeFlags,
    #[arg(skip)]
    exclude: Rules,
}

#[derive(Clone, Debug, Default, clap::Args)]
struct ExcludeFlags {
    #[arg(long, value_name = "REGEX")]
    exclude_comm: Vec<Regex>,
    #[arg(long, value_name = "GLOB")]
    exclude_exe: Vec<glob::Pattern>,
    #[arg(long, value_name = "PATH")]
    exclude_cgroup: Vec<String>,
    #[arg(long, value_name = "NAME")]
    exclude_unit: Vec<String>,
    #[arg(long, value_name = "N", value_parser = values::parsed::<u32>)]
    exclude_uid: Vec<u32>,
    #[arg(long, value_name = "KEY=GLOB")]
    exclude_label: Vec<LabelRule>,
}

#[derive(Clone, Debug)]
pub struct Config {
    pub fixed: Fixed,
    pub interval: Duration,
    pub policy: Policy,
    pub limits: HostLimits,
    pub retention: Retention,
    pub merge_users: MergeUsers,
    pub pprof: bool,
    pub wrappers: WrapperNames,
    pub selection: Selection,
    pub otlp: Option<otlp::Settings>,
    pub otlp_queue_bytes: u64,
}

/// The settings that change only with a restart.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Fixed {
    pub listen: SocketAddr,
    pub state_dir: PathBuf,
    pub runtime_dir: PathBuf,
    pub debug_dirs: Vec<PathBuf>,
    pub allocators: Vec<FunctionSpec>,
    pub labels: Labels,
    pub group_by: Vec<Key>,
}

/// Where the settings come from. These are kept so that a reload can read them again.
pub struct Sources {
    pub file: Option<PathBuf>,
    pub flags: Layer,
}

impl Sources {
    pub fn read(&self) -> Result<Config> {
        let file = self.file.as_deref().map(file::read).transpose()?;
        let config = resolve(self.flags.clone(), file.unwrap_or_default())?;
        config.check_label_keys()?;
        Ok(config)
    }
}

impl Config {
    fn check_label_keys(&self) -> Result<()> {
        let Fixed { labels, group_by, .. } = &self.fixed;
        let rules = self.selection.select.label.iter().chain(&self.selection.exclude.label);
        own_labels::check_keys(rules.map(|it| &it.0).chain(group_by), labels.keys())?;
        let own = labels.keys().filter(|it| !labels::BUILT_IN.contains(&it.as_str())).count();
        ensure!(
            self.otlp.is_none() || own <= MAX_USER_LABELS,
            "there are {own} labels of your own, and OTLP profiles have room for {MAX_USER_LABELS}"
        );
        let mut names = Vec::from(["le", "part", "site"].map(String::from));
        for name in group_by.iter().map(Key::with_underscores) {
            ensure!(
                !names.contains(&name),
                "group_by would give a series the label {name:?} twice"
            );
            names.push(name);
        }
        Ok(())
    }
}

impl Layer {
    fn otlp(&self) -> otlp::Given {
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

fn resolve(flags: Layer, file: Layer) -> Result<Config> {
    let variable = |name: &str| Some(std::env::var_os(name)?.to_string_lossy().into_owned());
    let otlp = otlp::Settings::resolve(flags.otlp(), &variable, file.otlp())?;
    macro_rules! given {
        ($key:ident) => {
            flags.$key.or(file.$key).map(|value| value.0)
        };
    }
    let cold_rule = ColdRule::default().with(given!(cold_lifetime), given!(cold_density));
    let (tick_hz, sample_bytes) = (given!(access_hz).unwrap_or(100), given!(sample).unwrap_or(0));
    let budget = given!(budget).unwrap_or(0.01);
    let ExcludeFlags {
        exclude_comm: comm,
        exclude_exe: exe,
        exclude_cgroup: cgroup,
        exclude_unit: unit,
        exclude_uid: uid,
        exclude_label: label,
    } = flags.exclude_flags;
    let names = |added: Vec<FunctionName>, exempt: Vec<FunctionName>| {
        let [added, exempt] = [added, exempt].map(|all| all.into_iter().map(|it| it.0).collect());
        WrapperNames { added, exempt, ..WrapperNames::default() }
    };
    let mut wrappers = names(file.wrapper, file.not_wrapper);
    wrappers.extend(&names(flags.wrapper, flags.not_wrapper));
    let max_size: u64 = given!(max_size).unwrap_or(1 << 30);
    let otlp_queue_bytes = if otlp.is_some() { max_size / OTLP_QUEUE_SHARE } else { 0 };
    Ok(Config {
        otlp,
        otlp_queue_bytes,
        fixed: Fixed {
            listen: given!(listen).unwrap_or(([127, 0, 0, 1], 9477).into()),
            state_dir: flags.state_dir.or(file.state_dir).unwrap_or("/var/lib/memprofd".into()),
            runtime_dir: flags
                .runtime_dir
                .or(file.runtime_dir)
                .unwrap_or(DEFAULT_RUNTIME_DIR.into()),
            allocators: file.allocator,
            debug_dirs: [flags.debug_dir, file.debug_dir].concat(),
            labels: own_labels::resolve(&flags.label, &file.label),
            group_by: if flags.group_by.is_empty() { file.group_by } else { flags.group_by },
        },
        interval: given!(interval).unwrap_or(Duration::from_secs(60)),
        policy: Policy {
            budget: Some(budget),
            config: CaptureConfig { tick_hz, cold_rule, sample_bytes, ..CaptureConfig::default() },
        },
        limits: HostLimits {
            budget: given!(host_budget).unwrap_or((2.0 * budget).max(0.02)),
            links_per_file: given!(max_links).unwrap_or(32),
        },
        retention: Retention {
            max_bytes: max_size - otlp_queue_bytes,
            max_age: given!(max_age).unwrap_or(Duration::from_hours(7 * 24)),
        },
        merge_users: MergeUsers::new(match flags.merge_users.is_empty() {
            true => &file.merge_users,
            false => &flags.merge_users,
        }),
        pprof: flags.pprof || file.pprof,
        wrappers,
        selection: Selection {
            select: flags.select.over(file.select),
            exclude: Rules { comm, exe, cgroup, unit, uid, label }.and(file.exclude),
        },
    })
}
