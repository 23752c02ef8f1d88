//! Loads the embedded BPF object.

use std::collections::HashSet;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use aya::maps::{Map, MapData, RingBuf};
use aya::{Ebpf, EbpfLoader};
use aya_obj::generated::bpf_prog_type;

use super::operands::OperandTable;
use super::{Privileges, Slots, btf, preemption, syscall};
use crate::arch::Hazards;

static OBJECT: &[u8] = aya::include_bytes_aligned!("../../bpf/memprofd.bpf.o");

/// The BPF maps, and the programs that are ready to be loaded.
pub struct Kernel {
    /// The object, relocated against the maps that aya created.
    relocated: aya_obj::Object,
    pub slots: Arc<Slots>,
    pub(super) operands: Arc<OperandTable>,
    /// The relocated instructions name maps by these descriptors.
    _maps: Vec<OwnedFd>,
}

/// The ring buffer that the BPF programs write their events to.
pub type Ring = RingBuf<MapData>;

impl Kernel {
    /// `ring_bytes` must be a power of two.
    pub fn load(ring_bytes: u32) -> Result<(Self, Ring)> {
        ensure!(
            Privileges::held()?.may_probe,
            "no privilege to set probes (CAP_BPF and CAP_PERFMON); run memprofd as root, with sudo"
        );
        let settings = btf::settings(ring_bytes)?;
        let mut ebpf = EbpfLoader::new()
            .btf(None)
            .override_global("SETTINGS", bytemuck::bytes_of(&settings), true)
            .map_max_entries("EVENTS", ring_bytes)
            .load(OBJECT)
            .context("the kernel refused the BPF maps; memprofd needs Linux 6.1 or later, and root outside any user namespace")?;

        let mut relocated = aya_obj::Object::parse(OBJECT)?;
        let definitions = std::mem::take(&mut relocated.maps);
        let mut maps = Vec::new();
        for name in definitions.keys() {
            maps.push(map_descriptor(&ebpf, name)?.try_clone_to_owned()?);
        }
        let text: HashSet<usize> =
            relocated.functions.keys().map(|&(section, _)| section).collect();
        let named = definitions.iter().zip(&maps);
        relocated.relocate_maps(
            named.map(|((name, map), fd)| (name.as_str(), fd.as_raw_fd(), map)),
            &text,
        )?;
        relocated.relocate_calls(&text)?;

        let slots = Slots::map(map_descriptor(&ebpf, "SLOTS")?)?;
        let events = ebpf.take_map("EVENTS").context("the BPF object has no ring")?.try_into()?;
        let operands = ebpf.take_map("OPERANDS").context("the BPF object has no operands")?;
        let operands = Arc::new(OperandTable::new(operands)?);
        Ok((Self { relocated, slots, operands, _maps: maps }, events))
    }

    pub(super) fn load_program(&self, name: &str, attach_type: u32) -> Result<OwnedFd> {
        let program = &self.relocated.programs[name];
        let code = &self.relocated.functions[&program.function_key()].instructions;
        let load = |kind, code: &[_]| {
            syscall::load_program(name, kind, code, &program.license, attach_type)
                .with_context(|| refused(name))
        };
        match program.section {
            // This program runs in an interrupt and cannot be preempted, so it needs no workaround.
            aya_obj::ProgramSection::PerfEvent => {
                load(bpf_prog_type::BPF_PROG_TYPE_PERF_EVENT, code)
            }
            _ => {
                // Programs with different attach types cannot share a program array.
                let programs = syscall::empty_program_array().with_context(|| refused(name))?;
                let code = preemption::on_threads_stack(code, programs.as_fd());
                load(bpf_prog_type::BPF_PROG_TYPE_KPROBE, &code)
            }
        }
    }
}

/// Finds out which ways of probing are unsafe on the running kernel.
pub fn hazards() -> Hazards {
    Hazards::detect(btf::mentions)
}

fn refused(program: &str) -> String {
    format!(
        "the kernel refused the BPF program {program}; memprofd needs Linux 6.1 or later \
         with CONFIG_UPROBE_EVENTS (MEMPROFD_LOG=debug shows the verifier's reason)"
    )
}

fn map_descriptor<'a>(ebpf: &'a Ebpf, name: &str) -> Result<BorrowedFd<'a>> {
    match ebpf.map(name) {
        Some(Map::Array(map) | Map::LruHashMap(map) | Map::RingBuf(map)) => Ok(map.fd().as_fd()),
        _ => bail!("the BPF map {name} is missing or of an unexpected kind"),
    }
}
