//! Python frames, compared with the stacks that Python itself sees.

mod interpreters;
mod modes;
mod reports;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::process::Command;

use serde::Deserialize;

use crate::fixtures;
use crate::support::{Lab, memprofd, run};

const DEBIAN: &str = "/usr/bin/python3";

#[derive(Deserialize)]
struct Report {
    processes: [Profile; 1],
}

#[derive(Deserialize)]
struct Profile {
    python: Interpreter,
    contexts: Vec<Context>,
}

#[derive(Debug, Deserialize, PartialEq)]
struct Interpreter {
    version: String,
    has_frames: bool,
    uses_malloc: bool,
}

#[derive(Debug, Deserialize)]
struct Context {
    kind: String,
    frames: Vec<Frame>,
    site: usize,
    max_size: u64,
    alloc_count: u64,
}

#[derive(Debug, Deserialize, PartialEq, Eq, PartialOrd, Ord)]
struct Frame {
    language: String,
    function: Option<String>,
    file: Option<String>,
    line: Option<u32>,
    offset: u64,
}

impl Frame {
    fn is_python(&self) -> bool {
        self.language == "python"
    }

    fn name(&self) -> &str {
        self.function.as_deref().unwrap_or("?")
    }
}

impl Context {
    /// As `frames.py` prints it.
    fn python_stack(&self) -> String {
        let describe = |it: &Frame| {
            format!("{} {}:{}", it.name(), it.file.as_deref().unwrap_or(""), it.line.unwrap_or(0))
        };
        Vec::from_iter(self.frames.iter().filter(|it| it.is_python()).map(describe)).join("\t")
    }
}

impl Profile {
    fn read(path: &Path, options: &[&str]) -> Self {
        let json =
            run(memprofd().arg("report").arg(path).args(["--format", "json"]).args(options)).stdout;
        let Report { processes: [profile] } = serde_json::from_str(&json).unwrap();
        profile
    }

    /// Takes the stacks that `frames.py` has printed, under each of which it has made a large block.
    #[track_caller]
    fn assert_has_stacks<'a>(&self, stacks: impl Iterator<Item = &'a str>) {
        let large = self.contexts.iter().filter(|it| it.max_size >= 32 << 10);
        let found = BTreeMap::from_iter(large.map(|it| (it.python_stack(), it)));
        let mut count = 0;
        for stack in stacks {
            let context = found
                .get(stack)
                .unwrap_or_else(|| panic!("{stack}\nis not in {:#?}", found.keys()));
            assert!(stack.starts_with(context.frames[context.site].name()), "{context:#?}");
            assert_is_interleaved(context);
            count += 1;
        }
        assert!(count >= 10, "{count} stacks");
    }
}

/// A call from Python to Python has no native frame of its own, and a call through `sorted` has.
#[track_caller]
fn assert_is_interleaved(context: &Context) {
    let runs = Vec::from_iter(context.frames.chunk_by(|a, b| a.language == b.language));
    let run_of = |name| runs.iter().position(|run| run.iter().any(|it| it.name() == name));
    assert!(!runs[0][0].is_python() && !runs[runs.len() - 1][0].is_python(), "{context:#?}");
    for [native, _python] in runs.as_chunks().0 {
        // The cold part of a stripped function has no name.
        let name = native[native.len() - 1].name();
        assert!(name == "?" || name.starts_with("_PyEval_EvalFrameDefault"), "{context:#?}");
    }
    if let Some(inner) = run_of("sort_key") {
        assert_eq!(
            [run_of("through_native_code"), run_of("main")],
            [Some(inner + 2); 2],
            "{context:#?}"
        );
    }
}

fn stacks_in(output: &str) -> impl Iterator<Item = &str> {
    output.lines().filter_map(|it| it.strip_prefix("stack "))
}

fn conda_forge(version: &str) -> PathBuf {
    fixtures::python_prefix(version).join("bin/python3")
}

fn running_frames(mut python: Command) -> Command {
    python.arg(fixtures::path("programs/frames.py")).env("PYTHONHASHSEED", "0");
    python
}

/// Gives the profile, and what the program has printed.
fn record(lab: &Lab, options: &[&str], python: &Command) -> (Profile, String) {
    let _no_earlier_profile = std::fs::remove_dir_all(lab.output_dir());
    let options =
        [options, &["--access-hz", "0", "--shim-dir", lab.dir().to_str().unwrap()]].concat();
    let printed = run(&mut lab.record_command(&options, python)).stdout;
    (Profile::read(&lab.output_dir(), &[]), printed)
}
