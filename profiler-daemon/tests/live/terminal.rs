//! What memprofd draws on a terminal, in tmux: `top`, and the progress bar.

use std::fs;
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

/// Starts a daemon that probes `leak.c`, which allocates at `site_leak` all the time.
fn daemon_with_a_leak(lab: &Lab) -> (Daemon, Process) {
    let daemon = Daemon::start(lab, &[]);
    let leak = Process::start(Command::new(lab.build("gcc", "leak.c")).args(["4096", "20"]));
    daemon.await_state(leak.pid(), "probed");
    (daemon, leak)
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
fn top_ranks_the_programs_own_mappings_under_its_resident_memory() {
    let lab = Lab::new();
    let mut target =
        Process::start(Command::new(lab.build("gcc", "resident.c")).args(["mappings", "8"]));
    target.await_stdout("ready");
    let mut top = top(&lab);
    top.args(["--sort", "mapped", "--budget", "100%", &target.pid().to_string()]);
    let mut terminal = Terminal::start(&lab, &top);
    terminal.await_line(&["[probed] resident"]);
    target.send("\n");
    terminal.await_line(&["▾mapped"]);
    terminal.await_line(&[">", "GiB", "resident.c:"]);
    terminal.await_line(&["1.0 GiB still mapped, of 1.0 GiB in 1 call"]);
    terminal.await_line(&["resident: ", "MiB own mappings"]);
}

#[test]
fn ctrl_z_takes_tops_probes_off_and_gives_the_terminal_back() {
    let lab = Lab::new();
    let service = Service::start(&lab.build("gcc", "service.c"));
    let mut shell = Command::new("bash");
    shell.args(["-mc", r#""$@"; echo "back in the shell"; read -r; fg"#, "bash"]);
    let job = crate::fixtures::wrap(shell, top(&lab).arg(service.pid().to_string()));
    let mut terminal = Terminal::start(&lab, &job);
    terminal.await_line(&["[probed] service"]);
    terminal.press("C-z");
    terminal.await_screen(|it| it.contains("back in the shell") && !it.contains("[probed]"));
    assert!(!service.has_breakpoint());

    terminal.press("Enter");
    terminal.await_line(&["[probed] service"]);
    until(|| service.has_breakpoint().then_some(()));
    terminal.press("q");
    terminal.await_line(LEFT);
}

#[test]
fn top_marks_a_leak_escapes_its_name_and_keeps_its_last_heap() {
    let lab = Lab::new();
    let program = lab.path("x\x1b[2J");
    fs::rename(lab.build("gcc", "leak.c"), &program).unwrap();
    let mut leak = Process::start(Command::new(program).args(["4096", "20"]));
    leak.await_stdout("leaked");
    let mut terminal = Terminal::start(&lab, top(&lab).arg(leak.pid().to_string()));
    terminal.await_line(&[">", "KiB/s", "site_leak"]);

    drop(leak);
    let screen = terminal.await_line(&[r"[exited] x\u{1b}[2J"]);
    assert!(screen.contains("site_leak"), "{screen}");
}

#[test]
fn top_follows_an_exec() {
    let lab = Lab::new();
    let mut shell = Command::new("sh");
    shell.args(["-c", r#"echo ready; read line; exec "$0" 4096 20"#]);
    let mut target = Process::start(shell.arg(lab.build("gcc", "leak.c")));
    target.await_stdout("ready");
    let mut terminal = Terminal::start(&lab, top(&lab).arg(target.pid().to_string()));
    terminal.await_line(&["[probed] "]);

    target.send("\n");
    terminal.await_line(&[">", "site_leak"]);
    terminal.await_line(&["[probed] leak"]);
    terminal.press("q");
    terminal.await_line(LEFT);
}

#[test]
fn top_shows_a_waiting_process_ahead_of_those_that_have_waited_longer() {
    let lab = Lab::new();
    let program = lab.build("gcc", "service.c");
    let mut earlier = [(); 12].map(|()| Service::start(&program));
    for service in &mut earlier {
        // This makes them larger than the leak, so that it cannot win a link by its size.
        (0..40).for_each(|_| _ = service.keep_blocks());
    }
    let mut leak = Command::new(lab.build("gcc", "leak.c"));
    let daemon = Daemon::start(&lab, &["--max-links", "2"]);
    for service in &earlier {
        daemon.await_entry(service.pid(), |entry| entry["state"] != "skipped");
    }
    let leak = Process::start(leak.args(["16", "20"]));
    daemon.await_state(leak.pid(), "waiting");

    let mut terminal = Terminal::start(&lab, top(&lab).arg(leak.pid().to_string()));
    terminal.await_line(&[">", "site_leak"]);
    // In round robin alone, the leak would have been the last to get its first window.
    let mut entries = daemon.processes();
    entries.retain(|entry| earlier.iter().any(|service| entry["pid"] == service.pid()));
    assert!(
        entries.iter().any(|entry| entry["windows"] == 0),
        "the leak had to wait for all others"
    );
}

#[test]
fn top_with_a_pid_probes_by_itself_when_the_daemon_is_stopped() {
    let lab = Lab::new();
    let (daemon, leak) = daemon_with_a_leak(&lab);
    daemon.process.stop();
    let mut terminal = Terminal::start(&lab, top(&lab).arg(leak.pid().to_string()));
    terminal.await_line(&[">", "site_leak"]);
    terminal.press("q");
    terminal.await_line(LEFT);
}

#[test]
fn top_without_a_pid_draws_and_quits_when_the_daemon_is_stopped() {
    let lab = Lab::new();
    let daemon = Daemon::start(&lab, &[]);
    daemon.process.stop();
    let mut terminal = Terminal::start(&lab, &top(&lab));
    terminal.await_line(&["q quit"]);
    terminal.press("q");
    terminal.await_line(LEFT);
}

#[test]
fn top_draws_and_quits_when_the_daemon_stops_while_it_runs() {
    for has_pid in [false, true] {
        let lab = Lab::new();
        let (daemon, leak) = daemon_with_a_leak(&lab);
        let pid = has_pid.then(|| leak.pid().to_string());
        let mut terminal = Terminal::start(&lab, top(&lab).args(pid));
        terminal.await_line(&[">", "leak"]);

        daemon.process.stop();
        // Wait until top has a request pending, or has given up on the daemon. The kernel lists the
        // socket's path once for the listener, and once for each connection.
        let socket = daemon.control_socket().display().to_string();
        terminal.await_screen(|screen| {
            let sockets = fs::read("/proc/net/unix").unwrap();
            String::from_utf8_lossy(&sockets).matches(&socket).count() > 1
                || !screen.contains("the daemon at")
        });
        terminal.press("Space");
        terminal.await_line(&["PAUSED"]);
        terminal.press("q");
        terminal.await_line(LEFT);
    }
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
    // This server never answers, so symbolizing waits until it is dropped.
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
