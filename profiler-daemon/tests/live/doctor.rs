//! `memprofd doctor`, on this host and on programs that are built to have one fault each.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::process::Command;

use serde::Deserialize;

use crate::support::{Lab, Object, Process, Service, memprofd, nullable, run};

const NOBODY: u32 = 65534;

#[derive(Deserialize)]
struct Report {
    host: Vec<Object>,
    #[serde(deserialize_with = "nullable")]
    program: Option<Vec<Object>>,
}

/// Returns the exit status, and a line for each finding: `topic: verdict: detail; cure`.
fn run_doctor(doctor: &mut Command) -> (i32, String) {
    let finished =
        Process::start(doctor.args(["--format", "json"]).env_remove("DEBUGINFOD_URLS")).finish();
    let report: Report = serde_json::from_str(&finished.stdout)
        .unwrap_or_else(|error| panic!("{error}: {finished}"));
    let line = |finding: &Object| {
        assert_eq!(finding["cure"].is_null(), finding["verdict"] == "ok", "{finding:?}");
        let [topic, verdict, detail] =
            ["topic", "verdict", "detail"].map(|it| finding[it].as_str().unwrap());
        let cure = finding["cure"].as_str().unwrap_or_default();
        format!("{topic}: {verdict}: {detail}; {cure}\n")
    };
    let all = report.host.iter().chain(report.program.iter().flatten());
    (finished.status.code().unwrap(), all.map(line).collect())
}

#[track_caller]
fn assert_finds(doctor: &mut Command, status: i32, wanted: &[(&str, &str)]) {
    let (code, text) = run_doctor(doctor);
    for (start, part) in wanted {
        let is_found = text.lines().any(|line| line.starts_with(start) && line.contains(part));
        assert!(is_found, "no {start:?} with {part:?} in:\n{text}");
    }
    assert_eq!(code, status, "{text}");
}

fn doctor(target: impl AsRef<std::ffi::OsStr>) -> Command {
    let mut doctor = memprofd();
    doctor.arg("doctor").arg(target);
    doctor
}

#[test]
fn it_measures_a_probe_and_reads_a_process_without_probing_it() {
    let lab = Lab::new();
    let service = Service::start(&lab.build("gcc", "service.c"));
    assert_finds(
        &mut doctor(service.pid().to_string()),
        0,
        &[
            ("privileges: ok", ""),
            ("cost: ok", "ns a trap"),
            ("accesses: ok", ""),
            ("allocator: ok", "glibc ("),
            ("debug info: ok", ""),
            ("clang: warning", "no call of operator new"),
        ],
    );
    assert!(!service.has_breakpoint());
    let text = run(memprofd().arg("doctor")).stdout;
    assert!(crate::fixtures::figure::<u32>(&text, "ok       cost").unwrap() > 0);
}

#[test]
fn without_privilege_it_names_the_cure_and_claims_no_cost() {
    let lab = Lab::new();
    fs::set_permissions(lab.dir(), Permissions::from_mode(0o755)).unwrap();
    // `cp` makes the copy. If this process wrote it, another test's child could inherit the open
    // descriptor, and running the copy would fail with ETXTBSY.
    run(Command::new("cp").arg(memprofd().get_program()).arg(lab.dir()));
    let mut unprivileged = Command::new(lab.path("memprofd"));
    unprivileged.arg("doctor").uid(NOBODY).gid(NOBODY);
    assert_finds(
        &mut unprivileged,
        1,
        &[("privileges: problem", "sudo"), ("probes: warning", "not measured")],
    );
}

