//! A real Prometheus that evaluates the shipped rules on leaks, at their real pace.

use std::fs;
use std::time::Instant;

use anyhow::{Result, ensure};
use tempfile::TempDir;

use super::service::Name;
use crate::prometheus::daemon::Daemon;
use crate::prometheus::server::Prometheus;
use crate::workspace::Workspace;

pub struct Alerts {
    prometheus: Prometheus,
    names: Vec<String>,
    start: Instant,
    _folder: TempDir,
}

impl Alerts {
    pub fn watch(workspace: &Workspace, daemon: &Daemon) -> Result<Self> {
        let rules = fs::read_to_string(workspace.root.join("prometheus/alerts.yml"))?;
        let on_leaks = rules.split("- alert: ").skip(1).filter(|it| it.contains("memprofd_leak_"));
        let names = Vec::from_iter(on_leaks.filter_map(|it| it.lines().next().map(str::to_owned)));
        let (folder, start) = (TempDir::with_prefix("memprofd-alerts-")?, Instant::now());
        let prometheus = Prometheus::start(folder.path(), &daemon.address, &rules)?;
        Ok(Self { prometheus, names, start, _folder: folder })
    }

    /// Fails unless an alert on leaks could have fired.
    pub fn ensure_armed(&self) -> Result<()> {
        ensure!(!self.names.is_empty(), "no rule in prometheus/alerts.yml reads a metric of leaks");
        self.prometheus.await_sample("memprofd_build_info").map(drop)
    }

    /// For how many seconds in all an alert on the service has been `pending` or `firing`.
    pub fn seconds(&self, service: Name, state: &str) -> Result<f64> {
        let (names, range) = (self.names.join("|"), self.start.elapsed().as_secs() + 1);
        let labels = format!("alertname=~'{names}', alertstate='{state}', exe=~'.*/{service}'");
        // The rules are evaluated once a second.
        let query = format!("max(count_over_time(ALERTS{{{labels}}}[{range}s]))");
        self.prometheus.query(&query)?.first().map_or(Ok(0.0), |it| it.value())
    }
}
