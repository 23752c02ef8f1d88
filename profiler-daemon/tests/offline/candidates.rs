//! Leak candidates in the reports, and in a merge.

use serde_json::{Value, json};

use crate::profile_dir::{ProfileDir, assert_has};
use crate::synthetic;

/// The innermost function and the evidence of each candidate, by rank.
fn ranked(report: &Value) -> Vec<(&str, &Value)> {
    let contexts = report["processes"][0]["contexts"].as_array().unwrap().iter();
    let all = contexts.map(|it| {
        (it["frames"][0]["function"].as_str().unwrap(), it.get("leak_candidate").unwrap())
    });
    let mut candidates = Vec::from_iter(all.filter(|it| !it.1.is_null()));
    candidates.sort_by_key(|it| it.1["rank"].as_u64());
    candidates
}

fn evidence(rank: u64, survivors: u64, rate: f64) -> Value {
    json!({"rank": rank, "survivors": survivors, "bytes_per_second": rate, "age_seconds": 90.0})
}

#[test]
fn candidates_rank_by_their_sites_and_stand_apart_from_suspects() {
    let dir = ProfileDir::of(&[("a", &synthetic::service_with_candidates(41))]);
    assert_eq!(
        ranked(&dir.json("report .")),
        [
            ("token", &evidence(1, 30, 3072.0)),
            ("token", &evidence(2, 20, 2048.0)),
            ("copy", &evidence(3, 40, 4096.0))
        ]
    );
    let text = dir.text("report .");
    let section = |title| text.split("\n\n").find(|it| it.starts_with(title)).unwrap();
    let (suspects, candidates) = (section("Leak suspects"), section("Leak candidates"));
    assert!(!suspects.contains("token") && !candidates.contains("remember"), "{text}");
    assert_has(
        candidates,
        &["roughly 3.0 KiB a second, from 30 survivors in 1.5 min", "memprofd attach 41 --insert"],
    );
}

#[test]
fn a_merge_adds_up_candidates_and_names_no_process_to_attach_to() {
    let [one, two] = [41, 42].map(synthetic::service_with_candidates);
    let dir = ProfileDir::of(&[("in/a", &one), ("in/b", &two), ("in/c", &synthetic::service(43))]);
    dir.text("merge in -o all.snapshot");
    assert_eq!(ranked(&dir.json("report all.snapshot"))[0], ("token", &evidence(1, 60, 6144.0)));
    assert_has(&dir.text("report all.snapshot"), &["memprofd attach PID --insert"]);
    assert!(!dir.text("report in/c.snapshot").contains("candidate"));
}
