//! Names from the maps of JIT compilers.

use std::fs::{self, File};
use std::os::unix::fs::{FileExt, MetadataExt, chown, symlink};
use std::path::PathBuf;

use profiler_profile::snapshot::{Location, Snapshot};
use profiler_profile::symbolize::symbolize_jit_frames;
use tempfile::TempDir;

struct Root {
    folder: TempDir,
    map: PathBuf,
    uid: u32,
}

impl Root {
    fn new() -> Self {
        let folder = tempfile::tempdir().unwrap();
        fs::create_dir(folder.path().join("tmp")).unwrap();
        let uid = folder.path().metadata().unwrap().uid();
        Self { map: folder.path().join("tmp/perf-7.map"), folder, uid }
    }

    /// Empty where an address has no name.
    fn names(&self, addresses: &[u64]) -> Vec<String> {
        let location = |&offset| Location { module: None, offset, ..Location::default() };
        let locations = addresses.iter().map(location).collect();
        let mut snapshot = Snapshot { locations, ..Snapshot::default() };
        (snapshot.process.uid, snapshot.process.inner_pid) = (self.uid, 7);
        symbolize_jit_frames(&mut snapshot, &File::open(self.folder.path()).unwrap());
        let name = |at: Location| at.frames.into_iter().map(|frame| frame.function).collect();
        snapshot.locations.into_iter().map(name).collect()
    }
}

#[test]
fn later_lines_win_and_bad_ones_are_skipped() {
    let root = Root::new();
    let long = "x".repeat(5000);
    let text = format!(
        "1000 100 old\n0x1080 0x10 LazyCompile:*new app.js:3\r\nnoise\n\n1000 10\n1000 0 empty\n\
         1000 ffffffffffffffff wraps\n1000 10 {long}\n1000 10 half-writ"
    );
    fs::write(&root.map, text).unwrap();
    assert_eq!(
        root.names(&[0xfff, 0x1000, 0x1080, 0x1080, 0x1090, 0x10ff, 0x1100]),
        ["", "old", "LazyCompile:*new app.js:3", "LazyCompile:*new app.js:3", "old", "old", ""]
    );
}

#[test]
fn one_wide_line_symbolizes_a_bounded_number_of_locations() {
    let root = Root::new();
    fs::write(&root.map, format!("0 ffffffff {}\n", "n".repeat(4000))).unwrap();
    let names = root.names(&Vec::from_iter(0..20_000));
    assert_eq!(names.iter().filter(|name| !name.is_empty()).count(), (64 << 20) / 4000);
}

#[test]
fn of_a_huge_map_only_the_end_is_read() {
    let root = Root::new();
    let map = File::create(&root.map).unwrap();
    map.write_all_at(b"1000 10 first\n", 0).unwrap();
    map.write_all_at(b"\n2000 10 last\n", 1 << 36).unwrap();
    assert_eq!(root.names(&[0x1000, 0x2000]), ["", "last"]);
}

#[test]
fn a_map_that_another_user_could_have_put_there_is_ignored() {
    let mut root = Root::new();
    let other = root.folder.path().join("tmp/other");
    fs::write(&other, "1000 10 name\n").unwrap();
    let makers: [&dyn Fn(); 3] = [
        &|| symlink("other", &root.map).unwrap(),
        &|| fs::hard_link(&other, &root.map).unwrap(),
        &|| nix::unistd::mkfifo(&root.map, nix::sys::stat::Mode::S_IRWXU).unwrap(),
    ];
    for make in makers {
        make();
        assert_eq!(root.names(&[0x1000]), [""]);
        fs::remove_file(&root.map).unwrap();
    }

    fs::rename(&other, &root.map).unwrap();
    // Files that root owns are always trusted, so a test run by root changes the owner.
    root.uid = root.uid.max(1);
    chown(&root.map, Some(root.uid), None).unwrap();
    assert_eq!(root.names(&[0x1000]), ["name"]);
    root.uid += 1;
    assert_eq!(root.names(&[0x1000]), [""]);
}
