//! What the outputs make of Python frames.

use std::fs;

use super::*;

const POOLS: &str = "start it with PYTHONMALLOC=malloc";

#[test]
fn the_report_says_what_pymalloc_hides_and_its_cure_shows_the_objects() {
    let source = "kept = []\nfor n in range(5000):\n    kept.append(bytes(300))";
    for (allocator, objects) in [("pymalloc", 0), ("malloc", 5000)] {
        let (lab, mut python) = (Lab::new(), Command::new(DEBIAN));
        let (profile, _) = record(
            &lab,
            &["--in-process"],
            python.args(["-c", source]).env("PYTHONMALLOC", allocator),
        );
        let is_object =
            |it: &&Context| it.max_size == 333 && it.python_stack() == "<module> <string>:3";
        assert_eq!(
            profile.contexts.iter().filter(is_object).map(|it| it.alloc_count).sum::<u64>(),
            objects
        );
        let text = run(memprofd().arg("report").arg(lab.output_dir())).stdout;
        assert_eq!(
            (profile.python.uses_malloc, text.contains(POOLS)),
            (objects > 0, objects == 0),
            "{text}"
        );
    }
}

#[test]
fn the_site_is_the_python_line_or_the_users_own_extension_and_llvm_gets_only_native_frames() {
    let lab = Lab::new();
    let flags = ["-shared", "-fPIC", "-isystem/usr/include/python3.11"];
    fs::rename(
        lab.build_with("gcc", "python_extension.c", &flags),
        lab.path("python_extension.so"),
    )
    .unwrap();
    let source = "
import python_extension
def helper(size): return bytes(size)
def python_caller(): return helper(2 << 20), python_extension.make_buffer()
python_caller()";
    record(&lab, &[], Command::new(DEBIAN).args(["-c", source]).env("PYTHONPATH", lab.dir()));
    let sites = |options: &[&str]| {
        let profile = Profile::read(&lab.output_dir(), options);
        let large = profile.contexts.iter().filter(|it| it.max_size > 1 << 20);
        Vec::from_iter(large.map(|it| it.frames[it.site].name())).join(" ")
    };
    assert_eq!(sites(&[]), "helper make_buffer");
    let text = run(memprofd().arg("report").arg(lab.output_dir())).stdout;
    let stack = "> helper  <string>:3\n      python_caller  <string>:4\n      <module>  <string>:5\n      … ";
    assert!(
        text.split(stack).nth(1).unwrap().lines().next().unwrap().ends_with(" native frames"),
        "{text}"
    );
    assert_eq!(
        sites(&["--wrapper", "helper", "--wrapper", "make_buffer"]),
        "python_caller python_caller"
    );

    let shown = run(Command::new("llvm-profdata-22")
        .args(["show", "--memory"])
        .arg(lab.output_file(".profdata")))
    .stdout;
    let has = |function| shown.contains(&format!("{:x}", profiler_memprof::hash::guid(function)));
    assert_eq!((has("make_buffer"), has("python_caller")), (true, false), "{shown}");
}

#[test]
fn a_free_threaded_build_is_not_told_to_set_the_variable_that_would_stop_it() {
    let lab = Lab::new();
    record(&lab, &["--in-process"], Command::new(conda_forge("3.14t")).args(["-c", "pass"]));
    let text = run(memprofd().arg("report").arg(lab.output_dir())).stdout;
    assert!(
        text.contains("keeps all its objects in pools") && !text.contains("PYTHONMALLOC"),
        "{text}"
    );
}

#[test]
fn code_from_the_jit_compiler_keeps_its_python_line_as_the_site() {
    let source =
        "import sys\nfor _ in range(20000):\n    bytes(2000)\nassert sys._jit.is_enabled()";
    let mut python = Command::new(conda_forge("3.14"));
    let (profile, _) =
        record(&Lab::new(), &["--in-process"], python.args(["-c", source]).env("PYTHON_JIT", "1"));
    let at_line = |it: &&Context| it.max_size == 2033 && it.frames[it.site].line == Some(3);
    assert_eq!(
        profile.contexts.iter().filter(at_line).map(|it| it.alloc_count).sum::<u64>(),
        20000
    );
}

#[test]
fn a_wrapper_with_a_slash_skips_the_python_frames_of_those_files() {
    let (lab, source) = (Lab::new(), "import json\njson.loads('[' + '1,' * 200000 + '1]')");
    record(&lab, &["--in-process"], Command::new(DEBIAN).args(["-c", source]));
    let site_file = |options: &[&str]| {
        let context = Profile::read(&lab.output_dir(), options).contexts.remove(0);
        context.frames[context.site].file.clone().unwrap()
    };
    assert_eq!(site_file(&[]), "/usr/lib/python3.11/json/decoder.py");
    assert_eq!(site_file(&["--wrapper", "/usr/lib/python3*"]), "<string>");
}
