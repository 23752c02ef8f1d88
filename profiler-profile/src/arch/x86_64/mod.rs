//! x86-64: its ELF constants, and what can be read from its machine code.

mod calls;
mod flow;
mod references;

pub use calls::{Constants, Target, constant_arguments, outgoing_calls, slot_of_stub};
pub use flow::{Effect, FunctionFlow, Value, reads_result, tests_byte_groups};
pub use object::elf::{
    EM_X86_64 as ELF_MACHINE, R_X86_64_GLOB_DAT as RELOC_GLOB_DAT,
    R_X86_64_IRELATIVE as RELOC_IRELATIVE, R_X86_64_JUMP_SLOT as RELOC_JUMP_SLOT,
    R_X86_64_RELATIVE as RELOC_RELATIVE,
};
pub use references::references;

/// The architecture's name in messages.
pub const NAME: &str = "x86-64";

/// An entry of the PLT takes this many bytes, or twice as many.
pub const STUB_ALIGNMENT: usize = 8;

pub const PAGE_BYTES: u64 = 4096;
