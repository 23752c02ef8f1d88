//! QEMU's command line and disk for a machine under software emulation, with no lasting writes.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;

use crate::command::CommandExt;

pub const QEMU: &str = "qemu-system-x86_64";

/// The checks have the first serial port to themselves, so that no kernel message splits a verdict.
/// The kernel log goes to the second, from the notice level up.
const KERNEL_ARGUMENTS: &str = "root=/dev/nvme0n1 rootwait rw console=ttyS1 quiet loglevel=6 \
                                panic=-1 oops=panic tsc=reliable";
const ARCHIVE: &str = "payload.tar";

pub struct Machine<'a> {
    /// The folder with the kernels.
    pub image: &'a Path,
    pub series: &'a str,
    pub disk: &'a Path,
    /// The file for the kernel's log.
    pub console: &'a Path,
    pub processors: u32,
    pub megabytes: u32,
}

impl Machine<'_> {
    /// These give it no network.
    pub fn arguments(&self, for_kernel: &str) -> Vec<String> {
        let preemption = if self.series == "newest" { " preempt=full" } else { "" };
        let disk = self.disk.display().to_string().replace(',', ",,");
        let options = [
            ["-accel", "tcg"],
            ["-smp", &self.processors.to_string()],
            ["-m", &self.megabytes.to_string()],
            ["-display", "none"],
            ["-serial", "stdio"],
            ["-serial", &format!("file:{}", self.console.display())],
            ["-kernel", &format!("{}/vmlinuz-{}", self.image.display(), self.series)],
            ["-append", &format!("{KERNEL_ARGUMENTS}{preemption} {for_kernel}")],
            ["-device", "nvme,serial=root,drive=root"],
            ["-drive", &format!("id=root,file={disk},format=raw,if=none,snapshot=on")],
        ];
        ["-nodefaults", "-no-reboot"]
            .iter()
            .chain(options.as_flattened())
            .map(|&it| it.into())
            .collect()
    }
}

/// Returns a copy of `root_image` in `scratch`, which holds the folder `payload` as an archive.
pub fn disk_with_payload(root_image: &Path, payload: &Path, scratch: &Path) -> Result<PathBuf> {
    let mut tar = Command::new("tar");
    tar.current_dir(scratch).args(["-cf", ARCHIVE, "-C"]).arg(payload).arg(".").run()?;
    // One disk only, since the kernel numbers several in whatever order they answer.
    let disk = scratch.join("disk.img");
    Command::new("cp").arg("--sparse=always").args([root_image, &disk]).run()?;
    let mut debugfs = Command::new("/sbin/debugfs");
    debugfs.current_dir(scratch).args(["-w", "-R", &format!("write {ARCHIVE} {ARCHIVE}")]);
    debugfs.arg(&disk).capture()?;
    Ok(disk)
}
