//! Each version and kind of build, under the kernel programs and under both of the shim's walks.

use std::fs;

use profiler_common::python::{LAYOUTS, Layout};

use super::*;

const MODES: [&[&str]; 3] =
    [&["--exact"], &["--in-process"], &["--in-process", "--sample", "2KiB"]];

fn assert_has_frames(lab: &Lab, python: Command) {
    let python = running_frames(python);
    let [probed, inside, _] = MODES.map(|mode| {
        let (profile, printed) = record(lab, mode, &python);
        profile.assert_has_stacks(stacks_in(&printed));
        let mut frames = profile.contexts.iter().flat_map(|it| &it.frames);
        assert!(frames.all(|it| !it.name().contains("unknown Python")), "{mode:?}");
        let is_printed = |it: &Context| stacks_in(&printed).any(|stack| stack == it.python_stack());
        let large =
            profile.contexts.into_iter().filter(|it| it.kind == "heap" && it.max_size >= 32 << 10);
        BTreeMap::from_iter(large.filter(is_printed).map(|it| (it.frames, it.alloc_count)))
    });
    // The two walks share little but the layouts, and must agree on every frame and its place.
    assert!(probed == inside, "{python:?}");
}

#[test]
fn debians_stripped_program_has_frames() {
    let (lab, mut python) = (Lab::new(), Command::new(DEBIAN));
    let (profile, printed) = record(
        &lab,
        &["--in-process"],
        running_frames(Command::new(DEBIAN)).env("PYTHONMALLOC", "malloc"),
    );
    profile.assert_has_stacks(stacks_in(&printed));
    python.env("PYTHONMALLOC", "pymalloc");
    assert_has_frames(&lab, python);
}

#[test]
fn a_library_that_is_loaded_late_has_frames() {
    let (lab, prefix) = (Lab::new(), fixtures::python_prefix("3.14"));
    let host = lab.build("gcc", "python_host.c");
    for (library, home) in [
        ("libpython3.11.so.1.0".into(), "/usr".into()),
        (prefix.join("lib/libpython3.14.so"), prefix),
    ] {
        let mut python = Command::new(&host);
        python.arg::<PathBuf>(library).env::<_, PathBuf>("PYTHONHOME", home);
        assert_has_frames(&lab, python);
    }
}

#[test]
fn each_of_conda_forges_builds_has_frames_when_it_is_stripped() {
    for version in ["3.12", "3.13", "3.13t", "3.14t"] {
        let lab = Lab::new();
        run(Command::new("strip").arg("-o").arg(lab.path("python")).arg(conda_forge(version)));
        let mut python = Command::new(lab.path("python"));
        python.env("PYTHONHOME", fixtures::python_prefix(version));
        assert_has_frames(&lab, python);
    }
}

#[test]
fn an_unknown_version_has_native_frames_and_says_so() {
    let lab = Lab::new();
    fixtures::copy_python_of_unknown_version(DEBIAN.as_ref(), &lab.path("python")).unwrap();
    for mode in MODES {
        let (profile, _) = record(&lab, mode, &running_frames(Command::new(lab.path("python"))));
        assert_eq!((&profile.python.version[..5], profile.python.has_frames), ("3.99.", false));
        let frames = Vec::from_iter(profile.contexts.iter().flat_map(|it| &it.frames));
        assert!(frames.iter().any(|it| it.name() == "_PyEval_EvalFrameDefault"));
        assert!(!frames.iter().any(|it| it.is_python()));
    }
    let text = run(memprofd().arg("report").arg(lab.output_dir())).stdout;
    assert!(text.contains("whose frames memprofd cannot read"), "{text}");
}

#[test]
fn the_layouts_are_those_of_the_headers() {
    let lab = Lab::new();
    for (layout, version) in LAYOUTS.iter().zip(["3.11", "3.12", "3.13", "3.14", "3.13t", "3.14t"])
    {
        let prefix =
            if version == "3.11" { "/usr".into() } else { fixtures::python_prefix(version) };
        let headers = fs::canonicalize(prefix.join(format!("include/python{version}"))).unwrap();
        let flags = ["", "/internal", "/internal/mimalloc"]
            .map(|it| format!("-isystem{}{it}", headers.display()));
        let program = lab.build_with("gcc", "python_layout.c", &flags.each_ref().map(|it| &**it));
        let small = [
            layout.minor_version,
            layout.object_header,
            layout.thread_id,
            layout.top,
            layout.status,
            Layout::BOUND_TO_KEY,
            layout.frame_code,
            layout.previous,
            layout.frame_kind,
            layout.first_line,
            layout.first_instruction,
            layout.bytecode,
            layout.bytecode_copies,
            layout.ascii_text,
            layout.other_text,
            layout.string_kind_bit,
            0b11_001,
            Layout::INSTRUCTION,
            Layout::FILE,
            Layout::NAME,
            Layout::LINE_TABLE,
            Layout::STRING_STATE,
            Layout::BYTES,
            Layout::BASIC_SIZE,
        ];
        let ours = [layout.finalizing, layout.state_key].into_iter().chain(small.map(u16::from));
        let ours = String::from_iter(ours.map(|it| format!("{it} ")));
        assert_eq!(run(&mut Command::new(program)).stdout, ours, "{version}");
    }
}
