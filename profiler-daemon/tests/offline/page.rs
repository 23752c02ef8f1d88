//! The HTML report in real Chromium, with real clicks and keys.

use profiler_profile::snapshot::{Snapshot, Truncation};
use serde_json::{Value, json};

use crate::browser::Browser;
use crate::profile_dir::{ProfileDir, assert_has};
use crate::synthetic;

const BOXES: &str = "#flame [role=treeitem]";
const SITES: &str = "#contexts .site button";

struct Page(Browser);

impl Page {
    fn of(snapshots: &[(&str, &Snapshot)], command: &str) -> Self {
        let dir = ProfileDir::of(snapshots);
        dir.text(&format!("{command} --format html -o page.html"));
        let mut browser = Browser::start().unwrap();
        browser.open(&dir.path("page.html")).unwrap();
        Self(browser)
    }

    fn of_service() -> Self {
        Self::of(&[("service", &synthetic::service(41))], "report .")
    }

    fn evaluate(&mut self, script: &str) -> Value {
        self.0.evaluate(script).unwrap()
    }

    fn texts(&mut self, selector: &str) -> Vec<String> {
        let script = format!(
            "[...document.querySelectorAll({})].map(it => it.textContent)",
            json!(selector)
        );
        serde_json::from_value(self.evaluate(&script)).unwrap()
    }

    fn text(&mut self, selector: &str) -> String {
        self.texts(selector).join("\n")
    }

    /// Evaluates `script` with `it` as the first element whose text starts so.
    fn about(&mut self, selector: &str, start: &str, script: &str) -> Value {
        let (selector, start) = (json!(selector), json!(start));
        let all = format!("[...document.querySelectorAll({selector})]");
        self.evaluate(&format!(
            "(it => {script})({all}.find(it => it.textContent.startsWith({start})))"
        ))
    }

    /// A box's width, in percent of the root's.
    fn width(&mut self, name: &str) -> Value {
        self.about(BOXES, name, "Math.round(100 * it.offsetWidth / it.parentNode.offsetWidth)")
    }

    fn click(&mut self, selector: &str, start: &str) {
        let place = "(it.scrollIntoView({block: 'center'}), it.getBoundingClientRect().toJSON())";
        let place = self.about(selector, start, place);
        let [x, y] = ["x", "y"].map(|axis| place[axis].as_f64().unwrap() + 4.0);
        for kind in ["mousePressed", "mouseReleased"] {
            let event = json!({"type": kind, "x": x, "y": y, "button": "left", "clickCount": 1});
            self.0.call("Input.dispatchMouseEvent", event).unwrap();
        }
    }

    fn press(&mut self, keys: &[&str]) {
        for &key in keys {
            let (code, text) = match key {
                "Tab" => (9, ""),
                "Enter" => (13, "\r"),
                "Escape" => (27, ""),
                "ArrowRight" => (39, ""),
                "ArrowDown" => (40, ""),
                letter => (0, letter),
            };
            for kind in ["keyDown", "keyUp"] {
                let event =
                    json!({"type": kind, "key": key, "text": text, "windowsVirtualKeyCode": code});
                self.0.call("Input.dispatchKeyEvent", event).unwrap();
            }
        }
    }

    /// Presses Tab until the focus is there.
    fn tab_to(&mut self, selector: &str) {
        let is_there = format!("document.activeElement.matches({})", json!(selector));
        let arrives = (0..40).any(|_| {
            self.press(&["Tab"]);
            self.evaluate(&is_there) == true
        });
        assert!(arrives, "Tab never reaches {selector}");
    }

    fn sites(&mut self) -> Vec<String> {
        self.texts(SITES).iter().map(|site| site.split(' ').next().unwrap().to_owned()).collect()
    }
}

