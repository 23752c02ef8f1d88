//! A running process and its files, as `/proc` shows them.

mod blocks;
mod cgroup;
mod eh_frame;
mod files;
mod labels;
mod maps;
mod memory_reading;
mod moved_code;
mod page_cache;
pub(crate) mod pagemap;
mod pinned;
mod python;
mod quota;
mod resident;
mod scheduling;
mod threads;

use std::fs::{self, File, OpenOptions};
use std::os::fd::{FromRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{ffi::OsStr, io};

use anyhow::{Context, Result, bail, ensure};
use nix::errno::Errno;
use nix::time::{ClockId, clock_gettime};
use procfs::FromRead;
use procfs::process::{Stat, StatFlags, StatM};

pub use blocks::{BlockHeader, BlockReader, BlockState};
pub use eh_frame::UnwindTable;
pub use files::{MappedFile, memfd_seals, open_executable, open_mapped};
pub use labels::{CONTAINER_LOGS, awaits_pod_name, labels_of, lacks_pod_name};
pub(crate) use maps::without_deleted_mark;
pub use maps::{Mapping, all_mappings, executable_mappings, inodes_of, mappings};
pub use memory_reading::{Footprint, MemoryReading};
pub use moved_code::Executable;
pub use pinned::PinnedFile;
pub use python::{Interpreter, PYTHON_SYMBOL, PythonBuild};
pub use resident::{Area, AreaKind, ResidentReading};
pub use scheduling::SchedulingReader;
pub use threads::{
    cpu_time, exited_cpu_time, is_live, live_thread, outlives, seccomp_modes, threads,
};

use profiler_profile::file::FileId;
use profiler_profile::snapshot::ProcessInfo;

/// The facts that are read once for each program that a process runs.
pub struct ProcessImage {
    pub info: ProcessInfo,
    pub main_stack_top: u64,
    /// The lowest address of the executable's code.
    pub code_start: u64,
    pub exe: FileId,
    /// The root directory is kept open, so that the process's files can be found after it exits.
    pub root: File,
}

impl ProcessImage {
    /// For a recording. Finding the labels reads the environment and the executable.
    pub fn read_labelled(pid: u32, exec_count: u32) -> Result<Self> {
        let mut image = Self::read(pid, exec_count)?;
        image.info.labels = labels_of(&image.info);
        Ok(image)
    }

    pub fn read(pid: u32, exec_count: u32) -> Result<Self> {
        let stat = stat(pid)?;
        let boot_id = procfs::sys::kernel::random::boot_id()?;
        Ok(Self {
            info: ProcessInfo { boot_id, exec_count, ..describe(&stat)? },
            main_stack_top: stat.startstack,
            code_start: stat.startcode,
            exe: exe_id(pid).with_context(|| denied(pid))?,
            root: open_path(&proc_path(pid, "root")).with_context(|| denied(pid))?,
        })
    }
}

/// Fills in everything except the boot id, the count of execs and the labels.
pub fn describe(stat: &Stat) -> Result<ProcessInfo> {
    let pid = stat.pid as u32;
    ensure!(stat.state != 'Z', "process {pid} has exited");
    let exe = match fs::read_link(proc_path(pid, "exe")) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => {
            bail!("process {pid} is a kernel thread or has exited; choose a running program")
        }
        exe => exe.with_context(|| denied(pid))?,
    };
    let status = Status::read(pid);
    // This is the effective uid. The owner of `/proc/PID` would not do, since that is root once a
    // process has changed its user.
    let uid = status.numbers("Uid:").nth(1).with_context(|| denied(pid))?;
    Ok(ProcessInfo {
        pid,
        start_ticks: stat.starttime,
        exe: without_deleted_mark(exe.as_os_str().as_bytes()),
        comm: stat.comm.clone(),
        uid,
        real_uid: status.numbers("Uid:").next().filter(|&real| real != uid),
        inner_pid: status.numbers("NStgid:").last().unwrap_or(pid),
        cgroup: cgroup::of(pid),
        is_forked: is_forked_image(stat),
        ..ProcessInfo::default()
    })
}

pub fn exe_id(pid: u32) -> io::Result<FileId> {
    let exe =
        fs::metadata(thread_path(pid, "exe")).or_else(|_| fs::metadata(proc_path(pid, "exe")));
    exe.map(|metadata| FileId::of(&metadata))
}

fn denied(pid: u32) -> String {
    match nix::unistd::geteuid().is_root() {
        true => format!("cannot inspect process {pid}; `memprofd doctor` tells what is missing"),
        false => format!("cannot inspect process {pid}; run memprofd as root"),
    }
}

/// Whether the process is in memprofd's PID namespace.
pub fn shares_pid_namespace(pid: u32) -> bool {
    shares_namespace(pid, "pid")
}

