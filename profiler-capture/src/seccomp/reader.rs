//! Copies the filters of one process's threads out of the kernel, with a task iterator.

use std::fs::File;
use std::io::{ErrorKind, Read};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};

use anyhow::{Context, Result, bail, ensure};
use aya::maps::{Array, Map, MapData};
use bytemuck::Zeroable;
use profiler_common::seccomp::{Offsets, Walk, found};

use super::Filters;
use crate::probes::btf::Btf;
use crate::probes::{Privileges, syscall};
use crate::process;

static OBJECT: &[u8] = aya::include_bytes_aligned!("../../bpf/seccomp.bpf.o");
const PROGRAM: &str = "read_filters";
const MAP: &str = "WALK";

/// A walk is cut short only by a thread that exits just as it is visited.
const MAX_WALKS: usize = 100;
const FAILURES: [(u64, &str); 3] = [
    (found::UNKNOWN_MODE, "a thread is in a seccomp mode that memprofd does not know"),
    (found::NO_ORIGINAL, "this kernel keeps only their translations"),
    (found::UNREADABLE, "the kernel's structures are not as its BTF describes them"),
];

pub struct Reader {
    program: OwnedFd,
    state: Array<MapData, [u8; size_of::<Walk>()]>,
    offsets: Offsets,
}

impl Reader {
    pub fn load() -> Result<Self> {
        ensure!(
            Privileges::held()?.can_load_bpf(),
            "that needs CAP_BPF and CAP_PERFMON; run memprofd as root, outside any user namespace"
        );
        let btf = Btf::of_kernel()?;
        let mut object = aya_obj::Object::parse(OBJECT)?;
        let definition = object.maps.remove(MAP).context("the BPF object has no map")?;
        let map = MapData::create(definition.clone(), MAP, None)
            .context("the kernel refused a BPF map")?;
        let text = object.functions.keys().map(|&(section, _)| section).collect();
        let maps = [(MAP, map.fd().as_fd().as_raw_fd(), &definition)];
        object.relocate_maps(maps.into_iter(), &text)?;
        object.relocate_calls(&text)?;

        let program = &object.programs[PROGRAM];
        let code = &object.functions[&program.function_key()].instructions;
        let target = btf.function_id("bpf_iter_task")?;
        let program = syscall::load_iterator(PROGRAM, code, &program.license, target).context(
            "the kernel refused the BPF program, as it does under lockdown=confidentiality \
             (MEMPROFD_LOG=debug shows the verifier's reason)",
        )?;
        Ok(Self { program, state: Map::Array(map).try_into()?, offsets: offsets(&btf)? })
    }

    pub fn read(&mut self, pid: u32) -> Result<Filters> {
        for _ in 0..MAX_WALKS {
            let filters = self.walk(pid)?;
            ensure!(process::is_live(pid, process::live_thread(pid)), "it has exited");
            if let Some(filters) = filters {
                return Ok(filters);
            }
        }
        bail!("its threads kept exiting while they were read; try again")
    }

    /// Gives `None` if the walk ended before the last thread.
    fn walk(&mut self, pid: u32) -> Result<Option<Filters>> {
        let mut walk = Walk { offsets: self.offsets, ..Walk::zeroed() };
        self.state.set(0, bytemuck::cast_ref::<_, [u8; size_of::<Walk>()]>(&walk), 0)?;
        let threads = syscall::iterate_threads(&self.program, pid)
            .context("the kernel refused a task iterator; memprofd needs Linux 6.1 or later")?;
        let mut threads = File::from(threads);

        let (mut filters, mut stack) = (Filters::default(), Vec::new());
        let mut has_ended = false;
        while !has_ended {
            // The program writes no output, so a read ends only at a copy or after the last thread.
            has_ended = match threads.read(&mut [0]) {
                Ok(_) => true,
                Err(error) if error.kind() == ErrorKind::WouldBlock => false,
                Err(error) => return Err(error).context("the task iterator failed"),
            };
            let copies = walk.copies;
            walk = bytemuck::cast(self.state.get(&0, 0)?);
            if let Some((_, cause)) = FAILURES.iter().find(|(bit, _)| walk.found & bit != 0) {
                bail!(*cause);
            }
            if walk.copies != copies {
                // The program starts anew when a thread adds a filter or exits.
                stack.truncate(walk.depth as usize - 1);
                stack.push(walk.instructions[..walk.length as usize].to_vec());
                if walk.next == 0 {
                    filters.stacks.insert(std::mem::take(&mut stack));
                }
            }
        }
        filters.has_strict_mode = walk.found & found::STRICT_MODE != 0;
        filters.has_user_dispatch = walk.found & found::USER_DISPATCH != 0;
        Ok((walk.found & found::LAST_THREAD != 0).then_some(filters))
    }
}

fn offsets(btf: &Btf) -> Result<Offsets> {
    let in_task = |member| btf.offset("task_struct", member);
    let seccomp = in_task("seccomp")?;
    Ok(Offsets {
        task_flags: in_task("flags")?,
        task_syscall_work: in_task("thread_info")? + btf.offset("thread_info", "syscall_work")?,
        task_mode: seccomp + btf.offset("seccomp", "mode")?,
        task_filter: seccomp + btf.offset("seccomp", "filter")?,
        task_signal: in_task("signal")?,
        task_thread_node: in_task("thread_node")?,
        signal_thread_head: btf.offset("signal_struct", "thread_head")?,
        filter_prev: btf.offset("seccomp_filter", "prev")?,
        filter_prog: btf.offset("seccomp_filter", "prog")?,
        prog_orig_prog: btf.offset("bpf_prog", "orig_prog")?,
        orig_len: btf.offset("sock_fprog_kern", "len")?,
        orig_filter: btf.offset("sock_fprog_kern", "filter")?,
    })
}