#[test]
fn the_flame_graph_follows_the_measure_the_zoom_and_the_search() {
    let mut page = Page::of_service();
    assert_eq!(page.texts(BOXES), ["all", "main", "serve", "remember", "archive"]);
    assert_eq!(page.width("remember"), 56, "10 of 18 MiB are live");

    page.click("#measures label", "allocated");
    assert_eq!([page.width("copy"), page.width("serve")], [60, 92]);
    page.click(BOXES, "serve");
    assert_eq!([page.width("copy"), page.width("serve")], [65, 100]);
    assert_eq!(page.text("#flame-status"), "92.0 MiB allocated (92.0%): serve");
    assert_eq!(page.sites(), ["copy", "burst", "remember", "token", "scratch"]);

    page.click("#reset", "");
    page.press(&["/", "B", "u", "r"]);
    assert_eq!(page.texts("#flame .match"), ["burst"]);
    assert_eq!(page.text("#matched"), "20.0% is under a match");
    assert_eq!(page.sites(), ["burst"]);

    page.click("#inverted", "");
    page.click("#by-line", "");
    assert_eq!(page.texts(BOXES)[..3], ["all", "copy app.cc:60", "serve app.cc:20"]);
}

#[test]
fn leak_candidates_have_a_list_of_their_own_with_the_next_step() {
    let mut page = Page::of(&[("service", &synthetic::service_with_candidates(41))], "report .");
    assert_eq!((page.texts("#suspects li").len(), page.texts("#candidates li").len()), (1, 3));
    assert_has(&page.texts("#candidates li")[0], &["3.0 KiB a second", "30 survivors", "token"]);
    assert_has(&page.text("#next-step"), &["memprofd attach 41 --insert"]);
    page.click("#candidates button", "token");
    assert_eq!(page.texts(".detail li"), ["token app.cc:70", "main app.cc:10"]);
}

#[test]
fn the_table_sorts_and_opens_a_stack_with_its_lines_and_accesses() {
    let mut page = Page::of_service();
    page.click("th button", "calls");
    assert_eq!(page.sites()[..3], ["token", "remember", "scratch"]);
    page.click("th button", "calls");
    assert_eq!(page.sites()[5], "token");
    page.click("th button", "site");
    assert_eq!(page.sites()[..2], ["archive", "burst"]);
    assert_eq!(page.texts("tbody td:last-child")[..2], ["cold", "not cold"]);

    page.click("#suspects button", "remember");
    assert_eq!(
        page.texts(".detail li"),
        ["remember app.cc:40", "serve app.cc:20", "main app.cc:10"]
    );
    let heat =
        page.about(".detail .strip", "", "[...it.children].map(cell => +cell.style.opacity)");
    assert_eq!([&heat[0], &heat[1], &heat[32]].map(|it| it.as_f64().unwrap()), [1.0, 0.0, 0.6]);

    assert_eq!(page.texts("#timeline title")[1], "28.0 MiB at 1.7 min");
    assert_has(
        &page.text("#size-lifetimes"),
        &["1,024 blocks of 1.0 KiB to under 2.0 KiB, freed after 2 µs to under 4 µs"],
    );
}

#[test]
fn a_site_is_outside_the_standard_library_unless_the_whole_stack_is_inside() {
    let mut snapshot = synthetic::service(41);
    snapshot.locations[3].frames[0].function = "_ZSt4growv".into();
    snapshot.contexts.truncate(2);
    snapshot.contexts[0].stack = [3].into();
    snapshot.contexts[0].truncation = Some(Truncation::NoUnwindInfo);
    assert_eq!(Page::of(&[("app", &snapshot)], "report .").sites(), ["serve", "std::grow()"]);
}

