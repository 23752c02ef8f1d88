//! What memprofd draws on a terminal, in tmux: `top`, and the progress bar.

use std::net::TcpListener;
use std::process::Command;

use crate::fixtures;
use crate::support::{Daemon, Lab, Process, Service, Terminal, memprofd, until};

const LEFT: &[&str] = &["left with 0, terminal restored"];

fn top(lab: &Lab) -> Command {
    let mut top = memprofd();
    top.args(["top", "--interval", "100ms", "--runtime-dir"]).arg(lab.path("run"));
    top
}

#[test]
fn top_goes_from_the_daemons_processes_down_to_a_stack_and_stores_nothing() {
    let lab = Lab::new();
    let daemon = Daemon::start(&lab, &["--interval", "1h", "--budget", "50%"]);
    let program = lab.build("gcc", "service.c");
    let [mut small, mut large] = [(); 2].map(|()| Service::start(&program));
    for service in [&small, &large] {
        daemon.await_state(service.pid(), "probed");
    }
    small.keep_blocks();
    large.keep_blocks();
    large.keep_blocks();

    let mut terminal = Terminal::start(&lab, &top(&lab));
    terminal.await_line(&[">", "195.3 KiB", &format!("{} service [probed]", large.pid())]);
    terminal.press("Down");
    terminal.press("Enter");
    terminal.await_line(&[">", "97.7 KiB", "site_kept", "service.c:"]);
    small.keep_blocks();
    terminal.await_line(&[">", "195.3 KiB", "site_kept"]);
    terminal.press("Enter");
    terminal.await_line(&["stacks of service.c:", "site_kept"]);
    let screen = terminal.await_line(&["200 blocks of 1000 B"]);
    assert!(screen.lines().any(|line| line.contains("main") && line.contains("service.c:")));

    terminal.press("s");
    terminal.await_line(&["▾at peak"]);
    terminal.resize(10, 3);
    terminal.await_screen(|screen| screen.lines().count() == 3);
    terminal.resize(80, 24);
    terminal.await_line(&["called from"]);
    terminal.press("Left");
    terminal.press("Left");
    terminal.await_line(&[">", &format!("{} service", small.pid())]);
    assert!(daemon.stored().is_empty());

    daemon.stop();
    terminal.await_line(&["not up to date: no daemon answers"]);
    terminal.press("q");
    terminal.await_line(LEFT);
}

#[test]
fn top_probes_a_process_by_itself_until_it_quits() {
    let lab = Lab::new();
    let mut service = Service::start(&lab.build("gcc", "service.c"));
    let mut terminal = Terminal::start(&lab, top(&lab).arg(service.pid().to_string()));
    terminal.await_line(&["[probed] service"]);
    service.keep_blocks();
    terminal.await_line(&[">", "97.7 KiB", "site_kept"]);
    assert!(service.has_breakpoint());

    terminal.press("C-c");
    terminal.await_line(LEFT);
    until(|| (!service.has_breakpoint()).then_some(()));
    service.keep_blocks();
}

#[test]
fn top_marks_a_leak_escapes_its_name_and_keeps_its_last_heap() {
    let lab = Lab::new();
    let program = lab.path("x\x1b[2J");
    std::fs::rename(lab.build("gcc", "leak.c"), &program).unwrap();
    let mut leak = Process::start(Command::new(program).args(["4096", "20"]));
    leak.await_stdout("leaked");
    let mut terminal = Terminal::start(&lab, top(&lab).arg(leak.pid().to_string()));
    terminal.await_line(&[">", "KiB/s", "site_leak"]);

    drop(leak);
    let screen = terminal.await_line(&[r"[exited] x\u{1b}[2J"]);
    assert!(screen.contains("site_leak"), "{screen}");
}

#[test]
fn top_says_why_it_cannot_start() {
    let lab = Lab::new();
    let piped = Process::start(&mut top(&lab)).finish();
    assert!(!piped.status.success() && piped.stderr.contains("needs a terminal"), "{piped}");

    let mut terminal = Terminal::start(&lab, &top(&lab));
    let screen = terminal.await_line(&["left with 1"]);
    assert!(screen.contains("without a PID") && screen.contains("no daemon answers"), "{screen}");
}

#[test]
fn long_symbolizing_shows_a_bar_and_takes_it_away() {
    let lab = Lab::new();
    let stripped = lab.build_with("gcc", "functions.c", &["-s", "-Wl,--build-id"]);
    // It answers nobody, for as long as it is held.
    let server = TcpListener::bind("127.0.0.1:0").unwrap();
    let mut environment = Command::new("env");
    environment.args(["-i", "TERM=screen", "PATH=/usr/bin"]);
    environment.arg(format!("DEBUGINFOD_URLS=http://{}", server.local_addr().unwrap()));
    environment.arg(format!("DEBUGINFOD_CACHE_PATH={}", lab.path("cache").display()));
    let record = lab.record_command(&[], &Command::new(stripped));

    let mut terminal = Terminal::start(&lab, &fixtures::wrap(environment, &record));
    terminal.await_line(&["symbolizing [", "frames"]);
    drop(server);
    let screen = terminal.await_line(LEFT);
    assert!(!screen.contains("symbolizing ["), "{screen}");
}
