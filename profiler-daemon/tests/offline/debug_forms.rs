//! Every way of packaging debug info must give the same frames as the plain build.

use std::fs::{self, File};
use std::os::unix::fs::symlink;
use std::sync::Arc;

use profiler_profile::snapshot::{Frame, Module};
use profiler_profile::symbolize::{ModuleSource, Settings, Symbolizer};

use crate::programs::{self, BuildDir};
use crate::symbolizer::{frames_at, settings};

/// `./app`, and the frames at every byte of its functions when it is built with plain `-g`.
struct Build {
    dir: BuildDir,
    addresses: Vec<u64>,
    plain: Vec<Vec<Frame>>,
}

impl Build {
    fn new(compiler: &str) -> Self {
        let dir = BuildDir::new();
        dir.run(&format!("{compiler} -O2 -g app.cc library.cc -o app"));
        let own = programs::functions(&dir.path("app")).into_iter();
        let own = own.filter(|(name, _)| name.starts_with("_Z") || name == "main");
        let addresses = own.flat_map(|(_, addresses)| addresses).collect();
        let mut build = Self { dir, addresses, plain: vec![] };
        build.plain = build.frames(&[]);
        assert!(build.plain.iter().any(|frames| frames.len() > 3), "the fixture has deep inlining");
        build
    }

    fn frames(&self, debug_dirs: &[&str]) -> Vec<Vec<Frame>> {
        let app = self.dir.path("app");
        let debug_dirs = debug_dirs.iter().map(|name| self.dir.path(name)).collect();
        let mut symbolizer = Symbolizer::with(Settings { debug_dirs, ..settings() });
        frames_at(&mut symbolizer, &programs::module(&app), programs::source(&app), &self.addresses)
    }

    /// Symbolizes the program as `/opt/app` of a target whose root is the directory `root`.
    fn frames_in_root(&self) -> Vec<Vec<Frame>> {
        let app = self.dir.path("root/opt/app");
        let root = Some(Arc::new(File::open(self.dir.path("root")).unwrap()));
        let module = Module { path: "/opt/app".into(), ..programs::module(&app) };
        let source = ModuleSource { root, ..programs::source(&app) };
        frames_at(&mut Symbolizer::with(settings()), &module, source, &self.addresses)
    }

    fn run(&self, lines: &[&str]) {
        lines.iter().for_each(|line| drop(self.dir.run(line)));
    }

    #[track_caller]
    fn assert_plain(&self, found: Vec<Vec<Frame>>) {
        assert_eq!(found.len(), self.plain.len());
        found.iter().zip(&self.plain).for_each(|(found, plain)| assert_eq!(found, plain));
    }
}

#[track_caller]
fn assert_symbols_alone(found: Vec<Vec<Frame>>) {
    for frames in found {
        assert!(matches!(frames[..], [Frame { source: None, .. }]), "{frames:?}");
    }
}

#[test]
fn compressed_files_are_found_under_any_name_in_a_debug_dir() {
    let build = Build::new("clang++-22");
    build.run(&["mv app whole", "objcopy --strip-all whole app"]);
    assert!(build.frames(&[]).iter().all(Vec::is_empty));
    for format in ["zlib", "zlib-gnu", "zstd"] {
        build.run(&[
            &format!("mkdir -p {format}/deep"),
            &format!(
                "objcopy --only-keep-debug --compress-debug-sections={format} whole {format}/deep/x"
            ),
            &format!("mkfifo {format}/fifo"),
        ]);
        build.assert_plain(build.frames(&[format]));
    }

    let id = hex::encode(programs::module(&build.dir.path("app")).build_id);
    let (first, rest) = id.split_at(2);
    build.run(&[&format!("install -D whole by-id/.build-id/{first}/{rest}.debug")]);
    build.assert_plain(build.frames(&["by-id"]));
}

