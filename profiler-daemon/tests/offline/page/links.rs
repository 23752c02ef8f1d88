//! The URL holds the view.

use serde_json::Value;

use super::driver::{BOXES, Page, SITES};
use crate::profile_dir::assert_has;
use crate::synthetic;

/// All that a link should restore.
fn view(page: &mut Page) -> (String, Value) {
    let controls =
        "[...document.querySelectorAll('input, select')].map(it => [it.value, it.checked])";
    let shown = format!("h1, {BOXES}, #flame-status, #matched, [aria-sort], {SITES}, #link-notice");
    (page.text(&shown), page.evaluate(controls))
}

#[test]
fn a_link_opens_the_same_view_and_the_history_steps_through_the_views() {
    let (first, second) = (synthetic::service(41), synthetic::service(42));
    let mut page = Page::of(&[("a", &first), ("b", &second)], "report .");
    let steps: [&dyn Fn(&mut Page); 7] = [
        &|page| {
            page.tab_to("#process");
            page.press(&["ArrowDown"]);
        },
        &|page| page.click("#measures label", "allocated"),
        &|page| page.click("#lines", ""),
        &|page| page.click(BOXES, "serve"),
        &|page| page.press(&["/", "e", " ", "a", "p", "p"]),
        &|page| page.click("th button", "site"),
        &|page| page.click("#inverted", ""),
    ];
    let mut history = vec![(page.link(), view(&mut page))];
    for step in steps {
        step(&mut page);
        let now = (page.link(), view(&mut page));
        assert!(history.iter().all(|earlier| earlier.0 != now.0 && earlier.1 != now.1), "{now:?}");
        history.push(now);
    }
    for (_, earlier) in history.iter().rev().skip(1) {
        page.go("history.back()");
        assert_eq!(&view(&mut page), earlier);
    }
    page.go("history.go(5)");
    assert_eq!(view(&mut page), history[5].1);
    for (link, wanted) in &history[6..] {
        page.open("report .", link);
        assert_eq!(&view(&mut page), wanted);
    }
}

#[test]
fn a_link_fits_a_later_profile_and_says_what_it_cannot_find() {
    let mut later = synthetic::service(41);
    // Its frames are numbered otherwise, and another process now comes first.
    later.contexts[0] = synthetic::context(&[7, 2, 0], 100, 1 << 20);
    let mut larger = synthetic::service(40);
    larger.process.comm = "other".into();
    larger.contexts.push(synthetic::context(&[0], 1, 1 << 30));
    let mut restarted = synthetic::service(43);
    restarted.contexts.remove(1);
    let mut page = Page::of(
        &[
            ("first/a", &synthetic::service(41)),
            ("later/a", &later),
            ("later/b", &larger),
            ("restarted/a", &restarted),
            ("restarted/b", &larger),
        ],
        "report first",
    );
    page.click(BOXES, "remember");
    page.search("app.cc:40");
    let link = page.link();
    assert_eq!(
        link,
        "#process=app-41-500-0&measure=live&search=app.cc%3A40&zoom=1t30hzc-42lmc4-1jkozj6"
    );

    page.open("report later", &link);
    assert_has(&page.text("h1, #flame-status"), &["(pid 41)", "10.0 MiB live", ": remember"]);
    assert!(!page.is_visible("#link-notice"));

    page.open("report restarted", &link);
    assert_has(&page.text("h1, #flame-status"), &["(pid 43)", ": serve"]);
    let wanted = ["app-41-500-0, so it shows another of that name", "the first 2 of its 3 frames"];
    assert_has(&page.text("#link-notice"), &wanted);
    page.click("#reset", "");
    assert!(!page.is_visible("#link-notice"));
}

#[test]
fn a_damaged_link_gives_the_default_view_and_stays_text() {
    let mut page = Page::of(&[("app", &synthetic::app(41))], "report .");
    let default = page.texts(BOXES);
    for (link, notice) in [
        ("%E0%A4%A&&==&unknown=1&sort=__proto__&lines=no", ""),
        ("process=<img src=x>", "lacks the link's process, <img src=x>, so it shows its first"),
        ("measure=cold", "lacks the link's measure, cold, so it shows bytes at the peak"),
        ("measure=constructor", "lacks the link's measure, constructor"),
        ("zoom=--%ff-0", "lacks the stack that the link zooms to."),
        ("python=1", "has no Python frames"),
    ] {
        page.go(&format!("location.hash = '{link}'"));
        assert_has(&page.text("#link-notice"), &[notice]);
        assert_eq!(page.is_visible("#link-notice"), !notice.is_empty());
        assert_eq!((&page.texts(BOXES), page.texts("img").len()), (&default, 0), "{link}");
    }
}
