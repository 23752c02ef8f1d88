//! `memprofd top`: a live view in the terminal, from processes down to stacks.

mod feed;
mod own_session;
mod screen;
mod state;

use std::io::{self, IsTerminal, Write};
use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use anyhow::{Result, ensure};
use libc::{SIGCONT, SIGHUP, SIGINT, SIGTERM, SIGWINCH};
use nix::sys::signal::{Signal, killpg};
use nix::unistd::getpgrp;
use profiler_profile::report::Measure;
use profiler_profile::snapshot::WrapperNames;
use ratatui::Terminal;
use ratatui::backend::TermionBackend;
use ratatui::termion::event::Key;
use ratatui::termion::input::TermRead;
use ratatui::termion::raw::IntoRawMode;
use ratatui::termion::screen::IntoAlternateScreen;

use crate::signals;
pub use feed::Feed;
use feed::Update;
pub use own_session::OwnSession;
use state::State;

/// The kernel ignores Ctrl-Z in a job that no shell could continue, so `top` waits only this long.
const SUSPEND_WITHIN: Duration = Duration::from_secs(5);

enum Event {
    Update(Result<Update>),
    Key(Key),
    Resize,
    Quit,
}

pub fn check_terminal() -> Result<()> {
    ensure!(
        io::stdin().is_terminal() && io::stdout().is_terminal(),
        "top needs a terminal; for a script, use `status` or `report`"
    );
    Ok(())
}

/// Dropping it restores the terminal.
fn take_terminal() -> Result<Terminal<TermionBackend<impl Write>>> {
    let screen = io::stdout().into_raw_mode()?.into_alternate_screen()?;
    Ok(Terminal::new(TermionBackend::new(screen))?)
}

/// Runs until the user quits. If `only` is given, the view starts at that process's sites.
pub fn run(
    feed: Feed,
    only: Option<u32>,
    order: Measure,
    interval: Duration,
    wrappers: WrapperNames,
) -> Result<()> {
    let (sender, events) = mpsc::channel();
    let (signals, keys) = (sender.clone(), sender.clone());
    signals::forward(&[SIGWINCH, SIGINT, SIGTERM, SIGHUP], move |signal| {
        _ = signals.send(if signal == SIGWINCH { Event::Resize } else { Event::Quit })
    })?;
    let (continued, continuations) = mpsc::channel();
    signals::forward(&[SIGCONT], move |_| _ = continued.send(()))?;
    let mut state = State::new(feed.describe(), only, order);
    let watch =
        feed.start(only, interval, wrappers, move |update| _ = sender.send(Event::Update(update)))?;

    let mut terminal = take_terminal()?;
    thread::Builder::new().name("keys".into()).spawn(move || {
        let pressed = io::stdin().keys().map_while(Result::ok).map(Event::Key);
        pressed.chain([Event::Quit]).try_for_each(|event| keys.send(event).ok())
    })?;
    // Logging is turned off meanwhile, because a log line would corrupt the screen.
    let level = log::max_level();
    log::set_max_level(log::LevelFilter::Off);
    let outcome = loop {
        if let Err(error) = terminal.draw(|frame| screen::draw(frame, &mut state)) {
            break Err(error.into());
        }
        match events.recv() {
            Ok(Event::Key(Key::Char('q') | Key::Ctrl('c')) | Event::Quit) | Err(_) => break Ok(()),
            Ok(Event::Update(update)) => state.update(update),
            Ok(Event::Resize) => {}
            // In raw mode, the terminal does not send the signal itself.
            Ok(Event::Key(Key::Ctrl('z'))) => {
                drop(terminal);
                continuations.try_iter().for_each(drop);
                let _ = (io::stdout().flush(), killpg(getpgrp(), Signal::SIGTSTP));
                let _ = continuations.recv_timeout(SUSPEND_WITHIN);
                match take_terminal() {
                    Ok(again) => terminal = again,
                    Err(error) => break Err(error),
                }
            }
            Ok(Event::Key(key)) => {
                let watched = state.watched();
                state.press(key);
                if state.watched() != watched {
                    let _ = watch.send(state.watched());
                }
            }
        }
    };
    log::set_max_level(level);
    outcome
}
