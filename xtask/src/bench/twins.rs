//! What the sampling shim costs real programs. Two copies do the same work at once on one CPU, so
//! that both meet the same noise, and one of them runs under `record --sample`.

use std::fs;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::process::Command;
use std::thread;

use anyhow::{Context, Result, ensure};

use super::Bench;
use super::cpus::Cpus;
use super::sampled::sampled;
use super::samples::Samples;
use super::table::{Scorecard, Table, Target};
use crate::command::CommandExt;
use crate::fixtures::{self, Workload};
use crate::prometheus::background::eventually;

const PAIRS: &str = "a loop of pairs";
const PROGRAMS: [&str; 5] = [PAIRS, "sqlite3", "python3", "clang", "redis-server"];

pub fn run(bench: &Bench) -> Result<()> {
    let mut table = Table::new(["Program", "CPU seconds of the twin", "% slower, ticks off"]);
    let mut scorecard = Scorecard::new();
    fixtures::compile("gcc", "timer.c", &bench.scratch.path().join("timer")).run()?;
    fixtures::compile("gcc", "pairs.c", &bench.scratch.path().join("twin-pairs")).run()?;
    for name in PROGRAMS {
        let runs = (0..bench.repeats).map(|_| compare(bench, name)).collect::<Result<Vec<_>>>()?;
        let slower =
            Samples::from_iter(runs.iter().map(|[twin, ours]| 100.0 * (ours / twin - 1.0)));
        table.row([
            &name,
            &Samples::from_iter(runs.iter().map(|it| it[0])).with_spread(1),
            &slower.with_spread(1),
        ]);
        scorecard.judge(
            &format!("{name}: percent slower"),
            slower.median(),
            1,
            Target::AtMost(if name == PAIRS { 15.0 } else { 2.0 }),
        );
    }
    println!("\n## The shim, beside a twin\n{table}\n{scorecard}");
    Ok(())
}

/// The CPU seconds of the twin and of the sampled copy.
fn compare(bench: &Bench, name: &str) -> Result<[f64; 2]> {
    let (cpus, scratch) = (Cpus::claim()?, bench.scratch.path());
    let sockets = ["twin", "ours"].map(|it| scratch.join(it).with_extension("socket"));
    let timed = |socket: &Path| {
        let mut timer = Command::new("taskset");
        timer.args(["--cpu-list", &cpus.work.to_string()]).arg(scratch.join("timer"));
        anyhow::Ok(fixtures::wrap(timer, &workload(bench, name, socket)?))
    };
    let commands = [timed(&sockets[0])?, sampled(bench, 0, &timed(&sockets[1])?)];
    let run = |mut command: Command, socket: &Path| {
        thread::scope(|scope| {
            let client =
                (name == "redis-server").then(|| scope.spawn(|| load_redis(bench, socket)));
            let printed = command.capture()?;
            client.map(|it| it.join().expect("it does not panic")).transpose()?;
            ensure!(!printed.stderr.contains("sampled in BPF"), "the shim was not used");
            fixtures::figure(&printed.stderr, "cpu_seconds").context(name.to_owned())
        })
    };
    cpus.elsewhere(|| {
        let [twin, ours] = commands;
        thread::scope(|scope| {
            let twin = scope.spawn(|| run(twin, &sockets[0]));
            let ours = run(ours, &sockets[1])?;
            Ok([twin.join().expect("it does not panic")?, ours])
        })
    })
}

/// Each takes 20 s of CPU time or more, in one process.
fn workload(bench: &Bench, name: &str, socket: &Path) -> Result<Command> {
    let rounds = |full: usize| if bench.quick { 1 } else { full };
    let mut command;
    match name {
        PAIRS => {
            command = Command::new(bench.scratch.path().join("twin-pairs"));
            command.arg((rounds(400) * 10_000_000).to_string());
        }
        "sqlite3" => {
            command = Workload::sqlite3().command();
            let read = command.get_args().last().context("no script")?.to_owned();
            (0..rounds(110)).for_each(|_| _ = command.arg("DROP TABLE item").arg(&read));
        }
        "python3" => {
            let once = Workload::python3().command();
            let script = format!(
                "import runpy, sys\nfor _ in range({}): runpy.run_path(sys.argv[1])",
                rounds(110)
            );
            command = Command::new(once.get_program());
            command.args(["-c", &script]).args(once.get_args());
            command.envs(once.get_envs().filter_map(|(name, value)| Some((name, value?))));
        }
        "clang" => {
            let source = bench.scratch.path().join("regexes.cc");
            let function = |n| {
                format!(
                    "struct T{n} : std::regex_traits<char> {{}};\nbool f{n}(const char *text) {{ return std::regex_match(text, std::basic_regex<char, T{n}>(text)); }}\n"
                )
            };
            fs::write(
                &source,
                format!("#include <regex>\n{}", String::from_iter((0..rounds(20)).map(function))),
            )?;
            command = Command::new(Workload::clang().command().get_program());
            command.args(["-O2", "-c", "-o", "/dev/null"]).arg(source);
        }
        _ => {
            command = Command::new("/usr/bin/redis-server");
            command.args(["--port", "0", "--save", "", "--unixsocket"]).arg(socket);
        }
    }
    Ok(command)
}

/// Pipelines make the server the bottleneck, and the mix keeps its heap level.
fn load_redis(bench: &Bench, socket: &Path) -> Result<()> {
    eventually(|| Ok(UnixStream::connect(socket)?))?;
    let mut client = Command::new("redis-benchmark");
    client.arg("-s").arg(socket).args(["-n", if bench.quick { "100000" } else { "12000000" }]);
    let loaded =
        client.args(["-q", "-P", "32", "-r", "100000", "-t", "set,get,sadd,spop"]).capture();
    Command::new("redis-cli").arg("-s").arg(socket).args(["shutdown", "nosave"]).capture()?;
    loaded.map(drop)
}
