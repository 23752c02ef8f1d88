//! Each cell of the table in docs/allocators.md, and memory that comes from elsewhere.

use std::path::{Path, PathBuf};
use std::process::Command;

use crate::fixtures;
use crate::support::{Lab, Ledger, Process, Recording, memprofd, run, until};

const LIBRARIES: &str = "/usr/lib/x86_64-linux-gnu";
const JEMALLOC: &str = "libjemalloc.so.2";
const TCMALLOC: &str = "libtcmalloc_minimal.so.4";
const MIMALLOC: &str = "libmimalloc.so.2";

#[track_caller]
fn assert_true(recording: &Recording) {
    recording.profile.assert_true_to(&Ledger::printed_in(&recording.run.stdout));
    recording.profile.assert_sites_are_leaves();
}

/// Checks a C and a C++ program, each with and without return probes.
fn check(c_flags: &[&str], cxx_flags: &[&str], preload: &str) {
    for (compiler, source, flags) in
        [("gcc", "family.c", c_flags), ("g++", "operators.cc", cxx_flags)]
    {
        for options in [&[][..], &["--no-return-probes"]] {
            let lab = Lab::new();
            let mut target = Command::new("env");
            target
                .arg(format!("LD_PRELOAD={preload}"))
                .arg(lab.build_with(compiler, source, flags));
            let run = run(&mut lab.record_command(options, &target));
            let profile =
                lab.profiles().into_iter().find(|it| it.exe.starts_with(lab.dir())).unwrap();
            assert_true(&Recording { run, profile });
        }
    }
}

/// Debian's mimalloc is built as C, and aborts where it would throw.
const CANNOT_THROW: &str = "-DNEW_CANNOT_THROW";

#[test]
fn glibc_shared_and_static() {
    check(&[], &[], "");
    check(&["-static"], &["-static"], "");
}

#[test]
fn musl_shared_and_static() {
    for flags in [&[][..], &["-static"]] {
        let lab = Lab::new();
        assert_true(&lab.record(&lab.build_with("musl-gcc", "family.c", flags)));
    }
}

#[test]
fn jemalloc_shared_preloaded_and_static() {
    check(&["-DMALLOCX", "-ljemalloc"], &["-ljemalloc"], "");
    check(&[], &[], JEMALLOC);
    check(&["-DMALLOCX", "-l:libjemalloc_pic.a", "-lm"], &["-l:libjemalloc_pic.a"], "");
}

#[test]
fn tcmalloc_shared_preloaded_and_static() {
    check(&["-DPREFIX=tc_", "-ltcmalloc_minimal"], &["-ltcmalloc_minimal"], "");
    check(&[], &[], TCMALLOC);
    check(&["-l:libtcmalloc_minimal.a", "-lstdc++", "-lm"], &["-l:libtcmalloc_minimal.a"], "");
}

#[test]
fn mimalloc_shared_preloaded_and_static() {
    check(&["-DPREFIX=mi_", "-lmimalloc"], &[CANNOT_THROW, "-lmimalloc"], "");
    check(&[], &[CANNOT_THROW], MIMALLOC);
    let lab = Lab::new();
    let archive = static_mimalloc();
    assert_true(&lab.record(&lab.build_with(
        "gcc",
        "family.c",
        &["-DPREFIX=mi_", archive.to_str().unwrap()],
    )));
}

/// Debian has no static mimalloc, so this finds the one that the `libmimalloc-sys` crate built.
fn static_mimalloc() -> PathBuf {
    let pattern = Path::new(memprofd().get_program())
        .with_file_name("build/libmimalloc-sys-*/out/libmimalloc.a");
    glob::glob(pattern.to_str().unwrap())
        .unwrap()
        .next()
        .expect("cargo has built libmimalloc.a")
        .unwrap()
}

fn jemalloc_with_prefix(lab: &Lab, prefix: &str) -> String {
    let archive = lab.path("libprefixed.a").display().to_string();
    let names = "malloc calloc realloc free posix_memalign aligned_alloc memalign valloc mallocx rallocx xallocx dallocx sdallocx";
    let mut objcopy = Command::new("objcopy");
    objcopy.args(names.split(' ').map(|name| format!("--redefine-sym={name}={prefix}{name}")));
    run(objcopy.arg(format!("{LIBRARIES}/libjemalloc_pic.a")).arg(&archive));
    archive
}

#[test]
fn jemalloc_with_a_prefix() {
    for prefix in ["je_", "own_"] {
        let lab = Lab::new();
        let flags = [
            &format!("-DPREFIX={prefix}"),
            "-DMALLOCX",
            &jemalloc_with_prefix(&lab, prefix),
            "-lm",
        ];
        assert_true(&lab.record(&lab.build_with("gcc", "family.c", &flags)));
    }
}

#[test]
fn rust_with_jemalloc_and_with_mimalloc() {
    for allocator in ["jemalloc", "mimalloc"] {
        let lab = Lab::new();
        let archive = match allocator {
            "jemalloc" => jemalloc_with_prefix(&lab, "_rjem_"),
            _ => static_mimalloc().display().to_string(),
        };
        let flags = ["--cfg", allocator, &format!("-Clink-args={archive} -lm -lc")];
        lab.record(&lab.build_with("rustc", "collections.rs", &flags)).assert_true_to_ledger();
    }
}

#[test]
fn every_kind_of_link_reads_results_at_function_exits() {
    for links in ["multi", "perf"] {
        let lab = Lab::new();
        let program = lab.build_with("g++", "operators.cc", &["-ljemalloc"]);
        assert_true(&lab.record_with(&["--links", links], &Command::new(program)));
    }
}

