//! x86-64: its ELF constants, and a decoder for the calls in its machine code.

mod calls;

pub use calls::{Target, constant_arguments, outgoing_calls, slot_of_stub};
pub use object::elf::{
    EM_X86_64 as ELF_MACHINE, R_X86_64_GLOB_DAT as RELOC_GLOB_DAT,
    R_X86_64_IRELATIVE as RELOC_IRELATIVE, R_X86_64_JUMP_SLOT as RELOC_JUMP_SLOT,
};

/// The architecture's name in messages.
pub const NAME: &str = "x86-64";

pub const PAGE_BYTES: u64 = 4096;
