//! Any profile as snapshots, and which files of a folder count.

use memprofd::input::{self, Options};
use memprofd::output::{RawVersion, write_profile};
use memprofd::snapshot::{Class, Snapshot};

use crate::made_up;
use crate::programs::Workshop;

fn read(shop: &Workshop, path: &str) -> anyhow::Result<Vec<Snapshot>> {
    input::read(&shop.path(path), &Options::default())?.collect()
}

fn refusal(shop: &Workshop, path: &str) -> String {
    format!("{:#}", read(shop, path).unwrap_err())
}

#[test]
fn a_folder_gives_the_latest_snapshot_of_each_process_and_not_the_files_made_from_it() {
    let shop = Workshop::new();
    let mut later = made_up::app(41);
    later.capture.duration_ns += 1;
    for (folder, snapshot) in [("a", &later), ("b", &made_up::app(41)), ("c", &made_up::app(7))] {
        write_profile(&shop.path("out").join(folder), snapshot, RawVersion::V4).unwrap();
    }
    assert_eq!(read(&shop, "out").unwrap(), [made_up::app(7), later]);
}

#[test]
fn an_indexed_file_says_what_it_lacks_also_once_it_is_stored() {
    let shop = Workshop::new();
    write_profile(&shop.path("out"), &made_up::app(41), RawVersion::V4).unwrap();

    let imported = read(&shop, "out/app-41-500-0/heap.profdata").unwrap().remove(0);

    assert!(imported.is_imported() && imported.origin.lacks_size_range && !imported.is_exact());
    let stats = &imported.contexts[0].stats;
    assert_eq!((stats.mib.alloc_count, stats.mib.total_size), (10, 40960));
    assert_eq!((stats.accesses(), stats.class(&imported.capture)), (None, Class::NotCold));
    shop.store("again.snapshot", &imported);
    assert_eq!(read(&shop, "again.snapshot").unwrap(), [imported]);
}

#[test]
fn what_is_no_profile_is_refused_with_its_cause() {
    let shop = Workshop::new();
    shop.write("runs/memprof.profraw.7", b"");
    shop.write("text.yaml", b"---\nHeapProfileRecords:\n");
    shop.run("mkfifo pipe");
    shop.run("mkdir nothing");
    for (path, cause) in [
        ("runs", "memprof.profraw.7: it is empty"),
        ("text.yaml", "YAML is not read"),
        ("app.cc", "not a memprofd snapshot, nor"),
        ("pipe", "not a regular file"),
        ("nothing", "no *.snapshot file or MemProf profile"),
        ("absent", "No such file"),
    ] {
        assert!(refusal(&shop, path).contains(cause), "{}", refusal(&shop, path));
    }
}
