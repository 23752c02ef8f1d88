//! The YAML that `llvm-profdata show --memory` prints and, from LLVM 21 on, `merge` reads.

use std::io::{self, BufWriter, Write};

use super::plan::{Plan, Role, Site};
use crate::Frame;
use crate::indexed::{Format, Profile};
use crate::wire::mib::{saturated, with_stored_count};

/// Writes the records that [`write`](super::write) would. Functions are GUIDs, never names.
pub fn write_yaml(profile: &Profile, format: &Format, sink: impl Write) -> io::Result<()> {
    let plan = Plan::new(profile, format.early_inline_depth);
    let frame_lines: Vec<_> = plan.frames.iter().map(frame_line).collect();
    let mut out = BufWriter::with_capacity(256 << 10, sink);
    let write_sites = |out: &mut BufWriter<_>, title: &str, sites: &[Site]| {
        writeln!(out, "    {title}:{}", empty_list(sites.is_empty()))?;
        for site in sites {
            let stack = &plan.stacks[site.stack as usize];
            out.write_all(match stack.role {
                Role::Allocation(_) => b"      - Callstack:\n",
                Role::Call { .. } => b"      - Frames:\n",
            })?;
            for &frame in stack.frames {
                out.write_all(frame_lines[plan.place(frame) as usize].as_bytes())?;
            }
            if let Role::Allocation(mib) = stack.role {
                let stored = with_stored_count(mib);
                out.write_all(b"        MemInfoBlock:\n")?;
                for field in format.schema.fields() {
                    writeln!(out, "          {}: {}", field.name(), saturated(&stored, field))?;
                }
            }
        }
        io::Result::Ok(())
    };

    writeln!(out, "---\nHeapProfileRecords:{}", empty_list(profile.is_empty()))?;
    for record in plan.records() {
        writeln!(out, "  - GUID: {:#018x}", record.function)?;
        write_sites(&mut out, "AllocSites", record.alloc_sites)?;
        write_sites(&mut out, "CallSites", record.call_sites)?;
    }
    writeln!(out, "...")?;
    out.flush()
}

fn empty_list(is_empty: bool) -> &'static str {
    if is_empty { " []" } else { "" }
}

fn frame_line(&Frame { guid, line_offset, column, is_inline }: &Frame) -> String {
    format!(
        "          - {{ Function: {guid:#018x}, LineOffset: {line_offset}, Column: {column}, \
         IsInlineFrame: {is_inline} }}\n"
    )
}