pub fn shares_namespace(pid: u32, kind: &str) -> bool {
    let namespace = |pid| fs::read_link(proc_path(pid, "ns").join(kind)).ok();
    namespace(pid) == namespace(std::process::id())
}

/// An entry of a process, as one of its threads that has not exited shows it.
pub fn proc_path(pid: u32, entry: &str) -> PathBuf {
    thread_path(live_thread(pid), entry)
}

fn thread_path(thread: u32, entry: &str) -> PathBuf {
    format!("/proc/{thread}/{entry}").into()
}

/// The link in `/proc` to the mapped file. It works even if the file was deleted or replaced.
pub fn map_files_path(pid: u32, mapping: &Mapping) -> PathBuf {
    proc_path(pid, &format!("map_files/{:x}-{:x}", mapping.start, mapping.end))
}

/// The state is `Z` only when every thread has exited.
pub fn stat(pid: u32) -> Result<Stat> {
    let mut stat = Stat::from_file(thread_path(pid, "stat")).map_err(|_| no_such(pid))?;
    if stat.startstack == 0
        && stat.num_threads > 1
        && let Ok(live) = Stat::from_file(proc_path(pid, "stat"))
    {
        (stat.state, stat.startstack, stat.startcode) =
            (live.state, live.startstack, live.startcode);
    }
    Ok(stat)
}

/// Whether the process has not called `exec` since it was forked.
pub fn is_forked_image(stat: &Stat) -> bool {
    stat.flags & StatFlags::PF_FORKNOEXEC.bits() != 0
}

/// An upper bound on how long ago the process's program started. The kernel records the time of a
/// fork, but not that of an exec.
pub fn image_age(pid: u32) -> Result<Duration> {
    let mut first = stat(pid)?;
    while is_forked_image(&first)
        && let Ok(parent) = stat(first.ppid as u32)
        && parent.startstack == first.startstack
    {
        first = parent;
    }
    Ok(age(first.starttime))
}

/// How long ago a process was forked.
pub fn age(start_ticks: u64) -> Duration {
    let start = Duration::from_secs_f64(start_ticks as f64 / procfs::ticks_per_second() as f64);
    clock_gettime(ClockId::CLOCK_BOOTTIME)
        .map_or(Duration::ZERO, Duration::from)
        .saturating_sub(start)
}

/// Whether there is a breakpoint at one of these addresses. Gives `None` once the process has exited.
pub fn has_breakpoint(pid: u32, addresses: &[u64]) -> Option<bool> {
    let memory = File::open(thread_path(pid, "mem")).ok()?;
    addresses.iter().try_fold(false, |has_any, &address| {
        let mut code = [0];
        // The read fails where nothing is mapped, and is empty if the process has no memory left.
        let has_memory = !matches!(memory.read_at(&mut code, address), Ok(0));
        has_memory.then_some(has_any || code == [crate::arch::ptrace::BREAKPOINT])
    })
}

/// The environment that the process started with. Each variable ends with a NUL byte.
pub fn environment(pid: u32) -> Vec<u8> {
    fs::read(proc_path(pid, "environ")).unwrap_or_default()
}

/// The size of the code that the process maps, apart from its executable's.
pub fn library_kib(pid: u32) -> Option<u32> {
    Status::read(pid).numbers("VmLib:").next()
}

/// These sizes in `/proc/PID/status`, with 0 for one that is missing.
pub fn status_bytes<const N: usize>(pid: u32, labels: [&str; N]) -> [u64; N] {
    let status = Status::read(pid);
    labels.map(|label| status.bytes(label).unwrap_or(0))
}

pub fn real_uid(pid: u32) -> Option<u32> {
    Status::read(pid).numbers("Uid:").next()
}

/// Whether a setuid program would take effect. In a user namespace, its owner is seldom mapped.
pub fn may_gain_privilege(pid: u32) -> bool {
    Status::read(pid).numbers("NoNewPrivs:").all(|it| it == 0) && !is_in_user_namespace(pid)
}

pub fn is_in_user_namespace(pid: u32) -> bool {
    let users = fs::read_to_string(proc_path(pid, "uid_map"));
    users.is_ok_and(|it| !it.split_whitespace().eq(["0", "0", "4294967295"]))
}

/// Its id in our PID namespace, and in each one below that it is in.
pub fn pids_of(pid: u32) -> Vec<u32> {
    [pid].into_iter().chain(Status::read(pid).numbers("NStgid:").skip(1)).collect()
}

pub fn has_seccomp(pid: u32) -> bool {
    Status::read(pid).numbers("Seccomp:").any(|mode| mode != 0)
}

pub fn seccomp_filters(pid: u32) -> u32 {
    Status::read(pid).numbers("Seccomp_filters:").next().unwrap_or(0)
}

