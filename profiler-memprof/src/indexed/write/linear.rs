//! The MemProf section of versions 3 and 4, where frames and stacks are found by index.

use std::io::{self, Write};

use super::Section;
use super::container::MEMPROF_AT;
use super::plan::Plan;
use super::radix::RadixTree;
use super::records::RecordTable;
use crate::Frame;
use crate::class::Thresholds;
use crate::indexed::{Format, Summary, Version};
use crate::wire::Output;

pub struct LinearSection<'a> {
    plan: &'a Plan<'a>,
    format: &'a Format,
    stacks_at: u64,
    stacks: RadixTree,
    records: RecordTable<'a>,
}

impl<'a> LinearSection<'a> {
    pub fn new(plan: &'a Plan, format: &'a Format) -> io::Result<Self> {
        let header_bytes = match format.version {
            Version::V4 => 5 * 8 + Summary::ENCODED_BYTES,
            _ => 4 * 8,
        };
        let frames_at = MEMPROF_AT + header_bytes + format.schema.encoded_bytes();
        let stacks_at = frames_at + (Frame::ENCODED_BYTES * plan.frames.len()) as u64;
        let stacks = RadixTree::new(plan)?;
        let records_at = stacks_at + stacks.encoded_bytes();
        let records = RecordTable::new(records_at, plan, format, stacks.references())?;
        Ok(Self { plan, format, stacks_at, stacks, records })
    }
}

impl Section for LinearSection<'_> {
    fn end(&self) -> u64 {
        self.records.table.end()
    }

    fn write(&self, out: &mut Output<impl Write>) -> io::Result<()> {
        let records = &self.records.table;
        out.u64s([
            self.format.version as u64,
            self.stacks_at,
            records.payload_at,
            records.table_at,
        ])?;
        if self.format.version == Version::V4 {
            let no_data_access_profile = 0;
            out.u64(no_data_access_profile)?;
            Summary::of(self.plan.profile, &Thresholds::default()).write(out)?;
        }
        self.format.schema.write(out)?;
        self.plan.frames.iter().try_for_each(|frame| out.bytes(&frame.encode()))?;
        self.stacks.write(self.plan, out)?;
        self.records.write(out)
    }
}
