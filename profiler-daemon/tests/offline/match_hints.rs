//! What `memprofd match` says of the cold hint, compared with what the allocator receives.

use std::collections::BTreeSet;

use crate::match_command::{profile_in, profiled};
use crate::profile_dir::assert_has;
use crate::programs::BuildDir;
use crate::tools::RELEASES;

const SOURCES: &str = "routes.cc routes_library.cc";
const COLD: [u64; 10] = [1001, 1003, 1005, 1007, 1009, 1011, 1013, 1015, 1017, 1019];
/// By `malloc`, and inside libstdc++.
const UNHINTABLE: [u64; 2] = [1011, 1015];
const LINK_OPTIONS: [&str; 3] = [
    "-Wl,-mllvm,-enable-memprof-context-disambiguation",
    "-Wl,-mllvm,-optimize-hot-cold-new",
    "-Wl,-mllvm,-supports-hot-cold-new",
];
const MATCH: &str = "match app.profdata --binary rebuilt";

fn link(dir: &BuildDir, release: u32, arguments: &str) {
    dir.run(&format!("clang++-{release} -O2 -g -c hinted_new.cc"));
    dir.run(&format!(
        "clang++-{release} -O2 -g -flto=thin -fuse-ld=lld -fmemory-profile-use=app.profdata \
         {arguments} hinted_new.o -o rebuilt"
    ));
}

fn rebuild(dir: &BuildDir, release: u32, arguments: &str) {
    link(dir, release, &format!("{arguments} {}", LINK_OPTIONS.join(" ")));
}

/// The sizes for which the running program passes a hint below 128.
fn hinted_cold(dir: &BuildDir) -> BTreeSet<u64> {
    let printed = String::from_utf8(dir.run("env ./rebuilt").stdout).unwrap();
    let blocks = printed.lines().map(|line| line.split_once(' ').unwrap());
    let cold = blocks.filter(|(_, hint)| hint.parse::<u8>().unwrap() < 128);
    cold.map(|(size, _)| size.parse().unwrap()).collect()
}

/// The share of the hintable cold bytes that these sizes make, in tenths of a percent.
fn permille(sizes: &BTreeSet<u64>) -> u64 {
    let hintable = COLD.iter().filter(|size| !UNHINTABLE.contains(size));
    1000 * COLD.iter().filter(|it| sizes.contains(it)).sum::<u64>() / hintable.sum::<u64>()
}

fn percent(permille: u64) -> String {
    format!("{}.{}%", permille / 10, permille % 10)
}

/// Checks the share and the gate against a run. Returns the report and the sizes that were hinted.
fn assert_true_to_run(dir: &BuildDir, options: &str) -> (String, BTreeSet<u64>) {
    let sizes = hinted_cold(dir);
    let (below, above) = (percent(permille(&sizes)), percent(permille(&sizes) + 1));
    let printed = dir.memprofd(&format!("{MATCH} {options}")).stdout;
    assert_has(&printed, &[&format!("The cold hint arrives for {below} of the hintable")]);
    let is_exact = sizes.iter().all(|size| COLD.contains(size));
    assert_eq!(printed.contains("No other context of the profile gets it"), is_exact, "{printed}");

    if !sizes.is_empty() {
        dir.memprofd(&format!("{MATCH} {options} --fail-cold-below {below}"));
    }
    let error = dir.error_of(&format!("{MATCH} {options} --fail-cold-below {above}")).stderr;
    assert_has(&error, &["of the hintable cold bytes get the cold hint"]);
    (printed, sizes)
}

/// Checks that the paragraph of a cause has this heading, and names this function.
fn assert_cause(printed: &str, heading: &str, cause: &str, function: &str) {
    let is_it = |it: &&str| it.starts_with(heading) && it.contains(cause);
    let paragraph = printed.split("\n\n").find(is_it);
    assert!(paragraph.is_some_and(|it| it.contains(function)), "{heading}, {cause}:\n{printed}");
}

#[test]
fn the_share_is_what_the_allocator_receives_and_the_rest_has_its_cause() {
    let dir = profiled(SOURCES, &COLD);
    for release in RELEASES {
        rebuild(&dir, release, SOURCES);

        let (printed, sizes) = assert_true_to_run(&dir, "");

        assert!(sizes.is_superset(&[1001, 1003, 1005, 1017].into()), "{sizes:?}");
        assert_cause(&printed, "Not hinted", "in a scope with a destructor", "around_inlined()");
        assert_cause(&printed, "Not hinted", "no chain of direct calls", "behind_pointer(int)");
        assert_cause(&printed, "Not hinted", "their `new` passes no hint", "by_operator()");
        assert_cause(&printed, "Cold, but not hintable", "they call malloc", "by_string()");
    }
}

