//! The table of records: each function's allocation sites and call sites.

use std::io::{self, Write};

use super::plan::{Plan, PlannedRecord, Role, Site};
use super::table::{Item, Table};
use crate::indexed::{Format, Version};
use crate::wire::Output;

pub struct RecordTable<'a> {
    plan: &'a Plan<'a>,
    format: &'a Format,
    /// How the version refers to each of the plan's stacks.
    references: Vec<u64>,
    pub table: Table<PlannedRecord<'a>>,
}

impl<'a> RecordTable<'a> {
    pub fn new(
        payload_at: u64,
        plan: &'a Plan,
        format: &'a Format,
        references: Vec<u64>,
    ) -> io::Result<Self> {
        let alloc_site_bytes = format.version.reference_bytes() + format.schema.mib_bytes();
        let items = plan.records().map(|record| Item {
            key: record.function,
            data_bytes: 16
                + alloc_site_bytes * record.alloc_sites.len() as u64
                + format.version.call_site_bytes() * record.call_sites.len() as u64,
            data: record,
        });
        Ok(Self { plan, format, references, table: Table::new(payload_at, true, items)? })
    }

    pub fn write(&self, out: &mut Output<impl Write>) -> io::Result<()> {
        self.table.write(out, |out, record| {
            for sites in [record.alloc_sites, record.call_sites] {
                out.u64(sites.len() as u64)?;
                sites.iter().try_for_each(|site| self.write_site(out, site))?;
            }
            Ok(())
        })
    }

    fn write_site(&self, out: &mut Output<impl Write>, site: &Site) -> io::Result<()> {
        let Format { version, schema, .. } = self.format;
        let reference = self.references[site.stack as usize].to_le_bytes();
        out.bytes(&reference[..version.reference_bytes() as usize])?;
        match self.plan.stacks[site.stack as usize].role {
            Role::Allocation(mib) => schema.write_mib(out, mib),
            // No callee GUIDs, as when `llvm-profdata` converts a raw profile.
            Role::Call { .. } if *version == Version::V4 => out.u64(0),
            Role::Call { .. } => Ok(()),
        }
    }
}
