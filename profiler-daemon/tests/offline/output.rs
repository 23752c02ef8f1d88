//! How commands deliver their output: in bounded memory, in part, and with a last newline.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use profiler_profile::snapshot::Snapshot;
use serde_json::{Value, json};

use crate::profile_dir::{ProfileDir, assert_has};
use crate::synthetic;

fn leaves(parent: &Value) -> Vec<&str> {
    let contexts = parent["contexts"].as_array().unwrap();
    contexts.iter().map(|context| context["frames"][0]["function"].as_str().unwrap()).collect()
}

#[test]
fn a_limit_lists_the_top_contexts_and_changes_nothing_else() {
    let mut snapshot = synthetic::service_with_candidates(41);
    snapshot.mappings = vec![
        synthetic::context(&[2, 0], 9, 4096),
        synthetic::context(&[4, 0], 2, 8192),
        synthetic::context(&[7, 0], 1, 16_384),
    ];
    let dir = ProfileDir::of(&[("a", &snapshot)]);
    for (sort, wanted) in [
        ("allocated", ["copy", "burst", "archive", "burst"]),
        ("live", ["remember", "archive", "scratch", "burst"]),
        ("mapped", ["copy", "burst", "scratch", "burst"]),
    ] {
        let mut all = dir.json(&format!("report . --sort {sort}"))["processes"][0].take();
        let top = dir.json(&format!("report . --sort {sort} -n 2"))["processes"][0].take();
        assert_eq!(leaves(&top), wanted);
        assert_eq!(all["omitted_contexts"], 0);
        all["contexts"] = json!([0, 1, 7, 8].map(|index| all["contexts"][index].take()));
        all["omitted_contexts"] = json!(6);
        assert_eq!(top, all, "totals and the ranks of candidates are those of the whole");
    }
}

#[test]
fn a_limit_lists_the_largest_changes_in_either_direction() {
    let (old, mut new) = (synthetic::service(41), synthetic::service(42));
    new.contexts[1].stats.live_bytes += 2 << 20;
    new.contexts[3].stats.live_bytes += 1 << 20;
    new.contexts.remove(0);
    let dir = ProfileDir::of(&[("old/a", &old), ("new/a", &new)]);
    let [all, top] = ["diff old new", "diff old new -n 2"].map(|command| dir.json(command));
    assert_eq!(leaves(&all), ["remember", "copy", "archive"]);
    assert_eq!(leaves(&top), ["remember", "archive"]);
    assert_eq!([&all["omitted_contexts"], &top["omitted_contexts"]], [0, 1]);
    assert_eq!([&top["growth"], &top["new"]], [&all["growth"], &all["new"]]);
}

#[test]
fn a_diff_gives_the_duration_of_each_side() {
    let [old, mut brief, mut long] = [41, 42, 43].map(synthetic::service);
    (brief.capture.duration_ns, long.capture.duration_ns) = (2_000_000_000, 600_000_000_000);
    let dir = ProfileDir::of(&[("old/a", &old), ("new/a", &brief), ("new/b", &long)]);
    let wanted = ["old: traced for 5.0 min", "new: each traced for 2.0 s to 10.0 min"];
    assert_has(&dir.text("diff old new"), &wanted);
    let diff = dir.json("diff old new");
    assert_eq!([&diff["old"]["duration_ms"], &diff["new"]["duration_ms"]], [300e3, 600e3]);
}

#[test]
fn json_is_written_in_far_less_memory_than_its_size() {
    const ALLOWED_BYTES: u64 = 64 << 20;
    let name = |index: u32| format!("{}{index}", "f".repeat(1000));
    let location = |index| synthetic::at(0, u64::from(index), &[synthetic::symbol(&name(index))]);
    let context = |leaf| synthetic::context(&[&[leaf][..], &[0; 99]].concat(), 1, 64);
    let large = Snapshot {
        modules: vec![synthetic::module("/usr/bin/app", &[1; 20])],
        locations: (0..1400).map(location).collect(),
        contexts: (0..1400).map(context).collect(),
        ..synthetic::process(41)
    };
    let dir = ProfileDir::of(&[("old/a", &synthetic::process(41)), ("new/a", &large)]);
    for command in ["report new", "diff old new"] {
        for redirection in ["-o", ">"] {
            let kib = ALLOWED_BYTES >> 10;
            let script = format!("ulimit -d {kib}; $0 {command} --format json {redirection} out");
            let mut shell = Command::new("sh");
            shell.args(["-c", &script, env!("CARGO_BIN_EXE_memprofd")]).current_dir(dir.path(""));
            let output = shell.output().unwrap();
            assert!(output.status.success(), "{script}: {output:?}");
            assert!(fs::metadata(dir.path("out")).unwrap().len() > 2 * ALLOWED_BYTES);
            fs::remove_file(dir.path("out")).unwrap();
        }
    }
}

#[test]
fn a_file_is_changed_only_by_a_whole_report_and_stays_private() {
    let dir = ProfileDir::of(&[("app", &synthetic::app(41))]);
    let earlier = "earlier ".repeat(10_000);
    fs::write(dir.path("out"), &earlier).unwrap();
    fs::set_permissions(dir.path("out"), Permissions::from_mode(0o600)).unwrap();
    dir.error_of("report . --sort cold -o out");
    assert_eq!(fs::read_to_string(dir.path("out")).unwrap(), earlier);

    dir.text("report . --format json -o out");
    assert_eq!(fs::read_to_string(dir.path("out")).unwrap(), dir.text("report . --format json"));
    assert_eq!(fs::metadata(dir.path("out")).unwrap().permissions().mode() & 0o777, 0o600);
    assert_has(&dir.error_of("report . -o /dev/full"), &["/dev/full", "No space left"]);
    assert_has(&dir.error_of("report . -o none/out"), &["none/out", "No such file"]);
}

#[test]
fn all_text_ends_with_a_newline() {
    let dir = ProfileDir::of(&[("a", &synthetic::service(41)), ("b", &synthetic::process(42))]);
    let formats = |command: &str, formats: &[&str]| {
        Vec::from_iter(formats.iter().map(|format| format!("{command} --format {format}")))
    };
    let others = [
        "report b.snapshot --color always",
        "diff a.snapshot a.snapshot",
        "verify .",
        "merge a.snapshot --format yaml -o -",
        "completions bash",
        "completions fish",
        "completions zsh",
        "manual",
        "--help",
        "--version",
        "report missing",
    ];
    let commands = [
        formats("report .", &["text", "json", "html", "folded"]),
        formats("diff b.snapshot a.snapshot", &["text", "json", "html"]),
        others.map(str::to_owned).into(),
    ];
    for command in commands.concat() {
        let output = dir.run(&command);
        assert_eq!(output.status.success(), command != "report missing", "{command}: {output:?}");
        let printed = [&output.stdout, &output.stderr].map(|it| it.last().copied());
        assert!(printed != [None; 2], "{command} prints nothing");
        assert!(printed.iter().flatten().all(|&last| last == b'\n'), "{command}: {output:?}");
    }
}
