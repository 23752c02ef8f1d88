//! What users have stored, and what the docs promise. A fixture of a released format never changes.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use memprofd::daemon::config::Sources;
use serde_json::Value;

fn in_crate(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(path)
}

fn printed(command: &mut Command) -> String {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{output:?}");
    String::from_utf8(output.stdout).unwrap()
}

/// Members may have been added since.
#[track_caller]
fn assert_holds_all_of(now: &Value, then: &Value) {
    match (now, then) {
        (_, Value::Object(then)) => {
            for (name, then) in then {
                assert_holds_all_of(now.get(name).unwrap_or_else(|| panic!("no {name}")), then);
            }
        }
        (Value::Array(now), Value::Array(then)) if now.len() == then.len() => {
            now.iter().zip(then).for_each(|(now, then)| assert_holds_all_of(now, then));
        }
        _ => assert_eq!(now, then),
    }
}

#[test]
fn a_snapshot_of_version_1_gives_the_report_that_it_gave() {
    let stored = in_crate("tests/offline/version-1");
    let mut report = Command::new(env!("CARGO_BIN_EXE_memprofd"));
    let now =
        printed(report.args(["report", "--format", "json"]).arg(stored.join("heap.snapshot")));
    let then = fs::read_to_string(stored.join("report.json")).unwrap();
    assert_holds_all_of(&now.parse().unwrap(), &then.parse().unwrap());
}

#[test]
fn a_configuration_of_version_1_means_what_it_meant() {
    let file = Some(in_crate("tests/offline/version-1/memprofd.toml"));
    let config = Sources { file, flags: Default::default() }.read().unwrap();
    let (fixed, method, kept) = (&config.fixed, config.policy.config, config.retention);
    assert_eq!((fixed.listen.port(), fixed.allocators.len(), fixed.debug_dirs.len()), (9000, 2, 1));
    assert_eq!(
        (&*fixed.state_dir, &*fixed.runtime_dir),
        (Path::new("/srv/state"), Path::new("/run/own"))
    );
    assert_eq!(
        (config.policy.budget, config.limits.budget, config.limits.links_per_file),
        (Some(0.02), 0.05, 8)
    );
    assert_eq!(
        (method.sample_bytes, method.tick_hz, method.cold_rule.lifetime_ms),
        (65536, 50, 60_000)
    );
    assert_eq!(
        (config.interval.as_secs(), kept.max_bytes, kept.max_age.as_secs()),
        (90, 2 << 30, 86400)
    );
    assert!(config.pprof && method.cold_rule.density == 0.5);
    for rules in [config.selection.select, config.selection.exclude] {
        assert_eq!(
            [
                rules.comm.len(),
                rules.exe.len(),
                rules.cgroup.len(),
                rules.unit.len(),
                rules.uid.len()
            ],
            [1; 5]
        );
    }
}

#[test]
fn the_reference_of_the_command_line_is_the_help() {
    let help = printed(Command::new(env!("CARGO_BIN_EXE_memprofd")).arg("manual"));
    let page = fs::read_to_string(in_crate("../docs/commands.md")).unwrap();
    assert!(help == page, "run `cargo run -- manual >docs/commands.md`");
}