#[test]
fn the_share_is_true_however_the_program_is_built() {
    let dir = profiled(SOURCES, &COLD);
    for flags in ["-Os", "-O3 -fno-plt", "-fno-optimize-sibling-calls", "-static", "-flto=full"] {
        rebuild(&dir, 22, &format!("{SOURCES} {flags}"));
        assert_true_to_run(&dir, "");
    }
}

#[test]
fn each_cure_brings_its_hint() {
    let dir = profiled(SOURCES, &COLD);
    rebuild(&dir, 22, SOURCES);
    let before = hinted_cold(&dir);
    for (cure, size) in [
        ("-fno-exceptions", 1007),
        ("-mllvm -optimize-hot-cold-new -mllvm -memprof-ambiguous-attributes=false", 1019),
        ("-Wl,-mllvm,-optimize-nobuiltin-hot-cold-new-new", 1013),
    ] {
        rebuild(&dir, 22, &format!("{SOURCES} {cure}"));
        let (_, sizes) = assert_true_to_run(&dir, "");
        assert!(sizes.contains(&size) && !before.contains(&size), "{cure}: {before:?} {sizes:?}");
        assert!(sizes.is_superset(&before), "{cure}: {before:?} {sizes:?}");
    }
}

#[test]
fn a_string_is_hinted_from_cxx_20_on() {
    let sources = format!("{SOURCES} -std=c++20");
    let dir = profiled(&sources, &[1015]);
    rebuild(&dir, 22, &sources);

    assert_eq!(hinted_cold(&dir), [1015].into());
    dir.memprofd(&format!("{MATCH} --fail-cold-below 100%"));
}

#[test]
fn bytes_that_are_not_cold_but_get_the_cold_hint_are_reported() {
    let dir = profiled(SOURCES, &COLD);
    // Nearly all bytes of each shared `new` are cold.
    rebuild(&dir, 22, &format!("{SOURCES} -mllvm -memprof-matching-cold-threshold=90"));

    let (printed, sizes) = assert_true_to_run(&dir, "");

    assert!(sizes.is_superset(&[1004, 1006, 1009, 1010, 1018].into()), "{sizes:?}");
    assert_has(&printed, &["Not cold, but hinted cold: 3.9 KiB (100.0%)"]);
}

#[test]
fn the_cold_hint_may_have_another_value() {
    let dir = profiled(SOURCES, &COLD);
    rebuild(&dir, 22, &format!("{SOURCES} -Wl,-mllvm,-cold-new-hint-value=0"));
    let (printed, sizes) = assert_true_to_run(&dir, "");
    assert!(sizes.contains(&1003) && printed.contains("hint 0 (cold)"), "{printed}");
    assert_true_to_run(&dir, "--cold-hint-value 0");

    rebuild(&dir, 22, SOURCES);
    let printed = dir.error_of(&format!("{MATCH} --cold-hint-value 0 --fail-cold-below 1%")).stdout;
    assert_has(&printed, &["arrives for 0.0%", "another cold hint than --cold-hint-value"]);
}

#[test]
fn a_forgotten_link_option_fails_the_gate() {
    let dir = profiled(SOURCES, &COLD);
    let [clones, rewrites, supports] = LINK_OPTIONS;
    for options in [[clones, rewrites], [clones, supports]] {
        link(&dir, 22, &format!("{SOURCES} {}", options.join(" ")));
        assert!(hinted_cold(&dir).is_empty());
        let failed = dir.error_of(&format!("{MATCH} --fail-cold-below 0.01%"));
        assert_has(&failed.stderr, &["the binary passes no hint"]);
        assert_has(&failed.stdout, &["No hint has arrived", "-supports-hot-cold-new"]);
    }

    link(&dir, 22, &format!("{SOURCES} {rewrites} {supports}"));
    let (printed, sizes) = assert_true_to_run(&dir, "");
    assert!(sizes.contains(&1001) && !sizes.contains(&1003), "{sizes:?}");
    assert_cause(&printed, "Not hinted", "no clone separates them", "disambiguation");
}

#[test]
fn thresholds_that_clang_did_not_have_are_found_out() {
    let dir = profiled(SOURCES, &COLD);
    rebuild(&dir, 22, &format!("{SOURCES} -mllvm -memprof-ave-lifetime-cold-threshold=1000"));
    let (printed, sizes) = assert_true_to_run(&dir, "");
    assert!(sizes.is_empty());
    assert_cause(&printed, "Not hinted", "a hint that is not cold", "the same thresholds");
}

