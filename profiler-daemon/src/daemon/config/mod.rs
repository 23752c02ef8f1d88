//! The daemon's settings. Flags override the file, which overrides the defaults.

mod file;
mod layer;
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
use profiler_profile::labels::{self, Key, Labels};
use profiler_profile::snapshot::{ColdRule, WrapperNames};

use super::otlp;
use super::selection::{Rules, Selection};
use super::store::{MergeUsers, Retention};
use crate::own_labels;
use layer::ExcludeFlags;
pub use layer::Layer;
use values::FunctionName;

pub const DEFAULT_RUNTIME_DIR: &str = "/run/memprofd";

/// The queue for OTLP gets one part in this many of `max_size`.
const OTLP_QUEUE_SHARE: u64 = 8;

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
