//! The timeline over the stored history, and what a range on it shows.

use profiler_profile::snapshot::Snapshot;
use serde_json::json;

use super::driver::Page;
use crate::history::{MIB, leaker, service, write_store};
use crate::profile_dir::{ProfileDir, assert_has};
use crate::synthetic;

fn page_of(snapshots: &[Snapshot], command: &str) -> Page {
    let mut page = Page::of(&[("plain", &synthetic::app(7))], "report plain.snapshot");
    assert!(!page.is_visible("#history-section"));
    page.call("Emulation.setTimezoneOverride", json!({"timezoneId": "Europe/Berlin"}));
    write_store(&page.dir.path("state"), snapshots);
    page.open(command, "");
    page
}

/// From the middle of one snapshot's step to that of another.
fn drag(page: &mut Page, from: usize, to: usize) {
    for (kind, step) in [("mousePressed", from), ("mouseMoved", to), ("mouseReleased", to)] {
        let middle = "(it => [it.x + it.width / 2, it.y + it.height / 2])";
        let step = format!("it.querySelectorAll('.step')[{step}].getBoundingClientRect()");
        let at = page.about("#history svg", "", &format!("{middle}({step})"));
        let event =
            json!({"type": kind, "x": at[0], "y": at[1], "button": "left", "clickCount": 1});
        page.call("Input.dispatchMouseEvent", event);
    }
}

fn top_row(page: &mut Page) -> String {
    format!("{} {}", page.sites()[0], page.texts("tbody tr:first-child .amount").join(", "))
}

#[test]
fn a_range_that_is_dragged_keyed_or_linked_shows_what_grew_in_it() {
    let mut snapshots = leaker(1);
    snapshots[2].contexts[3].stats.live_bytes = 50 * MIB;
    snapshots[2].losses.ring_full_frees = 3;
    snapshots[1].contexts.remove(3);
    let mut page = page_of(&[snapshots, vec![service(2, [0, 1], 1)]].concat(), "report state");
    page.go("location.hash = 'process=app-1-0-0'");
    assert_eq!(page.texts("#measures label")[0], "live40.0 MiB");

    drag(&mut page, 2, 1);
    assert_eq!(top_row(&mut page), "copy 0 B, 50.0 MiB, +50.0 MiB");
    assert_eq!(
        page.text("#history-range"),
        "In these 1.0 h: +60.0 MiB live, and +10.0 MiB resident."
    );
    assert_has(
        &page.text("#facts"),
        &["old: the snapshot of Jan 1 03:00:00, exact", "04:00:00, NOT EXACT"],
    );
    let link = page.link();

    page.tab_to("#history-to");
    page.press(&["ArrowRight"]);
    assert_eq!(top_row(&mut page), "remember 20.0 MiB, 40.0 MiB, +20.0 MiB");
    page.press(&["Escape"]);
    assert_eq!(page.texts("#measures label")[0], "live40.0 MiB");
    assert!(page.is_visible("#charts"));
    page.go("history.back()");
    assert_eq!(page.texts("#measures label")[0], "live+20.0 MiB");

    page.open("report state", &link);
    assert_eq!((page.sites()[0].as_str(), page.text("#link-notice").as_str()), ("copy", ""));
    page.go("location.hash = 'process=app-1-0-0&from=2027-01-01T01:30:00Z'");
    assert_eq!(top_row(&mut page), "remember 10.0 MiB, 40.0 MiB, +30.0 MiB");
    assert_has(&page.text("#link-notice"), &["shows the nearest"]);
    page.go("location.hash = 'process=app-2-0-0&from=2027-01-01T01:30:00Z'");
    assert!(
        !page.is_visible("#history-section") && page.text("#link-notice").contains("no timeline")
    );

    page.open("diff state --since 2027-01-01T03:00Z --pid 1", "");
    assert_eq!(page.texts("#measures label")[0], "live-40.0 MiB");
    drag(&mut page, 1, 1);
    assert_eq!(page.texts("#measures label")[0], "live+20.0 MiB");
    page.resize(360);
    assert_eq!(page.evaluate("document.documentElement.scrollWidth <= innerWidth"), true);
}

#[test]
fn contexts_past_the_limit_are_added_up_so_that_the_total_stays_whole() {
    let mut snapshots = leaker(1);
    for (hour, snapshot) in (1..).zip(&mut snapshots) {
        for index in 0..1024 {
            let (name, at) = (format!("<b>{index}"), snapshot.locations.len() as u32);
            snapshot.locations.push(synthetic::at(
                0,
                0x9000 + index,
                &[synthetic::frame(&name, 1)],
            ));
            snapshot.contexts.push(synthetic::context(&[at, 0], 1, hour * 1024));
        }
    }
    let mut page = page_of(&snapshots, "report state");
    page.click("#history-all", "");
    assert_eq!(page.texts("#measures label")[0], "live+33.0 MiB");
    assert_eq!(page.text("#context-count"), "301");
    assert_eq!(page.sites()[..3], ["remember", "(other", "<b>0"]);
}

#[test]
fn a_page_has_a_bounded_number_of_timelines_and_says_which_it_lacks() {
    let dir = ProfileDir::of(&[]);
    let snapshots = (1..=53).flat_map(|pid| leaker(pid).into_iter().take(2));
    write_store(&dir.path("state"), &Vec::from_iter(snapshots));
    let page = dir.text("report state --format html");
    let counts = ["\"times_ms\"", "no room for this timeline"].map(|it| page.matches(it).count());
    assert_eq!(counts, [50, 3]);
}