/// A process that traces any of its threads. One outside our PID namespace does not show.
pub fn tracer(pid: u32) -> Option<u32> {
    let of_thread = |thread| Status::read(thread).numbers("TracerPid:").find(|&it| it != 0);
    threads(pid).into_iter().find_map(of_thread)
}

fn no_such(pid: u32) -> anyhow::Error {
    anyhow::anyhow!("there is no process {pid}; `ps -e` lists the running ones")
}

/// Opens a pidfd. It becomes readable when the process exits, and is safe from the reuse of pids.
pub fn open_pidfd(pid: u32) -> Result<OwnedFd> {
    let error = match pidfd(pid) {
        Ok(pidfd) => return Ok(pidfd),
        Err(error) => error,
    };
    match leader_of(pid) {
        None => Err(no_such(pid)),
        Some(leader) if leader != pid => {
            bail!("{pid} is a thread; attach to its process, {leader}")
        }
        Some(_) => Err(error).context(format!("cannot open process {pid}")),
    }
}

fn pidfd(pid: u32) -> io::Result<OwnedFd> {
    // SAFETY: the call takes no pointers, and a new descriptor has no other owner.
    unsafe {
        let descriptor = Errno::result(libc::syscall(libc::SYS_pidfd_open, pid, 0))?;
        Ok(OwnedFd::from_raw_fd(descriptor as i32))
    }
}

/// The process that a thread belongs to.
pub fn leader_of(thread: u32) -> Option<u32> {
    Status::read(thread).numbers("Tgid:").next()
}

/// `/proc/PID/status`. The `procfs` crate rejects all of it for a name that is not UTF-8.
struct Status(String);

impl Status {
    fn read(pid: u32) -> Self {
        let read =
            |path| Self(String::from_utf8_lossy(&fs::read(path).unwrap_or_default()).into_owned());
        // Most main threads are live, and then show memory.
        Some(read(thread_path(pid, "status")))
            .filter(|it| it.bytes("VmSize:").is_some())
            .unwrap_or_else(|| read(proc_path(pid, "status")))
    }

    fn field(&self, label: &str) -> impl Iterator<Item = &str> {
        self.0
            .lines()
            .find_map(|line| line.strip_prefix(label))
            .unwrap_or_default()
            .split_whitespace()
    }

    fn bytes(&self, label: &str) -> Option<u64> {
        self.field(label).next()?.parse().ok().map(|kib: u64| kib << 10)
    }

    fn numbers(&self, label: &str) -> impl Iterator<Item = u32> {
        self.field(label).filter_map(|number| number.parse().ok())
    }
}

/// A process's resident memory in bytes. Both numbers are 0 once it has exited.
#[derive(Clone, Copy, Debug, Default)]
pub struct Memory {
    pub resident: u64,
    pub anonymous: u64,
}

pub fn memory(pid: u32) -> Memory {
    // This is read often, so a live thread is sought only if the main one shows no memory.
    let read = |path| StatM::from_file(path).ok().filter(|it| it.size > 0);
    let pages = read(thread_path(pid, "statm")).or_else(|| read(proc_path(pid, "statm")));
    let Some(pages) = pages else { return Memory::default() };
    let anonymous = pages.resident.saturating_sub(pages.shared) * procfs::page_size();
    Memory { resident: pages.resident * procfs::page_size(), anonymous }
}

/// The CPU time of all of a process's threads, or 0 if it has gone.
pub fn cpu_ns(pid: u32) -> u64 {
    let clock = nix::time::clock_getcpuclockid(nix::unistd::Pid::from_raw(pid as i32));
    clock.and_then(clock_gettime).map_or(0, |time| Duration::from(time).as_nanos() as u64)
}

/// The ids of all processes in our PID namespace.
pub fn all() -> Vec<u32> {
    numbers_in(Path::new("/proc"))
}

/// The id that our PID namespace has given out last, to a process or a thread.
pub fn last_id() -> Option<u32> {
    fs::read_to_string("/proc/sys/kernel/ns_last_pid").ok()?.trim().parse().ok()
}

/// Whether this is the id of a process, rather than of a further thread or of nothing.
pub fn exists(id: u32) -> bool {
    pidfd(id).is_ok()
}

fn numbers_in(folder: &Path) -> Vec<u32> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect()
}

/// Fails unless `/proc` numbers processes as memprofd's own PID namespace does.
pub fn check_proc_mount() -> Result<()> {
    let own = fs::read_link("/proc/self").ok();
    ensure!(
        own.is_some_and(|own| own.as_os_str() == OsStr::new(&std::process::id().to_string())),
        "/proc is missing or belongs to another PID namespace; mount a new one, \
         as `unshare --mount-proc` does"
    );
    Ok(())
}

/// Opens with `O_PATH`, because really opening a FIFO or a device could block or have side effects.
pub(crate) fn open_path(path: &Path) -> io::Result<File> {
    OpenOptions::new().read(true).custom_flags(libc::O_PATH).open(path)
}
