//! The processes that record themselves. One is traced only on its way to a program that needs probes.

use profiler_capture::process;
use profiler_capture::session::Frontend;

use super::Tree;
use crate::commands::record::descendants;
use crate::commands::record::tracer::{self, Stop};

impl Tree<'_> {
    pub fn serve_recorder(&mut self) {
        let Some(recorder) = self.recorder else { return };
        recorder.serve_trace_requests(|thread| {
            let is_traced = self.threads.contains(&thread) || tracer::seize(thread).is_ok();
            is_traced.then(|| self.threads.insert(thread)).is_some()
        });
        if let Some(ended) = recorder.take_ended() {
            self.ended(ended);
        }
    }

    pub fn traces_any(&self) -> bool {
        !self.threads.is_empty()
    }

    /// Call this after the command's end.
    pub fn untraced_left(&self) -> Vec<u32> {
        let running = |it: &_| descendants::running(self.started_ticks, it);
        self.recorder.map(running).unwrap_or_default()
    }

    pub(super) fn records_itself(&self, thread: u32) -> bool {
        self.recorder
            .is_some_and(|it| process::leader_of(thread).is_some_and(|pid| it.follows(pid)))
    }

    pub(super) fn leave_to_shim(&mut self, thread: u32) {
        self.threads.remove(&thread);
        self.loading.remove(&thread);
        tracer::detach(thread, Stop::Other);
    }
}
