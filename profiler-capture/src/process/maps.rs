//! A process's mappings.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, Read};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;

use rustc_hash::FxHashSet;

use super::proc_path;

/// A mapping, from `/proc/PID/maps` or from a perf record.
#[derive(Clone, Debug, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
pub struct Mapping {
    pub start: u64,
    pub end: u64,
    pub file_offset: u64,
    /// 0 where no file backs the mapping.
    pub inode: u64,
    pub path: PathBuf,
}

impl Mapping {
    pub fn contains(&self, address: u64) -> bool {
        (self.start..self.end).contains(&address)
    }

    /// What turns an offset in the file into an address.
    pub fn bias(&self) -> u64 {
        self.start.wrapping_sub(self.file_offset)
    }
}

/// The text of `/proc/PID/maps`, or none of it if the process exits or calls exec meanwhile. It is
/// bytes, since the `procfs` crate rejects the whole file for one path that is not UTF-8.
pub(super) fn read(pid: u32) -> io::Result<Vec<u8>> {
    read_rest(File::open(proc_path(pid, "maps"))?)
}

fn read_rest(mut maps: File) -> io::Result<Vec<u8>> {
    let mut text = Vec::new();
    maps.read_to_end(&mut text)?;
    // The kernel ends the file early, with no error, when the address space goes between two reads.
    let has_address_space = maps.read_at(&mut [0], 0)? > 0;
    Ok(if has_address_space { text } else { Vec::new() })
}

pub fn executable_mappings(pid: u32) -> io::Result<Vec<Mapping>> {
    mappings(pid, 'x')
}

/// The mappings that have a permission: `r`, `w` or `x`.
pub fn mappings(pid: u32, permission: char) -> io::Result<Vec<Mapping>> {
    let maps = read(pid)?;
    let lines = maps.split(|&byte| byte == b'\n');
    Ok(lines.filter_map(|line| parse_mapping(line, Some(permission))).collect())
}

/// The list is empty once the process has exited.
pub fn all_mappings(pid: u32) -> io::Result<Vec<Mapping>> {
    let maps = read(pid)?;
    Ok(mappings_with_permissions(&maps).map(|it| it.0).collect())
}

/// The low 32 bits of the inode numbers of the mapped files.
pub fn inodes_of(mappings: &[Mapping]) -> FxHashSet<u32> {
    mappings.iter().map(|mapping| mapping.inode as u32).collect()
}

/// Each mapping in the text of `/proc/PID/maps`, with its four letters, such as `r-xp`.
pub(super) fn mappings_with_permissions(maps: &[u8]) -> impl Iterator<Item = (Mapping, &[u8])> {
    maps.split(|&byte| byte == b'\n').filter_map(|line| {
        let permissions = line.split(|&byte| byte == b' ').nth(1)?;
        Some((parse_mapping(line, None)?, permissions))
    })
}

fn parse_mapping(line: &[u8], permission: Option<char>) -> Option<Mapping> {
    let mut fields = line.splitn(6, |&byte| byte == b' ');
    let mut text = || str::from_utf8(fields.next()?).ok();
    let (range, permissions, offset, _device, inode) =
        (text()?, text()?, text()?, text()?, text()?);
    let (start, end) = range.split_once('-')?;
    let hex = |digits| u64::from_str_radix(digits, 16).ok();
    permission.is_none_or(|letter| permissions.contains(letter)).then_some(())?;
    Some(Mapping {
        start: hex(start)?,
        end: hex(end)?,
        file_offset: hex(offset)?,
        inode: inode.parse().ok()?,
        path: without_deleted_mark(fields.next().unwrap_or_default().trim_ascii_start()),
    })
}

/// Removes the suffix that the kernel adds to the path of an unlinked file.
pub(crate) fn without_deleted_mark(path: &[u8]) -> PathBuf {
    OsStr::from_bytes(path.strip_suffix(b" (deleted)").unwrap_or(path)).into()
}

#[cfg(test)]
mod tests {
    use std::process::{Command, Stdio};

    use nix::sys::wait::{Id, WaitPidFlag, waitid};
    use nix::unistd::Pid;

    use super::*;

    fn parse_executable_mapping(line: &[u8]) -> Option<Mapping> {
        parse_mapping(line, Some('x'))
    }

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

    #[test]
    fn an_exit_in_the_middle_of_a_reading_leaves_no_part_of_the_list() {
        let mut child = Command::new("yes").stdout(Stdio::piped()).spawn().unwrap();
        // Until its exec is over, it may share our memory.
        child.stdout.as_mut().unwrap().read_exact(&mut [0]).unwrap();
        let mut maps = File::open(proc_path(child.id(), "maps")).unwrap();
        maps.read_exact(&mut [0; 8]).unwrap();
        child.kill().unwrap();
        let id = Id::Pid(Pid::from_raw(child.id().cast_signed()));
        waitid(id, WaitPidFlag::WEXITED | WaitPidFlag::WNOWAIT).unwrap();
        assert_eq!(read_rest(maps).unwrap(), b"");
        child.wait().unwrap();
    }
}
