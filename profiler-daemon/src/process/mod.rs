//! A running process and its files, as `/proc` shows them.

mod elf;
mod files;

use std::fs::{self, File, OpenOptions};
use std::os::fd::{FromRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::{ffi::OsStr, io};

use anyhow::{Context, Result, bail, ensure};

pub use elf::{ElfFile, Section};
pub use files::{FileId, Files, MappedFile};

use crate::snapshot::ProcessInfo;

/// An executable mapping, from `/proc/PID/maps` or from a perf record.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Mapping {
    pub start: u64,
    pub end: u64,
    pub file_offset: u64,
    /// 0 where no file backs the mapping.
    pub inode: u64,
    pub path: PathBuf,
}

/// What is read once, when a process image is first seen.
pub struct Image {
    pub info: ProcessInfo,
    pub main_stack_top: u64,
    pub exe: FileId,
    /// Held, so that the image's files can be found after it has gone.
    pub root: File,
}

impl Image {
    pub fn read(pid: u32, exec_count: u32) -> Result<Self> {
        let stat = stat(pid)?;
        ensure!(stat.state != 'Z', "process {pid} has exited");
        let denied = || format!("cannot inspect process {pid}; run memprofd as root");
        let exe_link = proc_path(pid, "exe");
        let exe = match fs::read_link(&exe_link) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                bail!("process {pid} is a kernel thread or has exited; choose a running program")
            }
            exe => exe.with_context(denied)?,
        };
        let info = ProcessInfo {
            boot_id: procfs::sys::kernel::random::boot_id()?,
            pid,
            start_ticks: stat.starttime,
            exec_count,
            exe: without_deleted_mark(exe.as_os_str().as_bytes()),
            comm: stat.comm,
            uid: fs::metadata(proc_path(pid, "")).with_context(denied)?.uid(),
        };
        Ok(Self {
            info,
            main_stack_top: stat.startstack,
            exe: FileId::of(&fs::metadata(exe_link).with_context(denied)?),
            root: open_path(&proc_path(pid, "root")).with_context(denied)?,
        })
    }
}

pub fn proc_path(pid: u32, entry: &str) -> PathBuf {
    format!("/proc/{pid}/{entry}").into()
}

pub fn stat(pid: u32) -> Result<procfs::process::Stat> {
    procfs::process::Process::new(pid as i32)
        .and_then(|process| process.stat())
        .map_err(|_| no_such(pid))
}

fn no_such(pid: u32) -> anyhow::Error {
    anyhow::anyhow!("there is no process {pid}; `ps -e` lists the running ones")
}

/// A descriptor that becomes readable when the process exits, and never means another process.
pub fn open_pidfd(pid: u32) -> Result<OwnedFd> {
    // SAFETY: the call takes no pointers.
    let fd = unsafe { libc::syscall(libc::SYS_pidfd_open, pid, 0) };
    if fd >= 0 {
        // SAFETY: the descriptor is new and has no other owner.
        return Ok(unsafe { OwnedFd::from_raw_fd(fd as i32) });
    }
    let error = io::Error::last_os_error();
    match leader_of(pid) {
        None => Err(no_such(pid)),
        Some(leader) if leader != pid => {
            bail!("{pid} is a thread; attach to its process, {leader}")
        }
        Some(_) => Err(error).context(format!("cannot open process {pid}")),
    }
}

/// The process that a thread belongs to.
pub fn leader_of(thread: u32) -> Option<u32> {
    let status = fs::read(proc_path(thread, "status")).ok()?;
    let status = String::from_utf8_lossy(&status);
    status.lines().find_map(|line| line.strip_prefix("Tgid:")?.trim().parse().ok())
}

/// The ids of a process's threads, oldest first. Empty once it has gone.
pub fn threads(pid: u32) -> Vec<u32> {
    let entries = fs::read_dir(proc_path(pid, "task")).into_iter().flatten().flatten();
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

pub fn executable_mappings(pid: u32) -> io::Result<Vec<Mapping>> {
    // Read as bytes: the `procfs` crate rejects the whole file for one path that is not UTF-8.
    let maps = fs::read(proc_path(pid, "maps"))?;
    Ok(maps.split(|&byte| byte == b'\n').filter_map(parse_executable_mapping).collect())
}

fn parse_executable_mapping(line: &[u8]) -> Option<Mapping> {
    let mut fields = line.splitn(6, |&byte| byte == b' ');
    let mut text = || str::from_utf8(fields.next()?).ok();
    let (range, permissions, offset, _device, inode) =
        (text()?, text()?, text()?, text()?, text()?);
    let (start, end) = range.split_once('-')?;
    let hex = |digits| u64::from_str_radix(digits, 16).ok();
    permissions.contains('x').then_some(())?;
    Some(Mapping {
        start: hex(start)?,
        end: hex(end)?,
        file_offset: hex(offset)?,
        inode: inode.parse().ok()?,
        path: without_deleted_mark(fields.next().unwrap_or_default().trim_ascii_start()),
    })
}

/// A path as the kernel prints it, less the mark that it adds once the file is unlinked.
pub fn without_deleted_mark(path: &[u8]) -> PathBuf {
    OsStr::from_bytes(path.strip_suffix(b" (deleted)").unwrap_or(path)).into()
}

/// Opens a name without opening what it names, which could block or have effects.
fn open_path(path: &Path) -> io::Result<File> {
    OpenOptions::new().read(true).custom_flags(libc::O_PATH).open(path)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_path_keeps_its_spaces_and_bytes() {
        let line = b"1000-3000 r-xp 00002000 fe:00 77      /opt/my app/\xff.so (deleted)";
        let path = OsStr::from_bytes(b"/opt/my app/\xff.so").into();
        let expected = Mapping { start: 0x1000, end: 0x3000, file_offset: 0x2000, inode: 77, path };
        assert_eq!(parse_executable_mapping(line), Some(expected));
    }

    #[test]
    fn only_executable_mappings_are_kept() {
        assert_eq!(parse_executable_mapping(b"1000-3000 rw-p 00000000 fe:00 77   /x"), None);
        let anonymous = parse_executable_mapping(b"1000-3000 rwxp 00000000 00:00 0 ").unwrap();
        assert_eq!((anonymous.inode, anonymous.path), (0, PathBuf::new()));
    }
}