#[test]
fn the_keyboard_alone_works_it_and_it_is_light_or_dark() {
    let mut page = Page::of_service();
    page.tab_to("#measures input");
    page.press(&["ArrowRight"]);
    page.tab_to("#flame");
    page.press(&["ArrowDown", "ArrowDown", "ArrowRight"]);
    assert_has(&page.text("#flame-status"), &["8.0 MiB at peak", "archive"]);
    page.press(&["Enter"]);
    assert_eq!(page.sites(), ["archive"]);
    page.press(&["Escape"]);
    page.tab_to(SITES);
    page.press(&["Enter"]);
    assert_has(&page.text(".detail"), &["1 block of 20.0 MiB", "burst app.cc:50"]);

    let is_dark = "parseInt(getComputedStyle(document.body).backgroundColor.slice(4)) < 128";
    let soon = format!("new Promise(done => requestAnimationFrame(() => done({is_dark})))");
    for (scheme, wanted) in [("light", false), ("dark", true)] {
        let media = json!({"features": [{"name": "prefers-color-scheme", "value": scheme}]});
        page.0.call("Emulation.setEmulatedMedia", media).unwrap();
        assert_eq!(page.evaluate(&soon), wanted);
    }
    page.click("#theme", "");
    assert_eq!(page.evaluate(is_dark), false);
}

#[test]
fn names_from_a_target_stay_text_and_losses_are_shown_for_each_process() {
    let hostile = "</script><!--<img src=x onerror='document.title=1'>\"&amp;";
    let mut snapshot = synthetic::app(41);
    (snapshot.process.comm, snapshot.process.exe) = (hostile.into(), hostile.into());
    let frame = &mut snapshot.locations[1].frames[0];
    (frame.function, frame.source.as_mut().unwrap().file) = (hostile.into(), hostile.into());
    snapshot.losses.ring_full_frees = 1200;
    let mut page = Page::of(&[("a", &snapshot), ("b", &synthetic::process(42))], "report .");

    page.click(SITES, "</script>");
    for selector in ["title", "h1", "#process", BOXES, ".detail li"] {
        assert_has(&page.text(selector), &[hostile]);
    }
    assert_eq!(page.texts("img").len(), 0);
    assert_has(
        &page.text("#facts .warning"),
        &["NOT EXACT", "1,200 events lost", "no_unwind_info 2"],
    );
    assert_eq!(page.texts("#measures label")[5], "coldnot measured");

    page.tab_to("#process");
    page.press(&["ArrowDown"]);
    assert_has(&page.text("h1, #facts"), &["(pid 42)", "exact: no event was lost"]);
    assert_eq!(page.sites().len(), 0);
}

#[test]
fn a_large_profile_is_drawn_in_a_bounded_number_of_elements() {
    let mut snapshot = synthetic::service(41);
    let stack = |bits: u32| Vec::from_iter((0..16).map(|bit| 2 + (bits >> bit & 1)).chain([0; 40]));
    snapshot.contexts = (0..50_000).map(|bits| synthetic::context(&stack(bits), 1, 1024)).collect();
    let mut page = Page::of(&[("large", &snapshot)], "report .");

    assert_eq!(page.text("#flame-status"), "48.8 MiB live (100.0%): all");
    assert_eq!(page.text("#context-count"), "50,000");
    assert!(page.evaluate("document.querySelectorAll('*').length").as_u64().unwrap() < 5000);
    page.click("#more", "");
    assert_eq!(page.sites().len(), 100);
}

#[test]
fn a_diff_shows_growth_in_red_and_what_has_gone_in_blue() {
    let (old, mut new) = (synthetic::service(41), synthetic::service(42));
    new.contexts[1].stats.live_bytes += 2 << 20;
    new.contexts.remove(0);
    let mut page = Page::of(&[("old/a", &old), ("new/a", &new)], "diff old new");

    let is_red =
        "(([red, , blue]) => +red > +blue)(getComputedStyle(it).backgroundColor.match(/[\\d.]+/g))";
    assert_eq!(
        [page.about(BOXES, "remember", is_red), page.about(BOXES, "archive", is_red)],
        [true, false]
    );
    assert_eq!(page.width("archive"), 40, "as wide as it was");
    assert_eq!(page.texts("#measures label")[0], "live-6.0 MiB");
    assert_eq!(page.texts("tbody tr:first-child .amount"), ["10.0 MiB", "12.0 MiB", "+2.0 MiB"]);
}
