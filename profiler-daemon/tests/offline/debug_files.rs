//! Separate debug files, inside a target's root.

use std::fs::{self, File};
use std::os::unix::fs::{OpenOptionsExt, symlink};
use std::path::PathBuf;
use std::sync::Arc;

use profiler_profile::snapshot::Module;
use profiler_profile::symbolize::ModuleSource;

use crate::programs::{self, BuildDir};

/// A stripped `/opt/app` in a root of its own. Its debug file `app.debug` lies outside that root.
struct Target {
    dir: BuildDir,
    module: Module,
    main: u64,
}

impl Target {
    fn new(build_id: &str) -> Self {
        let dir = BuildDir::new();
        dir.run(&format!("clang++-22 -O2 -g -Wl,--build-id={build_id} app.cc library.cc -o app"));
        let main = programs::address_of(&dir.path("app"), "main");
        dir.run("objcopy --only-keep-debug --compress-debug-sections app app.debug");
        dir.run("objcopy --strip-all --add-gnu-debuglink=app.debug app");
        let module = Module { path: "/opt/app".into(), ..programs::module(&dir.path("app")) };
        Self { dir, module, main }
    }

    /// A fresh root, and the place in it where a test may put something.
    fn place(&self, path: &str) -> PathBuf {
        let _ = fs::remove_dir_all(self.dir.path("root"));
        let place = self.dir.path("root").join(path);
        fs::create_dir_all(place.parent().unwrap()).unwrap();
        place
    }

    fn has_debug_info(&self) -> bool {
        let root =
            File::options().read(true).custom_flags(libc::O_PATH).open(self.dir.path("root"));
        let root = Some(Arc::new(root.unwrap()));
        let source = ModuleSource { root, ..programs::source(&self.dir.path("app")) };
        let frames = programs::frames_at(&self.module, source, &[self.main]).remove(0);
        frames.iter().any(|frame| frame.function == "main" && frame.source.is_some())
    }

    fn finds(&self, file: &str, at: &str) -> bool {
        fs::copy(self.dir.path(file), self.place(at)).unwrap();
        self.has_debug_info()
    }
}

const BY_ID: &str = "usr/lib/debug/.build-id/01/23456789abcdef.debug";

#[test]
fn debug_files_are_found_by_build_id_and_by_link() {
    let target = Target::new("0x0123456789abcdef");
    for place in [BY_ID, "opt/app.debug", "opt/.debug/app.debug", "usr/lib/debug/opt/app.debug"] {
        assert!(target.finds("app.debug", place), "{place}");
    }
    assert!(!target.finds("app.debug", "elsewhere/app.debug"));
}

#[test]
fn a_debug_file_with_another_build_id_is_ignored() {
    let target = Target::new("0x0123456789abcdef");
    target
        .dir
        .run("clang++-22 -O2 -g -Wl,--build-id=0xffffffffffffffff app.cc library.cc -o other");
    assert!(!target.finds("other", BY_ID));
    assert!(!target.finds("other", "opt/app.debug"));
}

#[test]
fn without_a_build_id_the_crc_decides() {
    let target = Target::new("none");
    assert!(target.finds("app.debug", "opt/app.debug"));

    let longer = [fs::read(target.dir.path("app.debug")).unwrap(), vec![0]].concat();
    fs::write(target.dir.path("altered"), longer).unwrap();
    assert!(!target.finds("altered", "opt/app.debug"));
}

#[test]
fn links_stay_inside_the_root_and_a_fifo_blocks_nothing() {
    let target = Target::new("0x0123456789abcdef");
    for outside in [target.dir.path("app.debug"), "../../app.debug".into()] {
        symlink(outside, target.place("opt/app.debug")).unwrap();
        assert!(!target.has_debug_info());
    }

    symlink("/inside.debug", target.place("opt/app.debug")).unwrap();
    fs::copy(target.dir.path("app.debug"), target.dir.path("root/inside.debug")).unwrap();
    assert!(target.has_debug_info());

    nix::unistd::mkfifo(&target.place(BY_ID), nix::sys::stat::Mode::S_IRWXU).unwrap();
    assert!(!target.has_debug_info());
}
