//! Past a limit, memprofd refuses the work or counts the loss. `cargo xtask bench scale` has the
//! slow cases.

use std::io::{BufRead, BufReader, Write};
use std::process::Command;

use profiler_profile::snapshot::Snapshot;

use crate::fixtures;
use crate::support::{Daemon, Lab, Process, Recording, run, until};

/// Limits a command to 512 MB of data and a minute of CPU time.
fn capped(command: &Command) -> Command {
    let mut prlimit = Command::new("prlimit");
    prlimit.args(["--data=512000000", "--cpu=60"]);
    fixtures::wrap(prlimit, command)
}

fn record_excess(lab: &Lab, what: &str, count: u32) -> Recording {
    let mut target = Command::new(lab.build("gcc", "excess.c"));
    target.arg(what).arg(count.to_string());
    lab.run_recording(capped(&lab.record_command(&[], &target)).current_dir(lab.dir()))
}

fn first_line(stream: impl std::io::Read) -> String {
    BufReader::new(stream).lines().next().unwrap().unwrap()
}

#[test]
fn a_stack_of_too_many_frames_is_truncated_and_counted() {
    let recording = record_excess(&Lab::new(), "frames", 5000);
    recording.assert_true_to_ledger();
    let deep = recording.profile.context_of("site_excess");
    assert_eq!((deep.cut.as_deref(), deep.frames.len()), (Some("too_many_frames"), 4096));
    assert_eq!(recording.profile.cut_stacks, 1);
}

#[test]
fn a_process_holds_only_so_many_files_open() {
    let lab = Lab::new();
    let recording = record_excess(&lab, "files", 4300);
    assert_eq!(recording.profile.context_of("site_plain").cut, None);
    assert_eq!(Snapshot::read(&lab.output_file(".snapshot")).unwrap().modules.len(), 4096);
}

#[test]
fn too_long_a_request_and_too_many_clients_are_refused() {
    let lab = Lab::new();
    let mut command = Daemon::command(&lab);
    let daemon = Daemon::start_with(&lab, &mut capped(command.arg("--exe").arg(lab.path("*"))));

    let mut web = daemon.connect_http();
    write!(web, "{:a<16384}", "GET /metrics HTTP/1.1\r\nLong: ").unwrap();
    assert!(first_line(web).ends_with("431 Request Header Fields Too Large"));
    assert_eq!(daemon.request("GET", "/healthz").0, 200);

    let mut control = daemon.connect_control();
    control.write_all(&[b' '; 64 << 10]).unwrap();
    assert!(first_line(control).contains("longer than 65536 bytes"));

    until(|| {
        let _idle = Vec::from_iter((0..32).map(|_| daemon.connect_control()));
        let status = Process::start(&mut daemon.client("status")).finish();
        status.stderr.contains("32 clients already").then_some(())
    });
    until(|| Process::start(&mut daemon.client("status")).finish().status.success().then_some(()));
    run(&mut daemon.client("snapshot"));
    daemon.stop();
}
