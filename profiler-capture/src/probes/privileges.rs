//! What memprofd's capabilities allow.

const SYS_PTRACE: u64 = 1 << 19;
const SYS_ADMIN: u64 = 1 << 21;
const PERFMON_AND_BPF: u64 = 1 << 38 | 1 << 39;

#[derive(Default)]
pub struct Privileges {
    pub may_probe: bool,
    pub reaches_other_users: bool,
}

impl Privileges {
    /// The root of a user namespace has every capability, and they do not count for BPF.
    pub fn can_load_bpf(&self) -> bool {
        let is_whole = |map: String| map.split_whitespace().eq(["0", "0", "4294967295"]);
        self.may_probe && std::fs::read_to_string("/proc/self/uid_map").map_or(true, is_whole)
    }

    pub fn held() -> anyhow::Result<Self> {
        let held = procfs::process::Process::myself()?.status()?.capeff;
        let has = |wanted| held & wanted == wanted;
        Ok(Self {
            may_probe: has(SYS_ADMIN) || has(PERFMON_AND_BPF),
            reaches_other_users: has(SYS_PTRACE),
        })
    }
}
