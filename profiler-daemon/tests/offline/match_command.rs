//! `memprofd match`, compared with clang's own report.

use std::collections::BTreeSet;

use crate::profile_dir::assert_has;
use crate::programs::BuildDir;
use crate::synthetic;
use crate::tools::{RELEASES, match_lines};

/// Builds `app`, and writes `app.profdata` of it, in which the contexts of `cold_sizes` are cold.
pub fn profile_in(dir: &BuildDir, arguments: &str, cold_sizes: &[u64]) {
    dir.run(&format!("clang++-22 -O2 -g {arguments} -o app"));
    let mut snapshot = dir.profile();
    for context in &mut snapshot.contexts {
        if cold_sizes.contains(&context.stats.mib.total_size) {
            context.stats = synthetic::blocks(1, context.stats.mib.total_size << 20);
            synthetic::watch(&mut context.stats, 1 << 30);
        }
    }
    dir.store("app.snapshot", &snapshot);
    dir.memprofd("merge app.snapshot -o app.profdata");
}

pub fn profiled(arguments: &str, cold_sizes: &[u64]) -> BuildDir {
    let dir = BuildDir::new();
    profile_in(&dir, arguments, cold_sizes);
    dir
}

/// Clang counts frames before most of its inlining, and LLVM 19 does not print them.
fn without_frames(lines: Vec<String>) -> BTreeSet<String> {
    lines.iter().map(|line| line.split(" with ").take(2).collect()).collect()
}

#[test]
fn ids_classes_and_sizes_are_clangs_however_the_operator_is_called() {
    for flags in [
        "",
        "-fno-plt",
        "-no-pie -fuse-ld=lld",
        "-static-libstdc++",
        "-flto -fuse-ld=lld own_new.cc",
    ] {
        let dir = profiled(&format!("app.cc library.cc {flags}"), &[1001, 1005]);
        let printed = dir.memprofd("match app.profdata --binary app").stdout;

        assert_has(
            &printed,
            &["Matched 100.0% of the bytes", "7 of 7", "100.0% of the hintable cold bytes"],
        );
        assert_eq!(dir.memprofd("match app.snapshot --binary app").stdout, printed);
        for release in RELEASES.into_iter().filter(|_| flags.is_empty()) {
            let clangs = dir.clang_matches(release, "app.profdata", "app.cc library.cc");
            assert_eq!(without_frames(match_lines(&printed)), without_frames(clangs));
        }
    }
}

#[test]
fn llvms_own_profile_matches_as_in_clang() {
    let dir = BuildDir::new();
    dir.run_instrumented(22, "app.cc library.cc", &["raw"]);
    dir.run("llvm-profdata-22 merge raw --profiled-binary app -o llvm.profdata");
    dir.run("clang++-22 -O2 -g app.cc library.cc -o plain");
    dir.memprofd("merge raw --binary app -o ours.profdata");

    for (arguments, for_clang) in
        [("llvm.profdata --binary plain", "llvm.profdata"), ("raw --binary app", "ours.profdata")]
    {
        let clangs = without_frames(dir.clang_matches(22, for_clang, "app.cc library.cc"));
        let printed = dir.memprofd(&format!("match {arguments}")).stdout;
        assert_eq!(without_frames(match_lines(&printed)), clangs, "{printed}");
        assert_eq!(clangs.len(), 7);
    }
}

#[test]
fn a_context_is_printed_for_each_depth_of_inlining_that_it_matches() {
    let dir = profiled("chain.cc", &[1030]);

    let printed = dir.memprofd("match app.profdata --binary app").stdout;

    let lines = match_lines(&printed);
    assert_eq!(lines, dir.clang_matches(22, "app.profdata", "chain.cc"));
    assert_eq!(without_frames(lines).len(), 1);
    assert_has(&printed, &["with 1 frames", "with 2 frames", "with 3 frames", "100.0%", "1 of 1"]);
}

#[test]
fn what_does_not_match_is_given_its_cause() {
    let dir = profiled("traps.cc", &[]);
    let printed = dir.memprofd("match app.profdata --binary app --fail-below 34%").stdout;
    assert_has(
        &printed,
        &[
            "Matched 34.5% of the bytes",
            "(32.5%): operator new is reached by a tail call",
            "traps.cc:16, which calls by_tail_call()",
            "(32.9%): they call malloc",
        ],
    );
    assert_eq!(match_lines(&printed), dir.clang_matches(22, "app.profdata", "traps.cc"));
    dir.error_of("match app.profdata --binary app --fail-below 35%");

    let source = String::from_utf8(dir.read("traps.cc")).unwrap();
    dir.write("edited.cc", source.replace("added here.", "added here.\n").as_bytes());
    for (arguments, cause) in [
        ("-g edited.cc", "(34.5%): the function calls operator new on other lines"),
        ("-g -gno-column-info traps.cc", "(34.5%): the call is on its line, but at another column"),
        ("-gmlt traps.cc", "(100.0%): the binary has no debug info"),
        ("-g0 traps.cc", "(100.0%): the binary has no debug info"),
        ("-g chain.cc", "(67.4%): their function is not in the binary"),
    ] {
        dir.run(&format!("clang++-22 -O2 {arguments} -o other"));
        let printed = dir.memprofd("match app.profdata --binary other").stdout;
        assert_has(&printed, &["Matched 0.0%", cause]);
        assert!(dir.clang_matches(22, "app.profdata", arguments).is_empty(), "{arguments}");
    }
}

#[test]
fn a_stripped_binary_matches_with_its_debug_file() {
    let dir = profiled("app.cc library.cc -Wl,--build-id", &[]);
    dir.run("mkdir debug");
    dir.run("objcopy --only-keep-debug app debug/app.debug");
    dir.run("objcopy --strip-all app");
    let printed = dir.memprofd("match app.profdata --binary app --debug-dir debug").stdout;
    assert_has(&printed, &["7 of 7"]);
}

#[test]
fn the_hints_of_a_rebuilt_binary_are_listed() {
    let dir = profiled("app.cc library.cc", &[1001, 1004]);
    dir.run("clang++-22 -O2 -g -c hinted_new.cc");
    let rebuild = |link_options: &str| {
        dir.run(&format!(
            "clang++-22 -O2 -g -flto=thin -fuse-ld=lld -fmemory-profile-use=app.profdata \
             app.cc library.cc hinted_new.o -o rebuilt -Wl,-mllvm,-optimize-hot-cold-new \
             -Wl,-mllvm,-enable-memprof-context-disambiguation {link_options}"
        ));
        dir.memprofd("match app.profdata --binary rebuilt").stdout
    };

    let printed = rebuild("-Wl,-mllvm,-supports-hot-cold-new");

    let hints = |start: &str| -> Vec<_> {
        printed
            .lines()
            .filter_map(|line| Some(line.strip_prefix(start)?.rsplit_once(", in ")?.1))
            .collect()
    };
    assert_eq!(
        BTreeSet::from_iter(hints("  hint 1 (cold): ")),
        ["_Z4makei.memprof.1", "_ZN7Factory5buildEv"].into()
    );
    assert_eq!(hints("  hint 128 (notcold): make(int) at "), ["_Z4makei"]);
    assert_has(&printed, &["7 of 7"]);
    assert_has(&rebuild(""), &["No call to operator new passes a hint"]);
}
