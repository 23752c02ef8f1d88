//! The options that every profiling command takes.

use std::path::{Path, PathBuf};
use std::time::Duration;

use profiler_capture::allocators::{AllocatorRegistry, FunctionSpec};
use profiler_capture::probes::LinkKind;
use profiler_capture::{CaptureConfig, session};
use profiler_profile::export::RawVersion;
use profiler_profile::labels::{Label, Labels};
use profiler_profile::snapshot::{ColdRule, MAX_TICK_HZ, WrapperNames};
use profiler_profile::symbolize::DebugSymbols;

use crate::daemon::config::DEFAULT_RUNTIME_DIR;
use crate::{shim, units};

#[derive(clap::Args)]
#[command(next_help_heading = "Tuning")]
pub struct CaptureOptions {
    /// The size of the ring buffer that carries events, rounded up to a power of two [default: 16MiB, or 1MiB for each process that records itself]
    #[arg(long, value_name = "SIZE", value_parser = ring_size)]
    pub ring_size: Option<u32>,
    /// The kind of BPF link that attaches the probes [default: the first one that the kernel supports]
    #[arg(long, value_name = "KIND")]
    links: Option<LinkKind>,
    /// Probe this function too, such as pool_get:size=1 or pool_put:pointer=1; arguments count from 0
    #[arg(long, value_name = "SPEC")]
    allocator: Vec<FunctionSpec>,
    /// Probe each `ret` instruction instead of using return probes; slower, but return addresses stay as they are
    #[arg(long)]
    no_return_probes: bool,
}

impl CaptureOptions {
    pub fn get(&self, debug_dirs: &[PathBuf]) -> session::Options {
        let registry = AllocatorRegistry {
            user_specs: self.allocator.clone(),
            avoids_return_probes: self.no_return_probes,
            debug_symbols: DebugSymbols::new(debug_dirs.to_owned()),
            ..AllocatorRegistry::default()
        };
        session::Options {
            ring_bytes: self.ring_size.unwrap_or(16 << 20),
            links: self.links,
            registry,
            debug_dirs: debug_dirs.to_owned(),
            save_events: std::env::var_os("MEMPROFD_SAVE_EVENTS").map(PathBuf::from),
            labels: Labels::new(),
        }
    }
}

#[derive(clap::Args)]
#[command(next_help_heading = "Accesses")]
pub struct AccessOptions {
    /// How many ticks sample a thread's memory accesses in each second of its CPU time; 0 turns them off [default: 1000]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(..=i64::from(MAX_TICK_HZ)))]
    pub access_hz: Option<u32>,
    #[command(flatten)]
    pub cold: ColdOptions,
}

impl AccessOptions {
    pub fn config(&self) -> CaptureConfig {
        let cold_rule = self.cold.over(ColdRule::default());
        CaptureConfig {
            tick_hz: self.access_hz.unwrap_or(1000),
            cold_rule,
            ..CaptureConfig::default()
        }
    }
}

#[derive(Clone, Copy, clap::Args)]
pub struct ColdOptions {
    /// A cold context's blocks live at least this long on average; the same as LLVM's -memprof-ave-lifetime-cold-threshold [default: 200s]
    #[arg(long, value_name = "TIME", value_parser = units::duration)]
    cold_lifetime: Option<Duration>,
    /// A cold context has fewer accesses per byte per second than this; the same as LLVM's
    /// -memprof-lifetime-access-density-cold-threshold [default: 0.05]
    #[arg(long, value_name = "D", value_parser = units::density)]
    cold_density: Option<f64>,
}

impl ColdOptions {
    /// Returns `rule`, overridden by the options that the user has set.
    pub fn over(self, rule: ColdRule) -> ColdRule {
        rule.with(self.cold_lifetime, self.cold_density)
    }
}

#[derive(clap::Args)]
pub struct OutputOptions {
    /// The directory in which to write a folder for each process
    #[arg(short, long, value_name = "DIR", default_value = "memprofd-out")]
    pub output: PathBuf,
    /// Look for debug files here too
    #[arg(long, value_name = "DIR")]
    pub debug_dir: Vec<PathBuf>,
    /// Add this label to every process; may be repeated
    #[arg(long, value_name = "KEY=VALUE")]
    pub label: Vec<Label>,
    /// The version of the .memprofraw: 3 has no histograms, and 5 needs LLVM 22
    #[arg(long, value_name = "N", default_value = "4", value_parser = raw_version)]
    pub raw_version: RawVersion,
    /// At the end, print a line of JSON about memprofd's own CPU time and memory
    #[arg(long)]
    pub stats: bool,
    #[command(flatten)]
    pub wrappers: WrapperNames,
}

#[derive(clap::Args)]
pub struct DaemonAddress {
    /// Where the daemon has its control socket
    #[arg(long, value_name = "DIR", default_value = DEFAULT_RUNTIME_DIR)]
    pub runtime_dir: PathBuf,
}

#[derive(clap::Args)]
pub struct ShimOptions {
    /// Where to keep the preload library; every user must be able to read it [default: /var/lib/memprofd-shim, or for `record` one of your own if that cannot be written]
    #[arg(long, value_name = "DIR")]
    shim_dir: Option<PathBuf>,
    /// Give sampled blocks pages of their own, whose accessed bits show which contexts are cold
    #[arg(long)]
    pub watch_pages: bool,
}

impl ShimOptions {
    pub fn folder(&self) -> &Path {
        self.shim_dir.as_deref().unwrap_or(shim::SYSTEM_FOLDER.as_ref())
    }

    pub fn library(&self) -> &'static shim::Library {
        if self.watch_pages { &shim::WITH_PAGES } else { &shim::PLAIN }
    }

    pub fn store_for_command(&self) -> anyhow::Result<PathBuf> {
        let library = self.library();
        self.shim_dir.as_deref().map_or_else(|| library.store_anywhere(), |it| library.store(it))
    }
}

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Format {
    Text,
    Json,
}

fn ring_size(text: &str) -> Result<u32, String> {
    match units::size(text)? {
        bytes @ 0x1_0000..=0x4000_0000 => Ok(bytes.next_power_of_two() as u32),
        _ => Err("it must be from 64KiB to 1GiB".into()),
    }
}

pub fn raw_version(text: &str) -> Result<RawVersion, &'static str> {
    text.parse().ok().and_then(RawVersion::from_repr).ok_or("it must be 3, 4 or 5")
}
