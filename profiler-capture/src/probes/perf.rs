//! Opens perf events. They carry ticks, side-band records and, before Linux 6.6, the probes.

use std::ffi::CStr;
use std::os::fd::OwnedFd;
use std::{fs, io};

use anyhow::{Context, Result};
use perf_event_open_sys::bindings::{self as perf, perf_event_attr};

use super::syscall::{Probe, new_descriptor};

pub const UPROBE_TYPE: &str = "/sys/bus/event_source/devices/uprobe/type";

/// The perf event type that this kernel has assigned to uprobes.
#[derive(Clone, Copy)]
pub struct UprobeSource(u32);

impl UprobeSource {
    pub fn find() -> Result<Self> {
        let number = fs::read_to_string(UPROBE_TYPE).with_context(|| {
            format!("cannot read {UPROBE_TYPE}; use a kernel with CONFIG_UPROBE_EVENTS")
        })?;
        Ok(Self(number.trim().parse()?))
    }

    /// Opens a probe that fires for every thread that shares the address space of `pid`.
    pub fn open(self, path: &CStr, probe: Probe, is_return: bool, pid: u32) -> io::Result<OwnedFd> {
        let mut attributes = event_of_type(self.0);
        attributes.config = probe.semaphore << 32 | u64::from(is_return);
        attributes.uprobe_path = path.as_ptr() as u64;
        attributes.probe_offset = probe.offset;
        open_event(&mut attributes, pid, -1)
    }
}

pub fn event_of_type(type_: u32) -> perf_event_attr {
    perf_event_attr { type_, size: size_of::<perf_event_attr>() as u32, ..Default::default() }
}

/// Opens a perf event on one thread. `cpu` is -1 for any CPU.
pub fn open_event(attributes: &mut perf_event_attr, thread: u32, cpu: i32) -> io::Result<OwnedFd> {
    let (no_group, flags) = (usize::MAX, perf::PERF_FLAG_FD_CLOEXEC as usize);
    let arguments = [&raw mut *attributes as usize, thread as usize, cpu as usize, no_group, flags];
    // SAFETY: the attributes are valid, and give their own size.
    unsafe { new_descriptor(libc::SYS_perf_event_open, arguments) }
}
