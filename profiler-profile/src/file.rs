//! Identifies open files, and opens them again.

use std::fs::{File, Metadata};
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

/// A file's identity. The size and the modification time reveal a file that was rewritten in place.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize,
)]
pub struct FileId {
    device: u64,
    inode: u64,
    size: u64,
    modified: (i64, i64),
}

impl FileId {
    pub fn of(metadata: &Metadata) -> Self {
        Self {
            device: metadata.dev(),
            inode: metadata.ino(),
            size: metadata.size(),
            modified: (metadata.mtime(), metadata.mtime_nsec()),
        }
    }

    /// Compares only the low bits, because overlayfs may put a layer number in the high bits of one
    /// side.
    pub fn may_be_inode(&self, inode: u64) -> bool {
        self.low_inode() == inode as u32
    }

    /// True even if the file was rewritten in place between the two.
    pub fn is_same_inode(&self, other: &Self) -> bool {
        (self.device, self.inode) == (other.device, other.inode)
    }

    pub fn size(&self) -> u64 {
        self.size
    }

    pub fn low_inode(&self) -> u32 {
        self.inode as u32
    }
}

/// A path that opens the file behind a descriptor, even if it was deleted.
pub fn descriptor_path(descriptor: impl AsFd) -> PathBuf {
    format!("/proc/self/fd/{}", descriptor.as_fd().as_raw_fd()).into()
}

/// Opens the file behind a descriptor for reading. It does not block, because the file's owner may
/// hold a lease that would delay a plain open by 45 s.
pub fn reopen(descriptor: impl AsFd) -> std::io::Result<File> {
    File::options().read(true).custom_flags(libc::O_NONBLOCK).open(descriptor_path(descriptor))
}

pub fn file_name(path: &Path) -> String {
    path.file_name().unwrap_or_default().to_string_lossy().into_owned()
}
