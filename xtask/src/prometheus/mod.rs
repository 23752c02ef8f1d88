//! Tests the metrics, alerts and dashboard against a real Prometheus that scrapes a real leak.

pub mod background;
pub mod daemon;
pub mod server;
mod shipped;

use std::fs::{self, File};
use std::net::TcpListener;
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Result, ensure};
use tempfile::TempDir;

use self::background::{Background, eventually};
use self::daemon::{Daemon, Reach};
use self::server::Prometheus;
use crate::command::CommandExt;
use crate::fixtures;
use crate::vm::binary::Binary;
use crate::workspace::Workspace;

const LEAK_BYTES: u32 = 512 << 10;
const LEAK_PERIOD_MS: u32 = 100;

type Check = fn(&Setup) -> Result<()>;

const CHECKS: [(&str, Check); 8] = [
    ("promtool passes the rules and their unit tests", rules_pass_promtool),
    ("a query shows the leak's rate", query_shows_rate),
    ("a query shows the leak's site", query_shows_site),
    ("the growing-heap alert fires, and no other", alert_fires),
    ("a busy process's leak raises the candidate alert", candidate_alerts),
    ("promtool passes the metrics", metrics_pass_promtool),
    ("the rules and the dashboard name only metrics that exist", named_metrics_exist),
    ("every query of the dashboard has a result", dashboard_has_data),
];

struct Setup {
    shipped: PathBuf,
    leak_program: PathBuf,
    prometheus: Prometheus,
    daemon: Daemon,
    _leaks: [Background; 2],
    _receiver: TcpListener,
    scratch: TempDir,
}

pub fn run(workspace: &Workspace, binary: &Binary) -> Result<()> {
    // SAFETY: geteuid takes nothing and cannot fail.
    ensure!(unsafe { libc::geteuid() } == 0, "the daemon loads BPF programs, so run this as root");
    let setup = Setup::start(workspace, binary)?;
    let mut failures = 0;
    for (name, check) in CHECKS {
        match check(&setup) {
            Ok(()) => println!("{name}: ok"),
            Err(error) => {
                println!("{name}: FAILED\n    {error:#}");
                failures += 1;
            }
        }
    }
    ensure!(
        failures == 0,
        "{failures} failed. The daemon said:\n{}",
        setup.daemon.process.output()?
    );
    setup.daemon.process.stop()
}

impl Setup {
    fn start(workspace: &Workspace, binary: &Binary) -> Result<Self> {
        let shipped = workspace.root.join("prometheus");
        let scratch = TempDir::with_prefix("memprofd-prometheus-")?;
        let leak_program = scratch.path().canonicalize()?.join("leak");
        fixtures::compile("gcc", "leak.c", &leak_program).run()?;

        let busy_program = scratch.path().join("busy_leak");
        fixtures::compile("gcc", "busy_leak.c", &busy_program).run()?;

        let reach = Reach::Folder(scratch.path());
        // It never answers. With an endpoint, the daemon has all of its metrics.
        let receiver = TcpListener::bind("127.0.0.1:0")?;
        let flags =
            ["--interval", "2s", "--otlp-endpoint", &format!("http://{}", receiver.local_addr()?)];
        let daemon = Daemon::start(&binary.path(workspace)?, reach, &flags)?;
        let rules = shipped::hastened(&fs::read_to_string(shipped.join("alerts.yml"))?)?;
        let prometheus = Prometheus::start(scratch.path(), &daemon.address, &rules)?;
        let mut leak = Command::new(&leak_program);
        leak.args([LEAK_BYTES, LEAK_PERIOD_MS].map(|number| number.to_string()));
        let leak = Background::start(&mut leak, &scratch.path().join("leak.log"))?;
        let mut busy = Command::new(busy_program);
        let busy = Background::start(busy.arg("leak"), &scratch.path().join("busy_leak.log"))?;
        Ok(Self {
            shipped,
            leak_program,
            prometheus,
            daemon,
            _leaks: [leak, busy],
            _receiver: receiver,
            scratch,
        })
    }

    fn read(&self, file: &str) -> Result<String> {
        Ok(fs::read_to_string(self.shipped.join(file))?)
    }

    fn leak_label(&self) -> String {
        format!("exe={:?}", self.leak_program)
    }
}

fn rules_pass_promtool(setup: &Setup) -> Result<()> {
    for words in [["check", "rules", "alerts.yml"], ["test", "rules", "alerts.test.yml"]] {
        Command::new("promtool").current_dir(&setup.shipped).args(words).capture()?;
    }
    Ok(())
}

fn query_shows_rate(setup: &Setup) -> Result<()> {
    let truth = f64::from(LEAK_BYTES) * 1000.0 / f64::from(LEAK_PERIOD_MS);
    let series = format!("memprofd_live_bytes{{{}}}", setup.leak_label());
    let query = format!("deriv({series}[10s]) and {series} offset 10s");
    setup.prometheus.await_sample(&query)?;
    eventually(|| {
        let rate = setup.prometheus.await_sample(&query)?.value()?;
        ensure!(
            (rate / truth - 1.0).abs() < 0.2,
            "{rate:.0} bytes a second, for a leak of {truth:.0}"
        );
        Ok(())
    })
}

fn query_shows_site(setup: &Setup) -> Result<()> {
    let query =
        format!("topk(1, memprofd_site_live_bytes{{{}}} > {LEAK_BYTES})", setup.leak_label());
    let top = setup.prometheus.await_sample(&query)?;
    ensure!(top.labels.get("site").is_some_and(|site| site.contains("site_leak")), "{top:?}");
    Ok(())
}

fn alert_fires(setup: &Setup) -> Result<()> {
    let growing = r#"alertname="MemprofdHeapGrowing", alertstate="firing""#;
    setup.prometheus.await_sample(&format!("ALERTS{{{growing}, {}}}", setup.leak_label()))?;
    // The other alerts take minutes to fire, but would be pending by now.
    let others = setup.prometheus.query(
        r#"ALERTS{alertname!~"MemprofdHeapGrowing|MemprofdLeakCandidate|MemprofdLeakSuspect"}"#,
    )?;
    ensure!(others.is_empty(), "{others:?}");
    Ok(())
}

fn candidate_alerts(setup: &Setup) -> Result<()> {
    let query = r#"ALERTS{alertname="MemprofdLeakCandidate"}"#;
    setup.prometheus.await_sample(query)?;
    for alert in setup.prometheus.query(query)? {
        ensure!(alert.labels.get("site").is_some_and(|it| it.contains("site_item")), "{alert:?}");
    }
    Ok(())
}

fn metrics_pass_promtool(setup: &Setup) -> Result<()> {
    let scraped = setup.scratch.path().join("metrics.txt");
    fs::write(&scraped, setup.daemon.scrape()?)?;
    Command::new("promtool").args(["check", "metrics"]).stdin(File::open(scraped)?).capture()?;
    Ok(())
}

fn named_metrics_exist(setup: &Setup) -> Result<()> {
    let texts = setup.read("alerts.yml")? + &setup.read("dashboard.json")?;
    let mut missing = Vec::new();
    for name in shipped::metric_names(&texts) {
        if setup.prometheus.query(name)?.is_empty() {
            missing.push(name);
        }
    }
    ensure!(missing.is_empty(), "no series of {}", missing.join(", "));
    Ok(())
}

fn dashboard_has_data(setup: &Setup) -> Result<()> {
    for query in shipped::dashboard_queries(&setup.read("dashboard.json")?)? {
        setup.prometheus.await_sample(&query)?;
    }
    Ok(())
}
