//! Identifies a frame's code, and describes it the first time.

use aya_ebpf::helpers::generated::bpf_probe_read_user;
use profiler_common::event::{Header, PythonCode, kind};
use profiler_common::python::{self, KnownCode, PIECE_BYTES};

use super::scratch::{Recent, Scratch};
use super::{CONTINUE, STOP, repeat};
use crate::intrinsics::{forget_memory, opaque};
use crate::maps::{KNOWN_PYTHON_CODE, KNOWN_PYTHON_CODE_BITS};
use crate::ring;

/// More than the longest description has.
const MAX_PIECES: u32 = 512;

/// Code can be freed and replaced without any allocation in between. So new code is read in this many
/// walks, and code at an address where that has happened is read in all.
const NEW_CODE_CHECKS: u64 = 64;

#[inline(always)]
fn set_of(key: u64) -> Option<&'static KnownCode> {
    KNOWN_PYTHON_CODE.get((key >> (u64::BITS - KNOWN_PYTHON_CODE_BITS)) as u32)
}

/// Fills in [`Scratch::identified`], and tells whether it could.
#[inline(always)]
pub fn identify(scratch: &mut Scratch) -> bool {
    if !read_identity(scratch) {
        return false;
    }
    let Header { process, lost_frees, .. } = scratch.stack.head.header;
    // An address differs from every id by its highest bit.
    let reused = KnownCode::key(process.into(), !scratch.frame.code);
    if let Some(set) = set_of(reused) {
        let Scratch { last, identified, .. } = scratch;
        if !set.contains(reused) && last.key == identified.key && last.id != identified.id {
            set.insert(reused);
        }
        identified.checks_left = last.checks_left | u64::from(set.contains(reused));
    }
    // Frees are lost whenever descriptions are.
    let key =
        KnownCode::key(u64::from(process) << 32 | u64::from(lost_frees), scratch.identified.id);
    if let Some(set) = set_of(key)
        && !set.contains(key)
    {
        scratch.identified.checks_left = NEW_CODE_CHECKS;
        scratch.is_described = 0;
        if read_description(scratch) {
            repeat(MAX_PIECES, scratch, send_piece);
        } else {
            send_unread(scratch);
        }
        if scratch.is_described == 0 {
            return false;
        }
        set.insert(key);
    }
    true
}

#[inline(never)]
fn read_identity(scratch: &mut Scratch) -> bool {
    let Scratch { memory, layout, frame, .. } = scratch;
    let Some(id) = python::identify(memory, layout, frame.code) else { return false };
    let Some(bytecode) = python::bytecode(memory, layout, frame) else { return false };
    scratch.identified = Recent { key: Recent::key_of(frame), id, bytecode, ..scratch.last };
    true
}

#[inline(never)]
fn read_description(scratch: &mut Scratch) -> bool {
    let (code, id) = (scratch.frame.code, scratch.identified.id);
    scratch.description.read(&mut scratch.memory, &scratch.layout, code, id).is_some()
}

extern "C" fn send_piece(_: u64, scratch: &mut &mut Scratch) -> u64 {
    let scratch = &mut **scratch;
    let Some(source) = scratch.description.next_piece() else {
        scratch.is_described = 1;
        return STOP;
    };
    let header = Header { kind: kind::PYTHON_CODE, ..scratch.stack.head.header };
    scratch.piece.head = PythonCode { header, code: scratch.description.code };
    forget_memory();
    let (bytes, piece) = (opaque(scratch.piece.head.code.piece_bytes.into()), &mut scratch.piece);
    if bytes > PIECE_BYTES as u64 {
        return STOP;
    }
    // SAFETY: the helper checks the address, and the piece has room.
    if unsafe { bpf_probe_read_user(piece.bytes.as_mut_ptr().cast(), bytes as u32, source as _) }
        != 0
    {
        send_unread(scratch);
        return STOP;
    }
    // SAFETY: the bytes follow the head.
    let is_sent = unsafe { ring::send_copy(piece, size_of::<PythonCode>() as u64 + bytes) };
    if is_sent { CONTINUE } else { STOP }
}

/// These programs cannot read a page that is not resident, so memprofd is asked to.
#[inline(always)]
fn send_unread(scratch: &mut Scratch) {
    let head = &mut scratch.piece.head;
    head.header = Header { kind: kind::UNREAD_PYTHON_CODE, ..scratch.stack.head.header };
    (head.code.id, head.code.address) = (scratch.identified.id, scratch.frame.code);
    // SAFETY: that is its size.
    scratch.is_described = unsafe { ring::send_copy(head, size_of::<PythonCode>() as u64) }.into();
}
