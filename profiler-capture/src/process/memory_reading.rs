//! A process's memory as the kernel counts it, to hold against what the probes have seen.

use super::maps::{self, mappings_with_permissions};
use super::{Mapping, Status, memory};

#[derive(Clone, Copy, Debug, Default, PartialEq, serde::Serialize, serde::Deserialize)]
pub struct MemoryReading {
    /// The resident bytes that no file backs.
    pub anonymous: u64,
    /// The address space of the main stack, and of the files' writable data and `.bss`.
    pub fixed: u64,
    /// All other private, writable address space.
    pub dynamic: u64,
    pub threads: u64,
}

/// The memory that a leak adds to, in bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, serde::Serialize, serde::Deserialize)]
pub struct Footprint {
    /// Resident or in swap.
    pub anonymous: u64,
    /// The private, writable address space.
    pub data: u64,
}

impl Footprint {
    /// `None` once the process has exited.
    pub fn take(pid: u32) -> Option<Self> {
        let status = Status::read(pid);
        let anonymous = status.bytes("RssAnon:")? + status.bytes("VmSwap:").unwrap_or(0);
        Some(Self { anonymous, data: status.bytes("VmData:").unwrap_or(0) })
    }
}

impl MemoryReading {
    /// `None` once the process has exited.
    pub fn take(pid: u32) -> Option<Self> {
        let before = memory(pid).anonymous;
        let threads = Status::read(pid).numbers("Threads:").next()?.into();
        let layout = Self::of_maps(&maps::read(pid).ok()?);
        // What was mapped or unmapped meanwhile may be missing from the list.
        let anonymous = before.min(memory(pid).anonymous);
        (anonymous > 0 && layout.fixed > 0).then_some(Self { anonymous, threads, ..layout })
    }

    fn of_maps(maps: &[u8]) -> Self {
        let (mut reading, mut previous) = (Self::default(), None::<(Mapping, &[u8])>);
        for (mapping, permissions) in mappings_with_permissions(maps) {
            let before = previous.filter(|(it, _)| it.inode != 0 && it.end == mapping.start);
            if let [_, b'w', _, b'p'] = permissions {
                let is_bss =
                    matches!(before, Some((_, b"rw-p"))) && mapping.path.as_os_str().is_empty();
                let is_fixed =
                    mapping.inode != 0 || is_bss || mapping.path.as_os_str() == "[stack]";
                *if is_fixed { &mut reading.fixed } else { &mut reading.dynamic } +=
                    mapping.end - mapping.start;
                // The loader has written to the data that it then made read-only.
                if let Some((relocated, b"r--p")) = before.filter(|it| it.0.inode == mapping.inode)
                {
                    reading.fixed += relocated.end - relocated.start;
                }
            }
            previous = Some((mapping, permissions));
        }
        reading
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_data_of_files_and_the_main_stack_are_fixed() {
        let maps = "1000-2000 r-xp 00000000 fe:00 7 /app\n\
                    2000-3000 r--p 00001000 fe:00 7 /app\n\
                    3000-5000 rw-p 00002000 fe:00 7 /app\n\
                    5000-9000 rw-p 00000000 00:00 0 \n\
                    10000-20000 rw-p 00000000 00:00 0 [heap]\n\
                    20000-40000 rw-p 00000000 00:00 0 \n\
                    40000-80000 ---p 00000000 00:00 0 \n\
                    80000-90000 rw-s 00000000 00:01 9 /dev/zero (deleted)\n\
                    f0000-f8000 rw-p 00000000 00:00 0 [stack]\n";
        let reading = MemoryReading::of_maps(maps.as_bytes());
        assert_eq!((reading.fixed, reading.dynamic), (0xf000, 0x30000));
    }
}
