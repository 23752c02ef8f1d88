//! Python frames among the native ones.

use profiler_profile::snapshot::{Location, Snapshot, Truncation};

use super::driver::{BOXES, Page, SITES};
use crate::profile_dir::assert_has;
use crate::synthetic;

/// Two modules allocate in Python, one of them with a cut stack too, and the interpreter by itself.
fn script(pid: u32) -> Snapshot {
    let native = |offset, name| synthetic::at(0, offset, &[synthetic::frame(name, 1)]);
    let python = |name: &str, file: &str, line| Location::python(name.into(), file.into(), line, 1);
    let mut snapshot = Snapshot {
        modules: vec![synthetic::module("/usr/bin/python3.11", &[1; 20])],
        locations: vec![
            native(0x10, "Py_BytesMain"),
            native(0x20, "_PyEval_EvalFrameDefault"),
            native(0x30, "list_resize"),
            native(0x40, "init_types"),
            python("<module>", "/srv/shop.py", 9),
            python("<module>", "/srv/cart.py", 2),
            python("load", "/srv/shop.py", 4),
        ],
        contexts: vec![
            synthetic::context(&[2, 1, 6, 1, 4, 0], 1, 4000),
            synthetic::context(&[2, 1, 5, 0], 1, 3000),
            synthetic::context(&[2, 1, 6], 1, 2000),
            synthetic::context(&[3, 0], 1, 1000),
        ],
        ..synthetic::process(pid)
    };
    snapshot.contexts[2].truncation = Some(Truncation::NoUnwindInfo);
    snapshot
}

#[test]
fn python_frames_stand_out_and_the_native_ones_can_be_hidden() {
    let mut page = Page::of(&[("a", &script(41)), ("b", &synthetic::app(42))], "report a.snapshot");
    let python = ["<module> shop.py", "load shop.py", "<module> cart.py", "load shop.py"];
    assert_eq!(page.texts("#flame .python"), python);
    let is_green =
        "(([red, green]) => +green > +red)(getComputedStyle(it).backgroundColor.match(/[\\d.]+/g))";
    assert_eq!(["load", "Py_Bytes"].map(|name| page.about(BOXES, name, is_green)), [true, false]);
    page.search("<module> cart.py");
    assert_eq!(page.text("#matched"), "30.0% is under a match");
    page.search("list_resize");
    page.click("#python", "");
    assert_eq!(page.text("#matched"), "No frame matches, but native ones are hidden");

    let link = page.link().replace("search=list_resize", "");
    page.open("report a.snapshot", &link);
    let markers = ["all", "(stack is cut)", "(no Python frames)"];
    assert_eq!(
        page.texts(&format!("{BOXES}:not(.python)")),
        [&markers[..], &["init_types"]].concat()
    );
    assert_eq!(page.texts("#flame .python"), python);
    assert_eq!([page.width("<module> shop"), page.width("(no Python")], [40, 10]);
    assert_eq!(page.sites(), ["load", "<module>", "load", "init_types"]);
    page.click(SITES, "load");
    let stack = [
        "2 native frames hidden",
        "load /srv/shop.py:4 site",
        "1 native frame hidden",
        "<module> /srv/shop.py:9",
        "1 native frame hidden",
    ];
    assert_eq!(page.texts(".detail li"), stack);

    page.open("diff b.snapshot a.snapshot", "#python=1&search=cart.py");
    assert_has(&page.text("#contexts .python"), &["<module>"]);
    page.open("report b.snapshot", "");
    assert!(!page.is_visible("#python"));
}

#[test]
fn a_diff_tells_namesakes_in_two_files_apart_wherever_those_are_installed() {
    let (old, mut new) = (script(41), script(42));
    new.locations[4] = Location::python("<module>".into(), "/srv/v2/shop.py".into(), 9, 1);
    new.locations[5] = Location::python("<module>".into(), "/srv/v2/bill.py".into(), 2, 1);
    let mut page = Page::of(&[("old/a", &old), ("new/a", &new)], "diff old new");
    assert_eq!(
        page.texts("tbody .amount:last-child"),
        ["+2.9 KiB", "0 B", "0 B", "0 B", "-2.9 KiB"]
    );
}
