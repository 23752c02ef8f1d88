//! The `bpf` system calls that load and link programs. aya 0.14 has no uprobe_multi links, so every
//! kind of link is made here.

use std::ffi::{CStr, c_long};
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};

use aya_obj::generated::{
    bpf_attach_type, bpf_attr, bpf_cmd, bpf_insn, bpf_map_type, bpf_prog_type,
};
use nix::errno::Errno;

use super::functions;

pub const TRACE_UPROBE_MULTI: u32 = bpf_attach_type::BPF_TRACE_UPROBE_MULTI as u32;
const TRACE_ITER: u32 = bpf_attach_type::BPF_TRACE_ITER as u32;
/// Newer than aya's bindings.
pub const TRACE_UPROBE_SESSION: u32 = 57;

#[derive(Clone, Copy, Default)]
pub struct Probe {
    pub offset: u64,
    /// The file offset of a USDT semaphore, which the kernel raises while the probe is set, or 0.
    pub semaphore: u64,
    pub cookie: u64,
}

/// The offsets, the semaphores and the cookies of some probes.
pub struct ProbeArrays(Vec<u64>, Vec<u64>, Vec<u64>);

impl FromIterator<Probe> for ProbeArrays {
    fn from_iter<T: IntoIterator<Item = Probe>>(probes: T) -> Self {
        let (offsets, semaphores, cookies) =
            probes.into_iter().map(|it| (it.offset, it.semaphore, it.cookie)).collect();
        Self(offsets, semaphores, cookies)
    }
}

/// Runs `program` each time a perf event fires. The link keeps the event open.
pub fn link_to_event(program: &OwnedFd, event: &OwnedFd, cookie: u64) -> io::Result<OwnedFd> {
    // SAFETY: the request holds no pointers.
    unsafe {
        bpf(bpf_cmd::BPF_LINK_CREATE, |request| {
            let link = &mut request.link_create;
            link.__bindgen_anon_1.prog_fd = program.as_raw_fd() as u32;
            link.__bindgen_anon_2.target_fd = event.as_raw_fd() as u32;
            link.attach_type = bpf_attach_type::BPF_PERF_EVENT as u32;
            link.__bindgen_anon_3.perf_event.bpf_cookie = cookie;
        })
    }
}

/// Sets probes on the file at `path` in one process, with a single multi or session link.
pub fn link_uprobes(
    program: &OwnedFd,
    attach_type: u32,
    flags: u32,
    path: &CStr,
    ProbeArrays(offsets, semaphores, cookies): &ProbeArrays,
    pid: u32,
) -> io::Result<OwnedFd> {
    // The kernel takes pid 0 to mean every process.
    assert_ne!(pid, 0);
    // SAFETY: the request's pointers outlive the call, and the arrays have `cnt` items.
    unsafe {
        bpf(bpf_cmd::BPF_LINK_CREATE, |request| {
            request.link_create.__bindgen_anon_1.prog_fd = program.as_raw_fd() as u32;
            request.link_create.attach_type = attach_type;
            let multi = &mut request.link_create.__bindgen_anon_3.uprobe_multi;
            multi.path = path.as_ptr() as u64;
            multi.offsets = offsets.as_ptr() as u64;
            multi.ref_ctr_offsets = semaphores.as_ptr() as u64;
            multi.cookies = cookies.as_ptr() as u64;
            (multi.cnt, multi.flags, multi.pid) = (offsets.len() as u32, flags, pid);
        })
    }
}

/// Each `read` of the result runs `program` on further threads of one process. The pid is one of
/// the caller's PID namespace.
pub fn iterate_threads(program: &OwnedFd, pid: u32) -> io::Result<OwnedFd> {
    // The kernel takes pid 0 to mean every process.
    assert_ne!(pid, 0);
    // The `task` of `union bpf_iter_link_info`: a thread, a process, or a pidfd.
    let tasks = [0, pid, 0];
    // SAFETY: the request's pointer outlives the call.
    let link = unsafe {
        bpf(bpf_cmd::BPF_LINK_CREATE, |request| {
            request.link_create.__bindgen_anon_1.prog_fd = program.as_raw_fd() as u32;
            request.link_create.attach_type = TRACE_ITER;
            let iterator = &mut request.link_create.__bindgen_anon_3.__bindgen_anon_1;
            iterator.iter_info = tasks.as_ptr() as u64;
            iterator.iter_info_len = size_of_val(&tasks) as u32;
        })
    }?;
    // SAFETY: the request holds no pointers.
    unsafe {
        bpf(bpf_cmd::BPF_ITER_CREATE, |request| {
            request.iter_create.link_fd = link.as_raw_fd() as u32;
        })
    }
}

