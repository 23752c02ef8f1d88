//! The HTML report in real Chromium, with real clicks and keys.

mod driver;
mod history;
mod layout;
mod links;
mod lists;
mod memory;
mod python;

use profiler_profile::snapshot::Truncation;
use serde_json::json;

use crate::profile_dir::assert_has;
use crate::synthetic;
use driver::{BOXES, Page, SITES};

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
    page.click("#lines", "");
    assert_eq!(page.texts(BOXES)[..3], ["all", "copy app.cc:60", "serve app.cc:20"]);
}

#[test]
fn leak_candidates_have_a_list_of_their_own_with_the_next_step() {
    let mut page = Page::of(&[("service", &synthetic::service_with_candidates(41))], "report .");
    assert_eq!((page.texts("#suspects li").len(), page.texts("#candidates li").len()), (1, 3));
    assert_has(&page.texts("#candidates li")[0], &["3.0 KiB a second", "30 survivors", "token"]);
    assert_has(&page.text("#next-step"), &["memprofd attach 41 --insert"]);
    page.click("#candidates button", "token");
    assert_eq!(page.texts(".detail li"), ["token app.cc:70 site", "main app.cc:10"]);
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
    assert_eq!(page.texts(".verdict")[..2], ["cold", "not cold"]);

    page.click("#suspects button", "remember");
    assert_eq!(
        page.texts(".detail li"),
        ["remember app.cc:40 site", "serve app.cc:20", "main app.cc:10"]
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
        page.call("Emulation.setEmulatedMedia", media);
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
    assert_eq!(page.texts("#measures label")[5], "coldnot measuredaccesses were not sampled");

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
    assert_has(&page.text("#flame-cut"), &["too narrow", "50,000 stacks (100.0%)"]);
    assert!(page.evaluate("document.querySelectorAll('*').length").as_u64().unwrap() < 5000);
    page.click("#more", "");
    assert_eq!(page.sites().len(), 100);
    assert_eq!(page.text("#rows-shown"), "The first 100 of 50,000 are shown.");
}

#[test]
fn a_diff_shows_growth_in_red_and_what_has_gone_in_blue() {
    let (old, mut new) = (synthetic::service(41), synthetic::service(42));
    new.contexts[1].stats.live_bytes += 2 << 20;
    new.contexts.remove(0);
    new.capture.duration_ns *= 2;
    let mut page = Page::of(&[("old/a", &old), ("new/a", &new)], "diff old new");

    let is_red =
        "(([red, , blue]) => +red > +blue)(getComputedStyle(it).backgroundColor.match(/[\\d.]+/g))";
    assert_eq!(
        [page.about(BOXES, "remember", is_red), page.about(BOXES, "archive", is_red)],
        [true, false]
    );
    assert_eq!(page.width("archive"), 40, "as wide as it was");
    assert_has(&page.text("#facts"), &["old: traced for 5.0 min", "new: traced for 10.0 min"]);
    assert_eq!(page.texts("#measures label")[0], "live-6.0 MiB");
    assert_eq!(page.texts("tbody tr:first-child .amount"), ["10.0 MiB", "12.0 MiB", "+2.0 MiB"]);
}

#[test]
fn search_finds_a_name_in_each_form_in_which_it_is_shown() {
    let string = "std::__cxx11::basic_string<char, std::char_traits<char>, std::allocator<char> >";
    let mut snapshot = synthetic::service(41);
    snapshot.locations[2].frames[0].function = format!("archive[abi:cxx11]({string})");
    let frame = &mut snapshot.locations[3].frames[0];
    frame.function = format!("Cache<{}>::put()", "Key".repeat(40));
    frame.source.as_mut().unwrap().file = "/src/cache/cache.cc".into();
    let mut page = Page::of(&[("app", &snapshot)], "report .");

    page.click("#lines", "");
    let shown = page.texts(BOXES).split_off(3);
    assert_eq!(shown, ["Cache<…>::put() cache.cc:40", "archive(std::string) app.cc:30"]);
    for (text, wanted) in [
        (shown[0].as_str(), 0),
        (shown[1].as_str(), 1),
        ("KeyKey>::put() /src/cache", 0),
        ("archive(std::string)  app.cc:30", 1),
        ("basic_string", 1),
    ] {
        page.search(text);
        assert_eq!(page.texts("#flame .match"), [shown[wanted].as_str()], "{text}");
        assert_eq!(page.texts(SITES), [shown[wanted].as_str()], "{text}");
    }
    page.click(BOXES, "serve");
    assert_eq!(page.text("#matched"), "0.0% is under a match; the zoom hides 1 matching context");
    page.search("absent");
    assert_eq!(page.text("#matched"), "No frame matches");
}

#[test]
fn a_context_gives_the_reason_for_its_class_as_json_does() {
    let mut page = Page::of(
        &[("a", &synthetic::service(41)), ("b", &synthetic::app(42))],
        "report a.snapshot",
    );
    for command in ["report a.snapshot --sort allocated", "report b.snapshot --sort allocated"] {
        page.open(command, "");
        let report = page.dir.json(command);
        let contexts = report["processes"][0]["contexts"].as_array().unwrap();
        let all = |member| Vec::from_iter(contexts.iter().map(|it| it[member].as_str().unwrap()));
        assert_eq!(page.texts(".reason"), all("class_reason"));
        assert_eq!(page.text(".verdict"), all("class").join("\n").replace('_', " "));
        page.click(SITES, "");
        assert_has(&page.text(".detail"), &["its class is", all("class_reason")[0]]);
    }
}

#[test]
fn a_heat_strip_names_offsets_in_small_blocks_and_in_large_ones() {
    const MIB: u64 = 1 << 20;
    let mut snapshot = synthetic::service(41);
    snapshot.contexts[0].stats.histograms.add(4 * MIB, 8 * MIB, 7);
    let varied = &mut snapshot.contexts[3].stats;
    synthetic::watch(varied, MIB);
    varied.mib.max_size = 2 * MIB;
    varied.histograms.add(0, MIB, 7);
    let odd = &mut snapshot.contexts[5].stats;
    *odd = synthetic::blocks(1, 1001);
    synthetic::watch(odd, 1001);
    for offset in [0, 8, 100, 200, 300, 400, 500, 600, 1000] {
        odd.histograms.add(offset, 1001, offset + 1000);
    }
    let mut page = Page::of(&[("app", &snapshot)], "report .");

    for (site, ruler, summary, first_cell) in [
        (
            "remember",
            "0 256 512 768 1,024 B",
            ": 0 to 7 (66.7%), 512 to 519 (33.3%)",
            "0 to 15: about 200",
        ),
        (
            "archive",
            "0 2,097,152 4,194,304 6,291,456 8,388,608 B",
            ": 4,194,304 to 4,325,375 (100.0%)",
            "0 to 131,071: no access",
        ),
        (
            "copy",
            "0% 25% 50% 75% 100%",
            "over 64 KiB: 0.0% to 1.6% (100.0%)",
            "0% to 1.6%: about 7",
        ),
        (
            "scratch",
            "0 256 512 1,001 B",
            "1,000 to 1,000 (16.5%), 600 to 607 (13.2%)",
            "0 to 15: about 2,008",
        ),
    ] {
        page.click(SITES, site);
        assert_eq!(page.texts(".detail .ruler span").join(" "), ruler);
        assert_has(&page.text(".detail"), &[summary]);
        assert_has(page.about(".detail .strip i", "", "it.title").as_str().unwrap(), &[first_cell]);
        assert_eq!(page.text(".detail").contains("and 2 more ranges (19.0%)"), site == "scratch");
        page.click(SITES, site);
    }
}

#[test]
fn a_wrapper_is_grey_and_its_caller_is_marked_as_the_site() {
    let mut page = Page::of_service();
    for inverted in ["#inverted=0", "#inverted=1"] {
        page.open("report . --wrapper remember", inverted);
        assert_eq!(page.texts("#flame .foreign"), ["all", "remember"]);
    }
    assert_has(&page.text("#suspects"), &["serve app.cc:20"]);
    page.click(SITES, "serve");
    assert_eq!(
        page.texts(".detail li"),
        ["remember app.cc:40", "serve app.cc:20 site", "main app.cc:10"]
    );
    assert_eq!(page.text(".detail li.muted"), "remember app.cc:40");
}