#[test]
fn the_gate_fails_without_cold_bytes_to_hint_and_with_files_left_out() {
    let dir = profiled(SOURCES, &COLD);
    rebuild(&dir, 22, SOURCES);
    let gate = "--binary rebuilt --fail-cold-below 1%";
    let error = dir.error_of(&format!("match app.profdata {gate} --cold-lifetime 1h")).stderr;
    assert_has(&error, &["the profile has no cold bytes"]);

    let snapshot = dir.read("app.snapshot");
    dir.write("many/whole.snapshot", &snapshot);
    dir.memprofd(&format!("match many {gate}"));
    dir.write("many/cut.snapshot", &snapshot[..snapshot.len() / 2]);
    assert_has(&dir.error_of(&format!("match many {gate}")).stderr, &["files are left out"]);

    let dir = profiled(SOURCES, &UNHINTABLE);
    rebuild(&dir, 22, SOURCES);
    let error = dir.error_of(&format!("match app.profdata {gate}")).stderr;
    assert_has(&error, &["none of the cold bytes can be hinted"]);
}

#[test]
fn a_plain_build_gets_a_prediction_which_passes_no_gate() {
    let dir = profiled(SOURCES, &COLD);
    // Machine code does not tell a direct call of the operator from a `new` expression.
    rebuild(&dir, 22, &format!("{SOURCES} -Wl,-mllvm,-optimize-nobuiltin-hot-cold-new-new"));

    let printed = dir.error_of("match app.profdata --binary app --fail-cold-below 1%").stdout;

    let share = percent(permille(&hinted_cold(&dir)));
    assert_has(&printed, &[&format!("Prediction: a rebuild would hint {share} of the hintable")]);
    assert_cause(&printed, "Would not be hinted", "in a scope with a destructor", "inlined_late()");
    assert_cause(&printed, "Would not be hinted", "no chain of direct calls", "behind_pointer");
}

#[test]
fn hints_are_followed_after_an_edit_to_a_caller() {
    let dir = profiled(SOURCES, &COLD);
    let source = String::from_utf8(dir.read("routes.cc")).unwrap();
    for (old, new) in [("added here.", "added here.\n"), ("{ relay(1003)", "{\n relay(1003)")] {
        dir.write("edited.cc", source.replace(old, new).as_bytes());
        rebuild(&dir, 22, "edited.cc routes_library.cc");
        assert_true_to_run(&dir, "");
    }
}

#[test]
fn the_bytes_of_a_renamed_function_count_as_lost() {
    let dir = profiled(SOURCES, &COLD);
    rebuild(&dir, 22, &format!("{SOURCES} -Dalone=renamed"));
    let (printed, sizes) = assert_true_to_run(&dir, "");
    assert!(!sizes.contains(&1001));
    assert_cause(&printed, "Not hinted", "their function is not in the binary", "another --binary");
}

#[test]
fn hints_are_followed_in_a_stripped_binary_with_its_debug_file() {
    let dir = profiled(SOURCES, &COLD);
    for release in RELEASES {
        rebuild(&dir, release, &format!("{SOURCES} -Wl,--build-id"));
        dir.run("mkdir -p debug");
        dir.run("objcopy --only-keep-debug rebuilt debug/rebuilt.debug");
        dir.run("objcopy --strip-all rebuilt");
        assert_true_to_run(&dir, "--debug-dir debug");
    }
}

#[test]
fn hints_are_followed_in_a_shared_library_and_count_apart_without_it() {
    let dir = BuildDir::new();
    let library = format!("{SOURCES} -Dmain=run -shared -fPIC");
    dir.write("main.cc", b"int run(); int main() { return run() != 0; }");
    dir.run(&format!("clang++-22 -O2 -g {library} -o libroutes.so"));
    let program = format!("main.cc {}", dir.path("libroutes.so").display());
    profile_in(&dir, &program, &COLD);
    rebuild(&dir, 22, &library);
    dir.run("mv rebuilt libroutes.so");
    dir.run("cp app rebuilt");

    assert_true_to_run(&dir, "--binary libroutes.so");
    assert_cause(&dir.memprofd(MATCH).stdout, "Cold, but not", "inside a shared library", "run()");
}

#[test]
fn llvms_own_profile_matches_where_the_link_has_inlined() {
    let dir = BuildDir::new();
    dir.run_instrumented(22, SOURCES, &["raw"]);
    dir.run("llvm-profdata-22 merge raw --profiled-binary app -o app.profdata");
    // No block is accessed, so all are cold.
    rebuild(&dir, 22, &format!("{SOURCES} -mllvm -memprof-ave-lifetime-cold-threshold=0"));
    assert!(hinted_cold(&dir).is_superset(&[1017, 1018].into()));

    let printed = dir.memprofd(&format!("{MATCH} --cold-lifetime 0s")).stdout;

    assert_has(&printed, &["hint 1 (cold): from_other_file(int)", "in _Z13cold_importerv"]);
    assert!(!printed.contains("largest: from_other_file"), "{printed}");
}
