//! Loads and links programs. aya 0.14 has no uprobe_multi links, and all kinds go one way.

use std::ffi::CStr;
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd};

use aya_obj::generated::{
    BPF_F_UPROBE_MULTI_RETURN, bpf_attach_type, bpf_cmd, bpf_insn, bpf_map_type, bpf_prog_type,
};

use super::uninterrupted;

pub const PERF_EVENT: u32 = bpf_attach_type::BPF_PERF_EVENT as u32;
pub const TRACE_UPROBE_MULTI: u32 = bpf_attach_type::BPF_TRACE_UPROBE_MULTI as u32;
/// Newer than aya's bindings.
pub const TRACE_UPROBE_SESSION: u32 = 57;
pub const RETURN_PROBE: u32 = BPF_F_UPROBE_MULTI_RETURN;

/// The leading fields of `union bpf_attr` for `BPF_PROG_LOAD`.
#[derive(Default)]
#[repr(C)]
struct ProgramLoad {
    program_type: u32,
    instruction_count: u32,
    instructions: u64,
    license: u64,
    log_level: u32,
    log_size: u32,
    log: u64,
    kernel_version: u32,
    flags: u32,
    name: [u8; 16],
    interface: u32,
    attach_type: u32,
}

/// `union bpf_attr` for `BPF_LINK_CREATE` of a uprobe_multi link.
#[derive(Default)]
#[repr(C)]
struct LinkCreate {
    program: i32,
    target: u32,
    attach_type: u32,
    link_flags: u32,
    path: u64,
    offsets: u64,
    semaphores: u64,
    cookies: u64,
    count: u32,
    flags: u32,
    pid: i32,
    padding: u32,
}

/// `union bpf_attr` for `BPF_LINK_CREATE` of a link to a perf event.
#[repr(C)]
struct PerfLinkCreate {
    program: i32,
    event: i32,
    attach_type: u32,
    link_flags: u32,
    cookie: u64,
}

/// The link keeps the event open.
pub fn link_to_event(program: &OwnedFd, event: &OwnedFd, cookie: u64) -> io::Result<OwnedFd> {
    let (program, event) = (program.as_raw_fd(), event.as_raw_fd());
    let request = PerfLinkCreate { program, event, attach_type: PERF_EVENT, link_flags: 0, cookie };
    // SAFETY: the request holds no pointers.
    unsafe { bpf(bpf_cmd::BPF_LINK_CREATE, &request) }
}

pub fn empty_program_array() -> io::Result<OwnedFd> {
    let (key_bytes, value_bytes, entries) = (4, 4, 1);
    let request = [bpf_map_type::BPF_MAP_TYPE_PROG_ARRAY as u32, key_bytes, value_bytes, entries];
    // SAFETY: these are the leading fields of the request, and none is a pointer.
    unsafe { bpf(bpf_cmd::BPF_MAP_CREATE, &request) }
}

pub fn load_program(
    name: &str,
    kind: bpf_prog_type,
    instructions: &[bpf_insn],
    license: &CStr,
    attach_type: u32,
) -> io::Result<OwnedFd> {
    let mut request = ProgramLoad {
        program_type: kind as u32,
        instruction_count: instructions.len() as u32,
        instructions: instructions.as_ptr() as u64,
        license: license.as_ptr() as u64,
        attach_type,
        ..ProgramLoad::default()
    };
    request.name.iter_mut().zip(name.bytes().take(15)).for_each(|(to, from)| *to = from);
    // SAFETY: the request's pointers outlive the call.
    unsafe { bpf(bpf_cmd::BPF_PROG_LOAD, &request) }.inspect_err(|_| {
        if log::log_enabled!(log::Level::Debug) {
            let mut text = vec![0u8; 64 << 10];
            (request.log_level, request.log_size) = (1, text.len() as u32);
            request.log = text.as_mut_ptr() as u64;
            // SAFETY: as above. The load is repeated only for its log.
            let _ = unsafe { bpf(bpf_cmd::BPF_PROG_LOAD, &request) };
            log::debug!("verifier: {}", String::from_utf8_lossy(&text).trim_end_matches('\0'));
        }
    })
}

#[derive(Clone, Copy, Default)]
pub struct Probe {
    pub offset: u64,
    /// The file offset of a counter that the kernel raises in the process while it is probed, or 0.
    pub semaphore: u64,
    pub cookie: u64,
}

pub struct MultiLink<'a> {
    pub program: BorrowedFd<'a>,
    pub attach_type: u32,
    pub flags: u32,
    pub path: &'a CStr,
    pub probes: &'a [Probe],
    pub pid: i32,
}

impl MultiLink<'_> {
    pub fn create(&self) -> io::Result<OwnedFd> {
        // The kernel takes pid 0 to mean every process.
        assert_ne!(self.pid, 0);
        let (offsets, semaphores, cookies): (Vec<u64>, Vec<u64>, Vec<u64>) =
            self.probes.iter().map(|it| (it.offset, it.semaphore, it.cookie)).collect();
        let request = LinkCreate {
            program: self.program.as_raw_fd(),
            attach_type: self.attach_type,
            path: self.path.as_ptr() as u64,
            offsets: offsets.as_ptr() as u64,
            semaphores: semaphores.as_ptr() as u64,
            cookies: cookies.as_ptr() as u64,
            count: offsets.len() as u32,
            flags: self.flags,
            pid: self.pid,
            ..LinkCreate::default()
        };
        let (command, address) = (bpf_cmd::BPF_LINK_CREATE as usize, &raw const request as usize);
        let arguments = [command, address, size_of_val(&request), 0, 0];
        // SAFETY: the request's pointers outlive the call, and the arrays have `count` items. The
        // descriptor is new and has no other owner.
        unsafe {
            Ok(OwnedFd::from_raw_fd(uninterrupted::syscall(libc::SYS_bpf, arguments)? as i32))
        }
    }
}

/// # Safety
/// `request` must be valid for `command`, and the command must return a descriptor.
unsafe fn bpf<T>(command: bpf_cmd, request: &T) -> io::Result<OwnedFd> {
    // SAFETY: the caller's promise.
    match unsafe { libc::syscall(libc::SYS_bpf, command as u32, request, size_of::<T>()) } {
        -1 => Err(io::Error::last_os_error()),
        // SAFETY: the descriptor is new and has no other owner.
        fd => Ok(unsafe { OwnedFd::from_raw_fd(fd as i32) }),
    }
}
