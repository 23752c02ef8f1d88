//! A file that cannot be read costs a directory only itself, and every output says so.

use std::fs;

use crate::profile_dir::{ProfileDir, assert_has};
use crate::synthetic;

const DAMAGES: [fn(&mut Vec<u8>); 5] = [
    Vec::clear,
    |bytes| bytes.truncate(100),
    |bytes| _ = bytes.pop(),
    |bytes| bytes[0] ^= 1,
    |bytes| bytes[8] = 99,
];

#[test]
fn reports_and_merges_of_a_directory_go_on_without_it() {
    let dir = ProfileDir::of(&[("a", &synthetic::app(41)), ("b", &synthetic::app(42))]);
    for extension in ["snapshot", "profdata"] {
        fs::create_dir(dir.path(extension)).unwrap();
        let [good, bad] = ["a", "b"].map(|name| {
            let file = format!("{extension}/{name}.{extension}");
            dir.text(&format!("merge {name}.snapshot -o {file}"));
            file
        });
        let (whole, alone) =
            (fs::read(dir.path(&bad)).unwrap(), dir.json(&format!("report {good}")));
        assert_eq!(alone["skipped_files"], serde_json::json!([]));
        for damage in DAMAGES {
            let mut bytes = whole.clone();
            damage(&mut bytes);
            fs::write(dir.path(&bad), bytes).unwrap();

            let report = dir.json(&format!("report {extension}"));
            assert_eq!(report["processes"], alone["processes"]);
            assert_eq!(report["skipped_files"][0]["path"], bad);
            let merged = dir.0.memprofd(&format!("merge {extension} --format yaml -o -"));
            assert_eq!(merged.stdout, dir.text(&format!("merge {good} --format yaml -o -")));
            assert_has(&merged.stderr, &["a file is left out", &bad]);
        }
        dir.text(&format!("merge {extension} -o rest.snapshot"));
        let gate = dir.run("diff rest.snapshot rest.snapshot --fail-above 1MiB");
        assert_eq!(gate.status.code(), Some(4), "{gate:?}");
        for format in ["text", "html"] {
            let report = dir.text(&format!("report {extension} --format {format}"));
            assert_has(&report, &["a file is left out", &bad]);
        }
        assert_has(&dir.error_of(&format!("merge {good} {bad} -o -")), &[&bad]);
        fs::remove_file(dir.path(&good)).unwrap();
        assert_has(&dir.error_of(&format!("report {extension}")), &[&bad]);
    }
}

#[test]
fn an_earlier_snapshot_stands_in_for_a_damaged_one_of_its_process() {
    let mut later = synthetic::app(41);
    later.capture.duration_ns += 1;
    let dir = ProfileDir::of(&[("a", &synthetic::app(41)), ("b", &later)]);
    let bytes = fs::read(dir.path("b.snapshot")).unwrap();
    fs::write(dir.path("b.snapshot"), &bytes[..bytes.len() - 1]).unwrap();
    assert_eq!(dir.json("report .")["processes"], dir.json("report a.snapshot")["processes"]);
}

#[test]
fn a_diff_names_it_and_its_gate_cannot_tell() {
    let app = synthetic::app(41);
    let dir = ProfileDir::of(&[("whole/a", &app), ("part/a", &app)]);
    fs::write(dir.path("part/b.snapshot"), b"MEMPROFD").unwrap();
    assert_has(&dir.text("diff whole part"), &["new: a file is left out", "part/b.snapshot"]);
    assert_eq!(dir.json("diff whole part")["new"]["exact"], false);
    for (paths, status) in [("whole whole", 0), ("whole part", 4), ("part whole", 4)] {
        assert_eq!(dir.run(&format!("diff {paths} --fail-above 1MiB")).status.code(), Some(status));
    }
}
