//! Reads the blocks that the aggregator follows past their windows.

use std::sync::Once;

use profiler_profile::os::thread_cpu_time;

use super::Collector;
use crate::event::Event;
use crate::process::{BlockHeader, BlockReader, BlockState};

impl Collector {
    /// Call this just after a window, before its blocks can be freed and handed out again.
    pub(super) fn read_survivors(&mut self, time_ns: u64) {
        let start = thread_cpu_time();
        let due = self.aggregator.due_survivors(time_ns);
        if due.is_empty() {
            return;
        }
        let (mut reader, count) = (self.open_block_reader(), due.len());
        let readings = due.into_iter().map(|(address, size)| {
            (address, reader.as_mut().map_or(BlockState::Unread, |it| it.state(address, size)))
        });
        self.apply(time_ns, &Event::BlocksRead(readings.collect()), true);
        let took = thread_cpu_time() - start;
        log::debug!("read {count} blocks of process {} in {took:?}", self.process().pid);
        self.reading_ns += took.as_nanos() as u64;
    }

    fn open_block_reader(&self) -> Option<BlockReader> {
        static WARNING: Once = Once::new();
        // A reading would make a placed block look used.
        if self.searched_files().any(|it| it.points.page_table.is_some()) {
            return None;
        }
        let pid = self.process().pid;
        let reader = BlockReader::open(pid, self.block_header());
        let warn = |error: &_| {
            WARNING.call_once(|| {
                log::warn!("process {pid} cannot be read, so it has no leak candidates: {error}")
            })
        };
        self.runs_same_image().then(|| reader.inspect_err(warn).ok())?
    }

    /// Nothing tells which allocator a block is from, so a header counts only if there is one allocator.
    fn block_header(&self) -> BlockHeader {
        let mut headers = self.searched_files().filter_map(|it| match it.points.allocator {
            _ if it.points.has_user_allocator => Some(BlockHeader::None),
            Some("glibc") => Some(BlockHeader::Glibc),
            Some("musl") => Some(BlockHeader::Musl),
            other => other.map(|_| BlockHeader::None),
        });
        let first = headers.next().unwrap_or(BlockHeader::None);
        if headers.all(|it| it == first) { first } else { BlockHeader::None }
    }
}
