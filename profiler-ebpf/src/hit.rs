//! One trap, and the process it belongs to.

use core::ffi::c_void;

use aya_ebpf::helpers::{
    bpf_get_attach_cookie, bpf_get_current_pid_tgid, bpf_get_smp_processor_id, bpf_ktime_get_ns,
};
use profiler_common::event::Header;
use profiler_common::probe::{Cookie, Signature, flag};
use profiler_common::slot::Slot;

use crate::intrinsics::{add, load};
use crate::maps::SLOTS;
use crate::x86_64::UserRegisters;

pub struct Hit {
    pub registers: UserRegisters,
    pub signature: Signature,
    pub flags: u16,
    pub slot_index: u32,
    pub slot: &'static Slot,
    pub process: u32,
    pub thread: u32,
}

impl Hit {
    /// `None` while the process is not being recorded.
    #[inline(always)]
    pub fn new(context: *mut c_void, is_entry: bool) -> Option<Self> {
        let cookie = cookie(context);
        let slot = SLOTS.get(cookie.slot.into())?;
        // Also while the probes are on their way out: the trap is paid all the same.
        if load(&slot.is_governed) != 0 {
            add(&slot.work.traps, 1);
            if is_entry && cookie.flags & flag::STEPPED != 0 {
                add(&slot.work.single_steps, 1);
            }
        }
        let process = load(&slot.process) as u32;
        let registers = UserRegisters::new(context);
        (process != 0).then_some(Self {
            registers,
            signature: cookie.signature,
            flags: cookie.flags,
            slot_index: cookie.slot.into(),
            slot,
            process,
            thread: bpf_get_current_pid_tgid() as u32,
        })
    }

    #[inline(always)]
    pub fn header(&self, kind: u8) -> Header {
        header(kind, self.slot, self.process, self.thread)
    }
}

#[inline(always)]
pub fn cookie(context: *mut c_void) -> Cookie {
    // SAFETY: `context` is the program's own.
    bytemuck::cast(unsafe { bpf_get_attach_cookie(context) })
}

#[inline(always)]
pub fn header(kind: u8, slot: &Slot, process: u32, thread: u32) -> Header {
    // SAFETY: these helpers take no arguments.
    let (cpu, time_ns) = unsafe { (bpf_get_smp_processor_id() as u16, bpf_ktime_get_ns()) };
    let lost_frees = load(&slot.lost.frees) as u32;
    Header { kind, epoch: load(&slot.epoch) as u8, cpu, process, time_ns, thread, lost_frees }
}
