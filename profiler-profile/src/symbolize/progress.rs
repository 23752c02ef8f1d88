//! A progress bar, which appears if symbolizing takes long.

use std::io::IsTerminal;
use std::path::Path;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::Duration;

use indicatif::{ProgressBar, ProgressDrawTarget, ProgressStyle};

use crate::file::file_name;
use crate::terminal::wording::escaped;

const QUIET_FOR: Duration = Duration::from_secs(1);
const REDRAW_EVERY: Duration = Duration::from_millis(200);
const TEMPLATE: &str =
    "memprofd: symbolizing [{bar:20}] {human_pos}/{human_len} frames, {elapsed}: {wide_msg}";

/// The bar is hidden except during [`Self::shown_during`]. Clones share one bar.
#[derive(Clone)]
pub struct Progress(ProgressBar);

impl Default for Progress {
    fn default() -> Self {
        let style = ProgressStyle::with_template(TEMPLATE).expect("the template is sound");
        let bar = ProgressBar::with_draw_target(Some(0), ProgressDrawTarget::hidden());
        Self(bar.with_style(style.progress_chars("=> ")))
    }
}

impl Progress {
    pub(super) fn expect(&self, locations: usize) {
        self.0.inc_length(locations as u64);
    }

    pub(super) fn begin(&self, module: &Path) {
        self.0.set_message(escaped(&file_name(module)));
    }

    pub(super) fn advance(&self, locations: usize) {
        self.0.inc(locations as u64);
    }

    /// Hides the bar while the warning is printed.
    pub(super) fn warn(&self, message: String) {
        self.0.suspend(|| log::warn!("{message}"));
    }

    /// Shows the bar once `work` has taken a second, if standard error is a terminal.
    pub fn shown_during<T>(&self, work: impl FnOnce() -> T) -> T {
        if !std::io::stderr().is_terminal() {
            return work();
        }
        thread::scope(|scope| {
            let (_working, done) = mpsc::channel::<()>();
            scope.spawn(move || {
                let goes_on = |time| done.recv_timeout(time) == Err(RecvTimeoutError::Timeout);
                while goes_on(QUIET_FOR) {
                    // The time may have gone into reading files, with nothing to symbolize.
                    if self.0.length() == Some(0) {
                        continue;
                    }
                    self.0.set_draw_target(ProgressDrawTarget::stderr());
                    while goes_on(REDRAW_EVERY) {
                        self.0.tick();
                    }
                    self.0.finish_and_clear();
                    self.0.set_draw_target(ProgressDrawTarget::hidden());
                    self.0.reset();
                    self.0.set_length(0);
                }
            });
            work()
        })
    }
}
