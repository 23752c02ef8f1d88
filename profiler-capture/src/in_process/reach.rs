//! Tells which programs the shim cannot record.

use std::ffi::OsStr;
use std::fmt;
use std::fs::{self, File};
use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use nix::sys::statvfs::{FsFlags, statvfs};
use nix::unistd::{AccessFlags, access, getegid, geteuid};
use profiler_common::shim::ring::VARIABLE;

use super::Shared;
use crate::files::SearchedFile;
use crate::process;

const SANITIZER_LIBRARIES: [&str; 6] =
    ["libasan.", "libtsan.", "liblsan.", "libhwasan.", "libclang_rt.asan", "libclang_rt.tsan"];

/// As many as the kernel follows.
const MAX_INTERPRETERS: usize = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Obstacle {
    Static,
    OwnAllocator,
    Sanitizer,
    OtherMachine,
    Privileged,
    Unreadable,
    Environment,
    Filter,
}

impl fmt::Display for Obstacle {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(match self {
            Self::Static => "it is a static program, which loads no library",
            Self::OwnAllocator => {
                "its allocator is in its executable, where no library can wrap it"
            }
            Self::Unreadable => "its file cannot be read",
            Self::Sanitizer => "a sanitizer owns its heap",
            Self::OtherMachine => "it is not a program for memprofd's kind of processor",
            Self::Privileged => "it changes its user or group, so the loader ignores LD_PRELOAD",
            Self::Environment => "it is started without memprofd's LD_PRELOAD or MEMPROFD_RECORDER",
            Self::Filter => {
                "it has a seccomp filter, which might kill it for connecting to memprofd"
            }
        })
    }
}

pub(super) fn of_executable(file: &SearchedFile) -> Option<Obstacle> {
    let points = &file.points;
    let is_sanitizer = |name: &String| SANITIZER_LIBRARIES.iter().any(|it| name.starts_with(it));
    if points.traits.is_sanitizer || points.needed.iter().any(is_sanitizer) {
        Some(Obstacle::Sanitizer)
    } else if points.needed.is_empty() && points.soname.is_none() {
        Some(Obstacle::Static)
    } else {
        (!points.sites.is_empty()).then_some(Obstacle::OwnAllocator)
    }
}

/// Finds the program that a command will run, and its obstacle. `caller` is the process that runs it.
pub(super) fn of_command(
    shared: &Shared,
    command: &Path,
    search_path: &OsStr,
    caller: u32,
) -> Option<(PathBuf, Option<Obstacle>)> {
    let directory = process::proc_path(caller, "cwd");
    let folders = match search_path {
        _ if command.as_os_str().as_bytes().contains(&b'/') => vec![PathBuf::new()],
        _ if search_path.is_empty() => vec!["/bin".into(), "/usr/bin".into()],
        _ => std::env::split_paths(search_path).collect(),
    };
    let mut candidates = folders.iter().map(|folder| directory.join(folder).join(command));
    let mut path = candidates.find(|it| it.is_file() && access(it, AccessFlags::X_OK).is_ok())?;
    for _ in 0..=MAX_INTERPRETERS {
        let (metadata, mut start) =
            (fs::metadata(&path).ok().filter(|it| it.is_file())?, Vec::new());
        let Ok(file) = File::open(&path) else {
            return Some((fs::canonicalize(path).ok()?, Some(Obstacle::Unreadable)));
        };
        (&file).take(256).read_to_end(&mut start).ok()?;
        if let Some(line) = start.strip_prefix(b"#!") {
            let name = line.trim_ascii_start().split(u8::is_ascii_whitespace).next()?;
            path = directory.join(OsStr::from_bytes(name));
            continue;
        }
        let sets = |bit: u32, id: u32, own: u32| metadata.mode() & bit != 0 && id != own;
        let is_privileged = sets(libc::S_ISUID, metadata.uid(), geteuid().as_raw())
            || sets(libc::S_ISGID, metadata.gid(), getegid().as_raw());
        let obstacle = match shared.files.get(&file, &File::open("/").ok()?, &path) {
            _ if is_privileged
                && process::may_gain_privilege(caller)
                && !statvfs(&path).ok()?.flags().contains(FsFlags::ST_NOSUID) =>
            {
                Some(Obstacle::Privileged)
            }
            Ok(file) => {
                shared.keep_searched(Arc::clone(&file));
                of_executable(&file)
            }
            Err(_) => start.starts_with(b"\x7fELF").then_some(Obstacle::OtherMachine),
        };
        return Some((fs::canonicalize(path).ok()?, obstacle));
    }
    None
}

fn variable<'a>(environment: &'a [u8], name: &str) -> Option<&'a [u8]> {
    let mut variables = environment.split(|&byte| byte == 0);
    variables.find_map(|it| it.strip_prefix(name.as_bytes())?.strip_prefix(b"="))
}

/// Whether a process that has just called exec will load the shim, and let it connect.
pub(super) fn will_connect(pid: u32, library: &Path, socket: &Path) -> bool {
    let environment = process::environment(pid);
    let value = |name| variable(&environment, name);
    let (root, [library_bytes, socket_bytes]) =
        (process::proc_path(pid, "root"), [library, socket].map(|it| it.as_os_str().as_bytes()));
    let is_visible = |path: &Path| path.strip_prefix("/").is_ok_and(|it| root.join(it).exists());
    let auxiliary = procfs::process::Process::new(pid as i32).and_then(|it| it.auxv());
    value("LD_PRELOAD")
        .is_some_and(|it| it.split(|it| b" :".contains(it)).next() == Some(library_bytes))
        && value(VARIABLE).is_some_and(|it| it.ends_with(socket_bytes))
        && [library, socket].into_iter().all(is_visible)
        && auxiliary.is_ok_and(|it| it.get(&libc::AT_SECURE) == Some(&0))
        && process::seccomp_filters(pid) <= process::seccomp_filters(std::process::id())
}