#[test]
fn a_programs_own_operator_new_and_a_users_function_specs_count_once() {
    let lab = Lab::new();
    let specs = ["--allocator", "pool_get:size=1", "--allocator", "pool_put:pointer=1"];
    let recording = lab.record_with(&specs, &Command::new(lab.build("g++", "pools.cc")));
    assert_true(&recording);
    assert_eq!(recording.profile.mapped_bytes, Some(0), "the operator's arena");
    assert!(recording.profile.live_bytes < 1 << 20, "the pool's arena counts too");
}

#[test]
fn own_mappings_are_a_kind_apart_and_the_allocators_are_not_counted() {
    for flags in [&[][..], &["-ljemalloc"], &["-ltcmalloc_minimal"], &["-static"]] {
        let lab = Lab::new();
        let mut target = Command::new(lab.build_with("gcc", "mappings.c", flags));
        let recording =
            lab.record_with(&[], target.args(flags.iter().filter(|&&it| it == "-static")));
        assert_true(&recording);
        let profile = recording.profile;
        assert_eq!(profile.mapped_bytes, Some((3 + 500 + 82 + 5) * 4096), "{flags:?}");
        assert_eq!(
            (&*profile.context_of("site_fixed").kind, profile.live_bytes >> 20),
            ("mmap", 40)
        );
        let text = run(memprofd().arg("report").arg(lab.output_dir())).stdout;
        assert!(text.contains("2.0 MiB still mapped, of 2.0 MiB in 1 call  site_moved"), "{text}");
    }
}

#[test]
fn a_program_without_a_known_allocator_is_refused_with_the_reason() {
    let lab = Lab::new();
    let program = lab.build_with("gcc", "family.c", &["-static", "-s"]);
    let said = run(&mut lab.record_command(&[], &Command::new(program))).stderr;
    assert!(said.contains("needs its symbol table"), "{said}");
    assert_eq!(std::fs::read_dir(lab.output_dir()).unwrap().count(), 0);
}

/// jemalloc's size class for a request.
fn size_class(size: u64) -> u64 {
    let step = if size <= 8 { 8 } else { (size.next_power_of_two() / 8).max(16) };
    size.next_multiple_of(step)
}

#[test]
fn the_growth_of_redis_is_that_of_its_own_count() {
    let lab = Lab::new();
    let socket = lab.path("redis.socket");
    let mut server = Command::new("redis-server");
    server.args(["--port", "0", "--save", "", "--unixsocket"]).arg(&socket).current_dir(lab.dir());
    let server = Process::start(&mut server);
    until(|| socket.exists().then_some(()));
    let used_memory = || -> u64 {
        let info = run(Command::new("redis-cli").arg("-s").arg(&socket).args(["info", "memory"]));
        fixtures::figure(&info.stdout, "used_memory:").unwrap()
    };

    let attach = lab.attach(&server, &[]);
    let before = used_memory();
    let load =
        ["-q", "-n", "40000", "-r", "1000000", "-d", "150", "-P", "16", "-t", "set,get,sadd"];
    run(Command::new("redis-benchmark").arg("-s").arg(&socket).args(load));
    let growth = (used_memory() - before) as f64;
    attach.signal(nix::sys::signal::Signal::SIGINT);
    attach.finish().succeeded();

    let profile = lab.profile();
    profile.assert_exact();
    let live = profile.contexts.iter().filter(|it| it.live_count > 0);
    let rounded: u64 =
        live.map(|it| it.live_count * size_class(it.live_bytes / it.live_count)).sum();
    eprintln!("used_memory grew by {growth}; live {}, rounded {rounded}", profile.live_bytes);
    assert!(growth > 5e6 && (rounded as f64 / growth - 1.0).abs() < 0.05);
}

#[test]
fn the_live_bytes_of_redis_7_and_8_are_within_5_percent_of_its_own_count() {
    for program in ["redis-server".to_owned(), fixtures::current_allocators("bin/redis-server")] {
        let lab = Lab::new();
        let socket = lab.path("redis.socket");
        let mut server = Command::new(&program);
        server
            .args(["--port", "0", "--save", "", "--dir"])
            .arg(lab.dir())
            .arg("--unixsocket")
            .arg(&socket);
        let record = Process::start(&mut lab.record_command(&["--ring-size", "128MiB"], &server));
        until(|| socket.exists().then_some(()));
        let load =
            ["-q", "-n", "6000", "-r", "1000000", "-d", "2000", "-P", "16", "-t", "set,get,sadd"];
        run(Command::new("redis-benchmark").arg("-s").arg(&socket).args(load));
        let ask = |words: [&str; 2]| {
            run(Command::new("redis-cli").arg("-s").arg(&socket).args(words)).stdout
        };
        // The first answer makes the buffers that the second one counts.
        let [_, info] = [(); 2].map(|()| ask(["info", "memory"]));
        let used: f64 = fixtures::figure(&info, "used_memory:").unwrap();
        ask(["shutdown", "nosave"]);
        record.finish().succeeded();

        let profile = lab.profiles().into_iter().max_by_key(|it| it.live_bytes).unwrap();
        profile.assert_exact();
        eprintln!("{program}: used_memory {used}, live {}", profile.live_bytes);
        assert!(used > 1e7 && (profile.live_bytes as f64 / used - 1.0).abs() < 0.05);
    }
}
