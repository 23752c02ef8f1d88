//! The MemProf section of version 2, where frames and stacks are found by hash.

use std::io::{self, Write};

use super::Section;
use super::container::MEMPROF_AT;
use super::plan::Plan;
use super::records::RecordTable;
use super::table::{Item, Table};
use crate::indexed::stack::FrameRef;
use crate::indexed::{Format, Version};
use crate::wire::Output;
use crate::{Frame, hash};

const HEADER_BYTES: u64 = 6 * 8;

pub struct HashedSection<'a> {
    plan: &'a Plan<'a>,
    format: &'a Format,
    /// The FrameId of each of the plan's frames.
    frame_ids: Vec<u64>,
    records: RecordTable<'a>,
    frames: Table<&'a Frame>,
    stacks: Table<&'a [FrameRef]>,
}

impl<'a> HashedSection<'a> {
    pub fn new(plan: &'a Plan, format: &'a Format) -> io::Result<Self> {
        let frame_ids: Vec<_> = plan.frames.iter().map(hash::frame_id).collect();
        let stack_items: Vec<_> = (plan.stacks.iter())
            .map(|stack| Item {
                key: hash::call_stack_id_of_words(ids_of(stack.frames, plan, &frame_ids)),
                data_bytes: 8 * stack.frames.len() as u64,
                data: stack.frames,
            })
            .collect();
        let frame_items = (frame_ids.iter().zip(&plan.frames)).map(|(&key, data)| Item {
            key,
            data_bytes: Frame::ENCODED_BYTES as u64,
            data,
        });

        let records_at = MEMPROF_AT + HEADER_BYTES + format.schema.encoded_bytes();
        let references = stack_items.iter().map(|stack| stack.key).collect();
        let records = RecordTable::new(records_at, plan, format, references)?;
        let frames = Table::new(records.table.end(), true, frame_items)?;
        let stacks = Table::new(frames.end(), false, stack_items.into_iter())?;
        Ok(Self { plan, format, frame_ids, records, frames, stacks })
    }
}

impl Section for HashedSection<'_> {
    fn end(&self) -> u64 {
        self.stacks.end()
    }

    fn write(&self, out: &mut Output<impl Write>) -> io::Result<()> {
        out.u64s([Version::V2 as u64, self.records.table.table_at])?;
        out.u64s([self.frames.payload_at, self.frames.table_at])?;
        out.u64s([self.stacks.payload_at, self.stacks.table_at])?;
        self.format.schema.write(out)?;
        self.records.write(out)?;
        self.frames.write(out, |out, frame| out.bytes(&frame.encode()))?;
        self.stacks.write(out, |out, stack| out.u64s(ids_of(stack, self.plan, &self.frame_ids)))
    }
}

fn ids_of(stack: &[FrameRef], plan: &Plan, frame_ids: &[u64]) -> impl Iterator<Item = u64> {
    stack.iter().map(|&frame| frame_ids[plan.place(frame) as usize])
}
