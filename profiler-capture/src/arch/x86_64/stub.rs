//! The code that memprofd writes into unused parts of a running process, so that one of the
//! process's own threads maps the sampler and then calls it.
//!
//! A call of a *trigger*, such as `malloc`, goes through a jump in some padding to the trigger's
//! entry, and on to the stub. The stub does what its state word says, and jumps to the real function.

use std::arch::global_asm;

use profiler_common::shim::insertion::{DATA_BYTES, FILE_NAME};

/// The bits of the state word's first byte. With neither, the stub only passes the call on.
pub(crate) const MAP: u8 = 1;
pub(crate) const ENTER: u8 = 2;

/// The word's other bytes hold the sampler's address, or this byte holds the number of an error.
pub(crate) const ERROR_BYTE: usize = 7;

pub(crate) const MEMFD_FLAGS: u64 = (libc::MFD_CLOEXEC | libc::MFD_ALLOW_SEALING) as u64;
/// `MAP_STACK` turns huge pages off, which would make all of the sampler's tables resident.
pub(crate) const ZEROS_FLAGS: u64 =
    (libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE | libc::MAP_STACK) as u64;
pub(crate) const FILE_FLAGS: u64 = (libc::MAP_PRIVATE | libc::MAP_FIXED) as u64;

pub(crate) const JUMP_BYTES: u64 = 5;
pub(crate) const SHORT_JUMP_BYTES: u64 = 2;
const ENTRY_BYTES: u64 = 7 + 6;

// The file is still empty when it is mapped, and the descriptor is closed at once. So the process
// needs no file system, and is left with nothing but a mapping if memprofd goes no further.
global_asm!(
    ".pushsection .rodata.memprofd_stub, \"a\"",
    ".globl memprofd_stub, memprofd_stub_end",
    ".hidden memprofd_stub, memprofd_stub_end",
    "memprofd_stub:",
    "mov r10, [rip + .Lstub_state]",
    "mov r11, [r10]",
    "test r11b, {enter}",
    "jz 2f",
    "xor r11b, r11b",
    // This is `e_entry`.
    "add r11, [r11 + 24]",
    "jmp r11",
    "2: test r11b, {map}",
    "jz 3f",
    "lock btr dword ptr [r10], 0",
    "jc 4f",
    "3: jmp rax",
    "4: push rax; push rdi; push rsi; push rdx; push rcx; push r8; push r9; push rbx",
    "lea rdi, [rip + .Lstub_name]",
    "push {memfd_flags}; pop rsi",
    "mov eax, {memfd_create}",
    "syscall",
    "mov rbx, rax",
    "test eax, eax",
    "js 6f",
    "push rax",
    "xor edi, edi",
    "mov esi, [rip + .Lstub_total]",
    "push 3; pop rdx",
    "mov r10d, {zeros_flags}",
    "or r8, -1",
    "xor r9d, r9d",
    "push {mmap}; pop rax",
    "syscall",
    "test rax, rax",
    "js 5f",
    "mov r9d, [rip + .Lstub_code]",
    "lea rdi, [rax + r9]",
    "mov esi, {data_bytes}",
    "push {file_flags}; pop r10",
    "mov r8, rbx",
    "push {mmap}; pop rax",
    "syscall",
    "test rax, rax",
    "js 5f",
    "sub rdi, r9",
    "mov esi, r9d",
    "mov dl, 5",
    "xor r9d, r9d",
    "push {mmap}; pop rax",
    "syscall",
    "5: mov rbx, rax",
    "pop rdi",
    "push {close}; pop rax",
    "syscall",
    "6: test rbx, rbx",
    "jns 7f",
    "neg ebx",
    "shl rbx, 8 * {error_byte}",
    // An address that is there already stays.
    "7: mov r10, [rip + .Lstub_state]",
    "xor eax, eax",
    "lock cmpxchg [r10], rbx",
    "pop rbx; pop r9; pop r8; pop rcx; pop rdx; pop rsi; pop rdi; pop rax",
    "jmp rax",
    "memprofd_stub_end:",
    ".set .Lstub_state, memprofd_stub_end",
    ".set .Lstub_code, memprofd_stub_end + 8",
    ".set .Lstub_total, memprofd_stub_end + 12",
    ".set .Lstub_name, memprofd_stub_end + 16",
    ".popsection",
    map = const MAP,
    enter = const ENTER,
    error_byte = const ERROR_BYTE,
    memfd_flags = const MEMFD_FLAGS,
    zeros_flags = const ZEROS_FLAGS,
    file_flags = const FILE_FLAGS,
    data_bytes = const DATA_BYTES,
    memfd_create = const libc::SYS_memfd_create,
    mmap = const libc::SYS_mmap,
    close = const libc::SYS_close,
);

unsafe extern "C" {
    static memprofd_stub: u8;
    static memprofd_stub_end: u8;
}

/// The stub for the state word at `state`. It runs at any address.
pub(crate) fn stub(state: u64, code_bytes: u32, total_bytes: u32) -> Vec<u8> {
    let (start, end) = (&raw const memprofd_stub, &raw const memprofd_stub_end);
    // SAFETY: the two labels enclose constant bytes.
    let code = unsafe { std::slice::from_raw_parts(start, end.addr() - start.addr()) };
    let sizes = [code_bytes, total_bytes].map(u32::to_le_bytes);
    [code, &state.to_le_bytes(), sizes.as_flattened(), FILE_NAME.to_bytes_with_nul()].concat()
}

pub(crate) fn entries_bytes(count: usize) -> u64 {
    8 + ENTRY_BYTES * count as u64
}

/// The address of one of the [`entries`] at `start`.
pub(crate) fn entry(start: u64, index: usize) -> u64 {
    start + entries_bytes(index)
}

/// For each function, code that puts its address into `rax` and jumps to the stub. Gives `None` if
/// one is too far from `start`.
pub(crate) fn entries(start: u64, stub: u64, functions: &[u64]) -> Option<Vec<u8>> {
    let mut code = stub.to_le_bytes().to_vec();
    for (index, &function) in functions.iter().enumerate() {
        let at = entry(start, index);
        code.extend([0x48, 0x8d, 0x05].into_iter().chain(distance(at + 7, function)?));
        code.extend([0xff, 0x25].into_iter().chain(distance(at + ENTRY_BYTES, start)?));
    }
    Some(code)
}

pub(crate) fn jump(from: u64, to: u64) -> Option<Vec<u8>> {
    Some([0xe9].into_iter().chain(distance(from + JUMP_BYTES, to)?).collect())
}

pub(crate) fn short_jump(from: u64, to: u64) -> Option<Vec<u8>> {
    let distance = i8::try_from(to.wrapping_sub(from + SHORT_JUMP_BYTES).cast_signed()).ok()?;
    Some(vec![0xeb, distance.cast_unsigned()])
}

fn distance(from: u64, to: u64) -> Option<[u8; 4]> {
    i32::try_from(to.wrapping_sub(from).cast_signed()).ok().map(i32::to_le_bytes)
}
