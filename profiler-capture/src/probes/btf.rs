//! Finds the offsets of kernel structure members in BTF. Rust's BPF target has no CO-RE
//! relocations, and aya's parser does not expose members. The format is described in
//! `Documentation/bpf/btf.rst`.

use anyhow::{Context, Result};
use profiler_common::event::Settings;

use crate::arch::THREAD_POINTER_PATH;

pub const VMLINUX: &str = "/sys/kernel/btf/vmlinux";
const STRUCT: u32 = 4;

/// The settings, with the offsets in `struct task_struct` that this kernel has.
pub fn settings(ring_bytes: u32) -> Result<Settings> {
    let bytes = std::fs::read(VMLINUX).with_context(|| {
        format!("cannot read {VMLINUX}; mount /sys, and use a kernel with CONFIG_DEBUG_INFO_BTF")
    })?;
    let offset = |&(structure, member): &(&str, &str)| {
        member_offset(&bytes, structure, member)
            .with_context(|| format!("{VMLINUX} does not describe {structure}.{member}"))
    };
    let in_task = |member| offset(&("task_struct", member));
    Ok(Settings {
        ring_bytes: ring_bytes.into(),
        thread_pointer_offset: THREAD_POINTER_PATH.iter().map(offset).sum::<Result<u64>>()?,
        blocked_signals_offset: in_task("blocked")?,
        signal_stack_offsets: [in_task("sas_ss_sp")? as u32, in_task("sas_ss_size")? as u32],
    })
}

/// Whether any of the kernel's names ends with `suffix`.
pub fn mentions(suffix: &str) -> bool {
    let bytes = std::fs::read(VMLINUX).unwrap_or_default();
    bytes.split(|&byte| byte == 0).any(|name| name.ends_with(suffix.as_bytes()))
}

fn member_offset(btf: &[u8], structure: &str, member: &str) -> Option<u64> {
    let word = |at: usize| Some(u32::from_le_bytes(*btf.get(at..)?.first_chunk()?));
    let header_len = word(4)? as usize;
    let mut at = header_len + word(8)? as usize;
    let types_end = at + word(12)? as usize;
    let strings = btf.get(header_len + word(16)? as usize..)?;
    let is_named = |at: usize, name: &str| {
        let rest = word(at).and_then(|offset| strings.get(offset as usize..));
        rest.and_then(|rest| rest.strip_prefix(name.as_bytes())?.first()) == Some(&0)
    };

    while at < types_end {
        let info = word(at + 4)?;
        let (kind, items) = (info >> 24 & 0x1f, (info & 0xffff) as usize);
        let body = at + 12;
        if kind == STRUCT && is_named(at, structure) {
            let found = (0..items).map(|item| body + 12 * item).find(|&at| is_named(at, member))?;
            // The high byte may hold a bit field's width.
            return Some(u64::from(word(found + 8)? & 0xff_ffff) / 8);
        }
        at = body
            + match kind {
                1 | 14 | 17 => 4,              // int, variable, declaration tag
                3 => 12,                       // array
                4 | 5 | 15 | 19 => 12 * items, // struct, union, data section, 64-bit enum
                6 | 13 => 8 * items,           // enum, function prototype
                _ => 0,
            };
    }
    None
}