#[test]
fn in_a_pod_it_names_the_setting_that_is_missing() {
    let in_pod = |dropped: &str| {
        let mut doctor = Command::new("unshare");
        doctor.args(["--pid", "--kill-child", "--mount-proc", "sh", "-ec"]);
        doctor.args([r#"mount -t tmpfs none /var/log; exec "$@""#, "sh"]);
        doctor.args(["setpriv", &format!("--bounding-set={dropped}"), "--inh-caps=-all"]);
        doctor.arg(memprofd().get_program()).arg("doctor");
        doctor.env("KUBERNETES_SERVICE_HOST", "127.0.0.1");
        doctor
    };
    let hidden = [("container: warning", "hostPID"), ("container: warning", "/var/log/containers")];
    assert_finds(&mut in_pod("-chown"), 0, &[hidden[0], hidden[1], ("privileges: ok", "")]);
    for (dropped, status, wanted) in [
        ("-sys_admin,-bpf", 1, ("privileges: problem", "SYS_ADMIN in securityContext")),
        ("-sys_ptrace", 0, ("privileges: warning", "SYS_PTRACE in securityContext")),
        (
            "-dac_override,-dac_read_search",
            0,
            ("privileges: warning", "DAC_OVERRIDE in securityContext"),
        ),
        ("-sys_nice", 0, ("privileges: warning", "SYS_NICE in securityContext")),
    ] {
        assert_finds(&mut in_pod(dropped), status, &[wanted]);
    }
}

#[test]
fn it_finds_what_a_binary_lacks_and_that_the_cure_works() {
    let lab = Lab::new();
    let program = lab.build_with("gcc", "service.c", &["-static", "-Wl,--build-id"]);
    assert_finds(
        &mut doctor(&program),
        0,
        &[("allocator: ok", "in service"), ("debug info: ok", "")],
    );
    run(Command::new("strip").arg(&program));
    assert_finds(
        &mut doctor(&program),
        1,
        &[("allocator: problem", "symbol table"), ("debug info: warning", "addresses")],
    );

    let program = lab.build_with("gcc", "leak.c", &["-Wl,--build-id"]);
    fs::create_dir(lab.path("debug")).unwrap();
    run(Command::new("objcopy")
        .arg("--only-keep-debug")
        .arg(&program)
        .arg(lab.path("debug/leak.debug")));
    run(Command::new("strip").arg(&program));
    assert_finds(
        &mut doctor(&program),
        0,
        &[("allocator: ok", "libc.so.6"), ("debug info: warning", "--debug-dir")],
    );
    assert_finds(
        doctor(&program).arg("--debug-dir").arg(lab.path("debug")),
        0,
        &[("debug info: ok", "")],
    );
}

#[test]
fn it_tells_what_keeps_clang_from_matching() {
    let lab = Lab::new();
    fs::write(lab.path("new.cc"), "char *make(long n) { return new char[n]; }\nint main() {}\n")
        .unwrap();
    let sound = "-g -fno-optimize-sibling-calls";
    for (compiler, flags, wanted) in [
        ("clang++-22", sound, ("clang: ok", "1 of 1 call")),
        ("g++", sound, ("clang: warning", "profile a clang build")),
        ("clang++-22", "-g", ("clang: warning", "tail call")),
        ("clang++-22", "-gmlt", ("clang: warning", "-fdebug-info-for-profiling")),
        ("clang++-22", "-g -gno-column-info", ("clang: warning", "no columns")),
        ("clang++-22", "-Wl,--build-id=none", ("build id: warning", "--build-id")),
    ] {
        run(Command::new(compiler)
            .args(["-O2", "new.cc"])
            .args(flags.split(' '))
            .current_dir(lab.dir()));
        assert_finds(&mut doctor(lab.path("a.out")), 0, &[wanted]);
    }
}

#[test]
fn what_is_no_program_is_refused() {
    let script = crate::fixtures::path("workloads/json_round_trip.py");
    for (mut doctor, cause) in
        [(doctor("4194305"), "no process"), (doctor(script), "name its interpreter")]
    {
        let refusal = Process::start(&mut doctor).finish();
        assert!(refusal.status.code() == Some(1) && refusal.stderr.contains(cause), "{refusal}");
    }
}

#[test]
fn each_form_of_its_output_ends_with_one_newline() {
    let lab = Lab::new();
    let program = lab.build("gcc", "service.c");
    let service = Service::start(&program);
    let (path, pid) = (program.display().to_string(), service.pid().to_string());
    for form in [&[][..], &[&*path], &[&pid, "--color=always"], &["--format=json"]] {
        let mut doctor = memprofd();
        doctor.arg("doctor").args(form).env_remove("DEBUGINFOD_URLS");
        let text = String::from_utf8(doctor.output().unwrap().stdout).unwrap();
        assert_eq!(&text[text.trim_end().len()..], "\n", "{form:?}: {text}");
    }
}
