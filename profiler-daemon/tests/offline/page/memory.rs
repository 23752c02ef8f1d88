//! Resident memory by part, and the program's own mappings.

use profiler_profile::snapshot::{MemoryParts, Snapshot};
use serde_json::json;

use super::driver::{BOXES, Page, SITES};
use crate::profile_dir::assert_has;
use crate::synthetic;

const MIB: u64 = 1 << 20;

/// Its live heap grows from 10 to 50 MiB, and `archive` and `burst` have mapped 30 and 10 MiB.
pub fn growing_service(pid: u32) -> Snapshot {
    let mut snapshot = synthetic::service_with_candidates(pid);
    let reading = |step: u64| MemoryParts {
        time_ns: step * 60_000_000_000,
        live_heap: Some(step * 10 * MIB),
        allocator_held: (step > 1).then_some(5 * MIB),
        own_mappings: Some(25 * MIB),
        files: 20 * MIB,
        swap: MIB,
        margin: (step == 4).then_some(2 * MIB),
        ..MemoryParts::default()
    };
    snapshot.capture.memory.readings = (1..=5).map(reading).collect();
    snapshot.mappings =
        vec![synthetic::context(&[2, 0], 1, 30 * MIB), synthetic::context(&[4, 1, 0], 2, 10 * MIB)];
    snapshot
}

#[test]
fn the_parts_of_resident_memory_are_stacked_under_the_reports_sentence() {
    let mut page = Page::of(&[("a", &growing_service(41)), ("b", &synthetic::app(42))], "report .");
    let report = page.dir.json("report .");
    let sentence = report["processes"][0]["memory"]["growth"]["sentence"].as_str().unwrap();
    let sentence = &sentence.replace('`', "");
    assert_eq!(&page.text("#memory-growth"), sentence);
    assert_eq!(page.text("main").matches(sentence).count(), 1);

    // What is drawn just before the last reading, at some heights in percent of its 100 MiB.
    let colours = "(box => [25, 52, 70, 90].map(percent => [...it.querySelectorAll('polygon')]
        .filter(area => area.isPointInFill({x: box.x + box.width - 1, y: box.y + box.height * (1 - percent / 100)}))
        .map(area => area.getAttribute('fill')).join()))(it.querySelector('rect:last-of-type').getBBox())";
    let parts = ["live_heap", "allocator_held", "own_mappings", "files"];
    assert_eq!(
        page.about("#memory svg", "", colours),
        json!(parts.map(|it| format!("var(--{it})")))
    );
    let is_coloured = "[...it.querySelectorAll('polygon')].every(it => getComputedStyle(it).fill !== 'rgb(0, 0, 0)')";
    assert_eq!(page.about("#memory svg", "", is_coloured), true);

    page.tab_to("#memory svg");
    for (key, wanted) in [
        ("End", ["100.0 MiB resident at 5.0 min", "in swap, not resident 1.0 MiB"]),
        ("ArrowLeft", ["live heap 40.0 MiB ± 2.0 MiB", "own mappings about 25.0 MiB"]),
        ("Home", ["55.0 MiB resident at 1.0 min", "held by the allocator unknown"]),
    ] {
        page.press(&[key]);
        assert_has(&page.text("#memory .readout, #memory-parts li"), &wanted);
    }
    page.go("location.hash = 'process=app-42-500-0'");
    assert!(!page.is_visible("#memory-section"));
}

#[test]
fn mappings_are_a_measure_with_stacks_of_their_own() {
    let mut page = Page::of(&[("a", &growing_service(41))], "report .");
    let tiles = page.texts("#measures label");
    assert_eq!(
        [&tiles[0], &tiles[2], &tiles[6]],
        ["live18.0 MiB", "allocated101.0 MiB", "mapped40.0 MiB"]
    );
    assert_eq!(page.text("#context-count"), "7");

    page.click(BOXES, "remember");
    page.click("#measures label", "mapped");
    assert_eq!(page.text("#flame-status"), "10.0 MiB mapped (25.0%): serve");
    page.click("#reset", "");
    assert_eq!((page.width("archive"), page.text("#context-count")), (json!(75), "2".into()));
    assert_eq!(page.texts("th"), ["site", "mapped"]);
    page.click(SITES, "burst");
    assert_has(&page.text(".detail"), &["10.0 MiB still mapped, of 20.0 MiB in 2 calls", "serve"]);

    page.click("#suspects button", "remember");
    assert_has(&page.text("#flame-status, .detail"), &["18.0 MiB live", "remember app.cc:40"]);
}

#[test]
fn a_diff_compares_mappings_apart_from_the_heap() {
    let (old, mut new) = (growing_service(41), growing_service(42));
    new.mappings[1].stats.live_bytes += 6 * MIB;
    let mut page = Page::of(&[("old/a", &old), ("new/a", &new)], "diff old new --sort mapped");
    let tiles = page.texts("#measures label");
    assert_eq!([&tiles[0], &tiles[6]], ["live0 B", "mapped+6.0 MiB"]);
    assert_eq!(page.sites(), ["burst", "archive"]);
    assert_eq!(page.texts("tbody tr:first-child .amount"), ["10.0 MiB", "16.0 MiB", "+6.0 MiB"]);
    assert!(!page.is_visible("#memory-section"));
    page.click("#measures label", "live");
    assert_eq!(page.text("#context-count"), "7");
}
