//! A narrow window, and the keyboard.

use serde_json::json;

use super::driver::{BOXES, Page, SITES};
use super::memory::growing_service;
use crate::profile_dir::assert_has;
use crate::synthetic;

/// The controls, figures and texts that reach past the window's edge.
const OUTSIDE: &str = "[...document.querySelectorAll('button, input, select, svg, td, li, p, h1')]
    .filter(it => it.getBoundingClientRect().right > document.documentElement.clientWidth)
    .map(it => it.outerHTML.slice(0, 80))";

#[test]
fn nothing_reaches_past_the_edge_of_a_narrow_window() {
    let mut snapshot = growing_service(41);
    let long = "long".repeat(50);
    snapshot.process.exe = long.as_str().into();
    let frame = &mut snapshot.locations[3].frames[0];
    (frame.function, frame.source.as_mut().unwrap().file) =
        (long.as_str().into(), long.as_str().into());
    let mut page = Page::of(&[("new/a", &snapshot), ("old/a", &synthetic::app(42))], "report .");
    for command in ["report .", "diff old new"] {
        page.open(command, &format!("#zoom=0&search=long&measure={long}"));
        page.click(SITES, "long");
        for width in [1200, 800, 360] {
            page.resize(width);
            assert_eq!(page.evaluate(OUTSIDE), json!([]), "{command} at {width}");
            let spare = "(it => it.clientWidth - it.scrollWidth)(document.documentElement)";
            assert_eq!(page.evaluate(spare), 0, "{command} at {width}");
            assert!(page.about(SITES, "", "it.offsetWidth").as_u64() > Some(200));
        }
        page.click("th button", "site");
        assert_eq!(page.text("[aria-sort]"), "site");
    }
}

#[test]
fn tab_reaches_every_control_and_shows_where_it_is() {
    let mut page = Page::of(&[("a", &growing_service(41)), ("b", &synthetic::app(42))], "report .");
    page.resize(360);
    page.click(BOXES, "serve");
    let controls = "[...document.querySelectorAll('button, select, input, [role=tree], svg')]
        .filter(it => it.checkVisibility() && !it.disabled && (it.type !== 'radio' || it.checked))";
    let count = page.evaluate(&format!("(controls = {controls}).length")).as_u64().unwrap();
    assert!(count > 20);
    page.click(".brand", "");
    for index in 0..count {
        page.press(&["Tab"]);
        let state = "(it => [controls.indexOf(it), getComputedStyle(it).outlineStyle])";
        assert_eq!(
            page.evaluate(&format!("{state}(document.activeElement)")),
            json!([index, "solid"])
        );
    }
}

#[test]
fn keys_reach_every_box_of_the_flame_graph_and_of_the_charts() {
    let mut page = Page::of_service();
    page.click("#measures label", "allocated");
    page.tab_to("#flame");
    let outlined = format!(
        "[...document.querySelectorAll('{BOXES}')]
            .filter(it => getComputedStyle(it).outlineStyle === 'solid').map(it => it.textContent)"
    );
    for (keys, wanted) in [
        (&["ArrowDown", "ArrowDown", "ArrowDown"][..], "copy"),
        (&["End", "ArrowLeft", "ArrowLeft"], "remember"),
        (&["Home", "ArrowRight", " "], "burst"),
        (&["ArrowUp", "Enter", "ArrowDown"], "copy"),
        (&["Escape"], "all"),
    ] {
        page.press(keys);
        assert_eq!(page.evaluate(&outlined), json!([wanted]));
    }
    page.tab_to("#timeline svg");
    page.press(&["ArrowRight", "ArrowRight"]);
    assert_eq!(page.text("#timeline .readout"), "28.0 MiB at 1.7 min");
    page.press(&["Tab", "End"]);
    assert_has(&page.text("#size-lifetimes .readout"), &["1,024 blocks of 1.0 KiB"]);
}