fn assert_split_dwarf_is_read(compiler: &str, packer: Option<&str>) {
    let build = Build::new(compiler);
    build.run(&[
        &format!("{compiler} -O2 -g -gsplit-dwarf -c app.cc library.cc"),
        &format!("{compiler} app.o library.o -o app"),
    ]);
    build.assert_plain(build.frames(&[]));

    build.run(&["mkdir loose packed", "mv app.dwo library.dwo loose"]);
    assert_symbols_alone(build.frames(&[]));
    build.assert_plain(build.frames(&["loose"]));
    // Each now has the other's id.
    build.run(&["cp loose/app.dwo library.dwo", "cp loose/library.dwo app.dwo"]);
    assert_symbols_alone(build.frames(&[]));

    let Some(packer) = packer else { return };
    build.run(&[&format!("{packer} loose/app.dwo loose/library.dwo -o app.dwp")]);
    build.assert_plain(build.frames(&[]));
    build.run(&["mv app.dwp packed/other.dwp"]);
    build.assert_plain(build.frames(&["packed"]));
}

#[test]
fn split_dwarf_of_clang_is_read() {
    assert_split_dwarf_is_read("clang++-22", Some("llvm-dwp-22"));
}

#[test]
fn split_dwarf_of_gcc_is_read() {
    // binutils' dwp does not support DWARF 5, and LLVM's dwp hangs on the DWARF 5 of g++.
    assert_split_dwarf_is_read("g++", None);
    assert_split_dwarf_is_read("g++ -gdwarf-4", Some("dwp"));
}

#[test]
fn split_files_are_looked_for_inside_the_root() {
    let build = Build::new("clang++-22");
    build.run(&[
        "clang++-22 -O2 -g -gsplit-dwarf -c app.cc library.cc",
        "mkdir -p root/opt",
        "clang++-22 app.o library.o -o root/opt/app",
        "mkfifo root/opt/app.dwp root/opt/app.dwo",
    ]);
    symlink(build.dir.path("library.dwo"), build.dir.path("root/opt/library.dwo")).unwrap();
    assert_symbols_alone(build.frames_in_root());

    let inside = format!("root{}", build.dir.path("").display());
    build.run(&[&format!("install -D -t {inside} app.dwo library.dwo")]);
    build.assert_plain(build.frames_in_root());
}

#[test]
fn what_dwz_moved_out_is_read() {
    let build = Build::new("g++");
    build.run(&["mv app whole", "mkdir debug"]);
    for form in ["", "--dwarf-5"] {
        build.run(&["cp whole app", "cp whole twin", &format!("dwz {form} -m shared app twin")]);
        build.assert_plain(build.frames(&[]));

        build.run(&["mv shared debug/renamed"]);
        assert_symbols_alone(build.frames(&[]));
        build.assert_plain(build.frames(&["debug"]));
    }
}

#[test]
fn a_link_to_dwzs_file_starts_at_the_real_debug_file_inside_the_root() {
    let build = Build::new("g++ -Wl,--build-id=0x0123456789");
    build.run(&[
        "cp app twin",
        "dwz -m shared -M ../shared app twin",
        "mkdir -p root/opt root/store/files root/usr/lib/debug/.build-id/01",
        "objcopy --strip-debug app root/opt/app",
        "objcopy --only-keep-debug app root/store/files/app.debug",
        "ln -s /store/files/app.debug root/usr/lib/debug/.build-id/01/23456789.debug",
    ]);
    symlink(build.dir.path("shared"), build.dir.path("root/store/shared")).unwrap();
    assert_symbols_alone(build.frames_in_root());

    fs::rename(build.dir.path("shared"), build.dir.path("root/store/shared")).unwrap();
    build.assert_plain(build.frames_in_root());
}

#[test]
fn mini_debug_info_gives_function_names() {
    let build = Build::new("clang++-22");
    build.run(&[
        "objcopy --only-keep-debug app mini",
        "objcopy --strip-debug mini",
        "xz mini",
        "objcopy --strip-all --add-section .gnu_debugdata=mini.xz app",
    ]);
    assert_eq!(programs::functions(&build.dir.path("app")), []);

    let named =
        |frames: &Vec<Frame>| vec![crate::synthetic::symbol(&frames.last().unwrap().function)];
    assert_eq!(build.frames(&[]), Vec::from_iter(build.plain.iter().map(named)));
}
