//! Whatever is cut says so.

use profiler_profile::snapshot::Context;

use super::driver::{BOXES, Page, SITES};
use crate::profile_dir::assert_has;
use crate::synthetic;

#[test]
fn long_lists_of_leaks_and_of_callers_count_what_they_leave_out() {
    let mut snapshot = synthetic::service_with_candidates(41);
    for depth in 2..8 {
        for context in [1, 3] {
            let leak = snapshot.contexts[context].clone();
            let stack = [&[leak.stack[0]][..], &vec![1; depth], &[0]].concat();
            snapshot.contexts.push(Context { stack: stack[..].into(), ..leak });
        }
    }
    let mut page = Page::of(&[("app", &snapshot)], "report .");
    for (list, all) in [("suspects", 7), ("candidates", 9)] {
        let (items, more) = (format!("#{list} li"), format!("#more-{list}"));
        assert_eq!((page.texts(&items).len(), page.text(&more)), (5, format!("Show all {all}")));
        page.click(&more, "");
        assert_eq!((page.texts(&items).len(), page.is_visible(&more)), (all, false));
        assert_eq!(page.texts(&format!("#{list} li:nth-child(6) :focus")).len(), 1);
    }
    let callers = page.texts(".callers");
    assert_eq!(callers[0], "← serve ← main (2 callers)");
    assert_eq!(callers[6], "← serve ← serve ← serve ← serve ← … (8 callers)");
    assert!(!page.is_visible("#more-contexts") && page.text("#flame-cut").is_empty());
}

#[test]
fn the_flame_graph_marks_where_it_leaves_out_narrow_boxes_and_matches() {
    let mut snapshot = synthetic::service(41);
    snapshot.contexts[4].stats.live_bytes = 16;
    let mut deep = synthetic::service(42);
    let stack = |bits: u32| {
        Vec::from_iter([0; 60].into_iter().chain((0..6).map(|bit| 2 + (bits >> bit & 1))))
    };
    deep.contexts = (0..64).map(|bits| synthetic::context(&stack(bits), 1, 1024)).collect();
    let mut page = Page::of(&[("app", &snapshot), ("deep", &deep)], "report app.snapshot");
    assert!(!page.text(BOXES).contains("token"));
    assert_has(&page.text("#flame-cut"), &["too narrow", "1 stack (<0.1%)"]);
    assert_eq!(
        (page.text("#flame .cut"), page.text("#flame .hides-match")),
        ("serve".into(), "".into())
    );
    page.search("token");
    assert_eq!([page.text("#flame .hides-match"), page.text(SITES)], ["serve", "token app.cc:70"]);

    page.open("report deep.snapshot", "");
    assert_has(&page.text("#flame-cut"), &["Only 3,000 boxes are drawn"]);
}
