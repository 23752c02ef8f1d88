//! A real Prometheus server on loopback, which scrapes one target each second.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use serde::Deserialize;
use serde_json::json;

use super::background::{Background, eventually};
use crate::command::CommandExt;

pub struct Prometheus {
    url: String,
    _process: Background,
}

#[derive(Debug, Deserialize)]
pub struct Sample {
    #[serde(rename = "metric")]
    pub labels: BTreeMap<String, String>,
    #[serde(rename = "value")]
    time_and_value: (f64, String),
}

impl Sample {
    pub fn value(&self) -> Result<f64> {
        Ok(self.time_and_value.1.parse()?)
    }
}

impl Prometheus {
    pub fn start(folder: &Path, target: &str, rules: &str) -> Result<Self> {
        let config = json!({
            "global": { "scrape_interval": "1s", "evaluation_interval": "1s" },
            "rule_files": ["rules.yml"],
            "scrape_configs": [{ "job_name": "memprofd", "static_configs": [{ "targets": [target] }] }],
        });
        fs::write(folder.join("prometheus.yml"), config.to_string())?;
        fs::write(folder.join("rules.yml"), rules)?;

        let mut command = Command::new("prometheus");
        command
            .current_dir(folder)
            .args(["--config.file=prometheus.yml", "--storage.tsdb.path=data"]);
        command.arg("--web.listen-address=127.0.0.1:0");
        let mut process = Background::start(&mut command, &folder.join("prometheus.log"))?;
        let address = process.await_line(r#"msg="Listening on" address="#).context("prometheus")?;
        process.await_line("Server is ready").context("prometheus")?;
        Ok(Self { url: format!("http://{address}"), _process: process })
    }

    pub fn query(&self, promql: &str) -> Result<Vec<Sample>> {
        let mut promtool = Command::new("promtool");
        promtool.args(["query", "instant", "--format=json", &self.url, promql]);
        Ok(serde_json::from_str(&promtool.capture()?.stdout)?)
    }

    /// Waits until a query has a result, and returns its first sample.
    pub fn await_sample(&self, promql: &str) -> Result<Sample> {
        // A query that does not parse fails at once.
        self.query(promql)?;
        eventually(|| {
            let mut samples = self.query(promql)?;
            ensure!(!samples.is_empty(), "`{promql}` has no result");
            Ok(samples.remove(0))
        })
    }
}
