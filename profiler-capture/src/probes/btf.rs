//! Finds the offsets of kernel structure members in BTF. Rust's BPF target has no CO-RE
//! relocations, and aya's parser does not expose members. The format is described in
//! `Documentation/bpf/btf.rst`.

use anyhow::{Context, Result};
use profiler_common::event::Settings;

use crate::arch::THREAD_POINTER_PATH;

pub const VMLINUX: &str = "/sys/kernel/btf/vmlinux";
const STRUCT: u32 = 4;
const FUNCTION: u32 = 12;

/// The settings, with the offsets in `struct task_struct` that this kernel has.
pub fn settings(ring_bytes: u32) -> Result<Settings> {
    let btf = Btf::of_kernel()?;
    let offset = |&(structure, member): &(&str, &str)| btf.offset(structure, member);
    let in_task = |member| btf.offset("task_struct", member);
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

pub struct Btf(Vec<u8>);

/// A type's record.
struct Type {
    id: u32,
    /// Where its items begin, such as the members of a structure.
    body: usize,
    items: usize,
}

impl Btf {
    pub fn of_kernel() -> Result<Self> {
        std::fs::read(VMLINUX).map(Self).with_context(|| {
            format!(
                "cannot read {VMLINUX}; mount /sys, and use a kernel with CONFIG_DEBUG_INFO_BTF"
            )
        })
    }

    pub fn offset(&self, structure: &str, member: &str) -> Result<u64> {
        let bits = self.find(STRUCT, structure).and_then(|Type { body, items, .. }| {
            let mut members = (0..items).map(|item| body + 12 * item);
            self.word(members.find(|&at| self.is_named(at, member))? + 8)
        });
        // The high byte may hold a bit field's width.
        bits.map(|bits| u64::from(bits & 0xff_ffff) / 8)
            .with_context(|| format!("{VMLINUX} does not describe {structure}.{member}"))
    }

    pub fn function_id(&self, name: &str) -> Result<u32> {
        let function = self.find(FUNCTION, name);
        function.map(|it| it.id).with_context(|| format!("{VMLINUX} does not describe {name}"))
    }

    fn find(&self, wanted_kind: u32, name: &str) -> Option<Type> {
        let mut at = self.word(4)? as usize + self.word(8)? as usize;
        let types_end = at + self.word(12)? as usize;
        let mut id = 1;
        while at < types_end {
            let info = self.word(at + 4)?;
            let (kind, items) = (info >> 24 & 0x1f, (info & 0xffff) as usize);
            let body = at + 12;
            if kind == wanted_kind && self.is_named(at, name) {
                return Some(Type { id, body, items });
            }
            id += 1;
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

    fn is_named(&self, at: usize, name: &str) -> bool {
        let after_name = || {
            let strings = self.word(4)? as usize + self.word(16)? as usize;
            self.0.get(strings + self.word(at)? as usize..)?.strip_prefix(name.as_bytes())?.first()
        };
        after_name() == Some(&0)
    }

    fn word(&self, at: usize) -> Option<u32> {
        Some(u32::from_le_bytes(*self.0.get(at..)?.first_chunk()?))
    }
}
