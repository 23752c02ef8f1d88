//! What memprofd's capabilities allow.

const DAC_OVERRIDE: u64 = 1 << 1;
const DAC_READ_SEARCH: u64 = 1 << 2;
const SYS_PTRACE: u64 = 1 << 19;
const SYS_ADMIN: u64 = 1 << 21;
const SYS_NICE: u64 = 1 << 23;
const PERFMON_AND_BPF: u64 = 1 << 38 | 1 << 39;

#[derive(Default)]
pub struct Privileges {
    pub may_probe: bool,
    /// Some kernels accept nothing less for uprobes or perf events.
    pub is_admin: bool,
    pub reaches_other_users: bool,
    pub reads_any_file: bool,
    pub may_clear_pages: bool,
    /// Its root has every capability, and they do not count for BPF.
    pub is_in_user_namespace: bool,
}

impl Privileges {
    pub fn can_load_bpf(&self) -> bool {
        self.may_probe && !self.is_in_user_namespace
    }

    pub fn held() -> anyhow::Result<Self> {
        let held = procfs::process::Process::myself()?.status()?.capeff;
        let has = |wanted| held & wanted == wanted;

        Ok(Self {
            may_probe: has(SYS_ADMIN) || has(PERFMON_AND_BPF),
            is_admin: has(SYS_ADMIN),
            reaches_other_users: has(SYS_PTRACE),
            reads_any_file: has(DAC_READ_SEARCH) || has(DAC_OVERRIDE),
            may_clear_pages: has(SYS_NICE),
            is_in_user_namespace: crate::process::is_in_user_namespace(std::process::id()),
        })
    }
}
