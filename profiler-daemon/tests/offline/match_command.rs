//! `memprofd match`, beside clang's own report.

use std::collections::BTreeSet;

use crate::made_up;
use crate::programs::Workshop;
use crate::shelf::assert_has;
use crate::workbench::{RELEASES, match_lines};

/// Builds `app`, and writes `app.profdata` of it, in which the contexts of `cold_sizes` are cold.
fn profiled(arguments: &str, cold_sizes: &[u64]) -> Workshop {
    let shop = Workshop::new();
    shop.run(&format!("clang++-22 -O2 -g {arguments} -o app"));
    let mut snapshot = shop.profile();
    for context in &mut snapshot.contexts {
        if cold_sizes.contains(&context.stats.mib.total_size) {
            context.stats = made_up::blocks(1, context.stats.mib.total_size << 20);
            made_up::watch(&mut context.stats, 1 << 30);
        }
    }
    shop.store("app.snapshot", &snapshot);
    shop.memprofd("merge app.snapshot -o app.profdata");
    shop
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
        let shop = profiled(&format!("app.cc library.cc {flags}"), &[1001, 1005]);
        let said = shop.memprofd("match app.profdata --binary app").stdout;

        assert_has(&said, &["Matched 100.0% of the bytes", "7 of 7", "100.0% of the cold bytes"]);
        assert_eq!(shop.memprofd("match app.snapshot --binary app").stdout, said);
        for release in RELEASES.into_iter().filter(|_| flags.is_empty()) {
            let clangs = shop.clang_matches(release, "app.profdata", "app.cc library.cc");
            assert_eq!(without_frames(match_lines(&said)), without_frames(clangs));
        }
    }
}

#[test]
fn llvms_own_profile_matches_as_in_clang() {
    let shop = Workshop::new();
    shop.run_instrumented(22, "app.cc library.cc", &["raw"]);
    shop.run("llvm-profdata-22 merge raw --profiled-binary app -o llvm.profdata");
    shop.run("clang++-22 -O2 -g app.cc library.cc -o plain");
    shop.memprofd("merge raw --binary app -o ours.profdata");

    for (arguments, for_clang) in
        [("llvm.profdata --binary plain", "llvm.profdata"), ("raw --binary app", "ours.profdata")]
    {
        let clangs = without_frames(shop.clang_matches(22, for_clang, "app.cc library.cc"));
        let said = shop.memprofd(&format!("match {arguments}")).stdout;
        assert_eq!(without_frames(match_lines(&said)), clangs, "{said}");
        assert_eq!(clangs.len(), 7);
    }
}

#[test]
fn a_context_is_printed_for_each_depth_of_inlining_that_it_matches() {
    let shop = profiled("chain.cc", &[1030]);

    let said = shop.memprofd("match app.profdata --binary app").stdout;

    let lines = match_lines(&said);
    assert_eq!(lines, shop.clang_matches(22, "app.profdata", "chain.cc"));
    assert_eq!(without_frames(lines).len(), 1);
    assert_has(&said, &["with 1 frames", "with 2 frames", "with 3 frames", "100.0%", "1 of 1"]);
}

#[test]
fn what_does_not_match_is_given_its_trap() {
    let shop = profiled("traps.cc", &[]);
    let said = shop.memprofd("match app.profdata --binary app --fail-below 34%").stdout;
    assert_has(
        &said,
        &[
            "Matched 34.5% of the bytes",
            "(32.5%): operator new is reached by a tail call",
            "traps.cc:16, which calls by_tail_call()",
            "(32.9%): they call malloc",
        ],
    );
    assert_eq!(match_lines(&said), shop.clang_matches(22, "app.profdata", "traps.cc"));
    shop.refusal("match app.profdata --binary app --fail-below 35%");

    let source = String::from_utf8(shop.read("traps.cc")).unwrap();
    shop.write("edited.cc", source.replace("added here.", "added here.\n").as_bytes());
    for (arguments, trap) in [
        ("-g edited.cc", "(34.5%): the function calls operator new on other lines"),
        ("-g -gno-column-info traps.cc", "(34.5%): the call is on its line, but at another column"),
        ("-gmlt traps.cc", "(100.0%): the binary has no debug info"),
        ("-g0 traps.cc", "(100.0%): the binary has no debug info"),
        ("-g chain.cc", "(67.4%): their function is not in the binary"),
    ] {
        shop.run(&format!("clang++-22 -O2 {arguments} -o other"));
        let said = shop.memprofd("match app.profdata --binary other").stdout;
        assert_has(&said, &["Matched 0.0%", trap]);
        assert!(shop.clang_matches(22, "app.profdata", arguments).is_empty(), "{arguments}");
    }
}

#[test]
fn a_stripped_binary_matches_with_its_debug_file() {
    let shop = profiled("app.cc library.cc -Wl,--build-id", &[]);
    shop.run("mkdir debug");
    shop.run("objcopy --only-keep-debug app debug/app.debug");
    shop.run("objcopy --strip-all app");
    let said = shop.memprofd("match app.profdata --binary app --debug-dir debug").stdout;
    assert_has(&said, &["7 of 7"]);
}

#[test]
fn the_hints_of_a_rebuilt_binary_are_listed() {
    let shop = profiled("app.cc library.cc", &[1001, 1004]);
    shop.run("clang++-22 -O2 -g -c hinted_new.cc");
    let rebuild = |link_options: &str| {
        shop.run(&format!(
            "clang++-22 -O2 -g -flto=thin -fuse-ld=lld -fmemory-profile-use=app.profdata \
             app.cc library.cc hinted_new.o -o rebuilt -Wl,-mllvm,-optimize-hot-cold-new \
             -Wl,-mllvm,-enable-memprof-context-disambiguation {link_options}"
        ));
        shop.memprofd("match app.profdata --binary rebuilt").stdout
    };

    let said = rebuild("-Wl,-mllvm,-supports-hot-cold-new");

    let hints = |start: &str| -> Vec<_> {
        said.lines()
            .filter_map(|line| Some(line.strip_prefix(start)?.rsplit_once(", in ")?.1))
            .collect()
    };
    assert_eq!(
        BTreeSet::from_iter(hints("  hint 1 (cold): ")),
        ["_Z4makei.memprof.1", "_ZN7Factory5buildEv"].into()
    );
    assert_eq!(hints("  hint 128 (notcold): make(int) at "), ["_Z4makei"]);
    assert_has(&said, &["7 of 7"]);
    assert_has(&rebuild(""), &["No call to operator new passes a hint"]);
}
