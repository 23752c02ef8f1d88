//! A command in a real terminal: a tmux server of the test's own.

use std::path::PathBuf;
use std::process::Command;

use super::{Lab, Process, run, until};
use crate::fixtures;

/// When the command has ended, the shell prints its status, and whether the terminal is as it was.
const SHELL: &str = r#"before=$(stty -g); "$@"; status=$?
[ "$(stty -g)" = "$before" ] && echo "left with $status, terminal restored"; exec cat"#;

pub struct Terminal {
    socket: PathBuf,
    /// This is printed when a wait fails.
    last_screen: String,
}

impl Terminal {
    pub fn start(lab: &Lab, command: &Command) -> Self {
        let terminal = Self { socket: lab.path("tmux"), last_screen: String::new() };
        let mut session = terminal.tmux();
        session.args(["new-session", "-d", "-x", "130", "-y", "30", "sh", "-c", SHELL, "sh"]);
        run(&mut fixtures::wrap(session, command));
        terminal
    }

    fn tmux(&self) -> Command {
        let mut tmux = Command::new("tmux");
        tmux.args(["-u", "-f", "/dev/null", "-S"]).arg(&self.socket);
        tmux
    }

    /// Presses a key, given by tmux's name for it.
    pub fn press(&self, key: &str) {
        run(self.tmux().args(["send-keys", key]));
    }

    pub fn resize(&self, columns: u16, rows: u16) {
        run(self.tmux().args([
            "resize-window",
            "-x",
            &columns.to_string(),
            "-y",
            &rows.to_string(),
        ]));
    }

    /// Waits for a line with all of `parts`, and returns the whole screen.
    pub fn await_line(&mut self, parts: &[&str]) -> String {
        self.await_screen(|screen| {
            screen.lines().any(|line| parts.iter().all(|it| line.contains(it)))
        })
    }

    pub fn await_screen(&mut self, is_wanted: impl Fn(&str) -> bool) -> String {
        until(|| {
            self.last_screen = run(self.tmux().args(["capture-pane", "-p"])).stdout;
            is_wanted(&self.last_screen).then(|| self.last_screen.clone())
        })
    }
}

impl Drop for Terminal {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("the screen was:\n{}", self.last_screen);
        }
        Process::start(self.tmux().arg("kill-server")).finish();
    }
}