pub fn empty_program_array() -> io::Result<OwnedFd> {
    // SAFETY: the request holds no pointers.
    unsafe {
        bpf(bpf_cmd::BPF_MAP_CREATE, |request| {
            let map = &mut request.__bindgen_anon_1;
            map.map_type = bpf_map_type::BPF_MAP_TYPE_PROG_ARRAY as u32;
            (map.key_size, map.value_size, map.max_entries) = (4, 4, 1);
        })
    }
}

pub fn load_program(
    name: &str,
    kind: bpf_prog_type,
    code: &[bpf_insn],
    license: &CStr,
    attach_type: u32,
) -> io::Result<OwnedFd> {
    load_for_target(name, kind, code, license, attach_type, 0)
}

/// `target` is the BTF id of the kernel function that stands for the kind of iterator.
pub fn load_iterator(
    name: &str,
    code: &[bpf_insn],
    license: &CStr,
    target: u32,
) -> io::Result<OwnedFd> {
    load_for_target(name, bpf_prog_type::BPF_PROG_TYPE_TRACING, code, license, TRACE_ITER, target)
}

fn load_for_target(
    name: &str,
    kind: bpf_prog_type,
    code: &[bpf_insn],
    license: &CStr,
    attach_type: u32,
    target: u32,
) -> io::Result<OwnedFd> {
    let (types, functions) = (load_types(&functions::TYPES)?, functions::starts(code));
    // SAFETY: the request's pointers outlive the call.
    let load = |log: &mut [u8]| unsafe {
        bpf(bpf_cmd::BPF_PROG_LOAD, |request| {
            let program = &mut request.__bindgen_anon_3;
            (program.prog_type, program.expected_attach_type) = (kind as u32, attach_type);
            (program.insns, program.insn_cnt) = (code.as_ptr() as u64, code.len() as u32);
            program.attach_btf_id = target;
            program.prog_btf_fd = types.as_raw_fd() as u32;
            (program.func_info, program.func_info_cnt) =
                (functions.as_ptr() as u64, functions.len() as u32);
            program.func_info_rec_size = size_of_val(&functions[0]) as u32;
            program.license = license.as_ptr() as u64;
            // The last byte of the name stays 0.
            program.prog_name[..15].iter_mut().zip(name.bytes()).for_each(|(to, it)| *to = it as _);
            if !log.is_empty() {
                (program.log_level, program.log_size) = (1, log.len() as u32);
                program.log_buf = log.as_mut_ptr() as u64;
            }
        })
    };
    load(&mut []).inspect_err(|_| {
        if log::log_enabled!(log::Level::Debug) {
            // The load is repeated only to get the verifier's log.
            let mut text = vec![0u8; 64 << 10];
            let _ = load(&mut text);
            log::debug!("verifier: {}", String::from_utf8_lossy(&text).trim_end_matches('\0'));
        }
    })
}

fn load_types(btf: &[u32]) -> io::Result<OwnedFd> {
    // SAFETY: the request's pointer outlives the call.
    unsafe {
        bpf(bpf_cmd::BPF_BTF_LOAD, |request| {
            let types = &mut request.__bindgen_anon_7;
            (types.btf, types.btf_size) = (btf.as_ptr() as u64, size_of_val(btf) as u32);
        })
    }
}

/// A kernel refuses a request unless every byte that it does not use is 0. An older one, whose
/// `bpf_attr` is smaller, does so with `E2BIG`. Moving a value need not preserve its padding, so the
/// request is zeroed and filled in place, one field at a time.
///
/// # Safety
/// `fill` must make a valid request for `command`, and the command must return a descriptor.
unsafe fn bpf(command: bpf_cmd, fill: impl FnOnce(&mut bpf_attr)) -> io::Result<OwnedFd> {
    let mut request = MaybeUninit::<bpf_attr>::zeroed();
    // SAFETY: zeros are a valid `bpf_attr`.
    fill(unsafe { request.assume_init_mut() });
    let arguments = [command as usize, request.as_mut_ptr() as usize, size_of::<bpf_attr>(), 0, 0];
    // SAFETY: the caller guarantees the request.
    unsafe { new_descriptor(libc::SYS_bpf, arguments) }
}

/// # Safety
/// The arguments must be valid for the call, and the call must return a new descriptor.
pub unsafe fn new_descriptor(number: c_long, [a, b, c, d, e]: [usize; 5]) -> io::Result<OwnedFd> {
    // SAFETY: the caller guarantees the arguments, and a new descriptor has no other owner.
    unsafe { Ok(OwnedFd::from_raw_fd(Errno::result(libc::syscall(number, a, b, c, d, e))? as i32)) }
}
