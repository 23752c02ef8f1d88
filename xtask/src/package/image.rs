//! What the container image holds. It has no shell.

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::Result;
use serde_json::json;

use super::rootfs::Rootfs;
use super::{VERSION, crates};
use crate::command::CommandExt;
use crate::workspace::Workspace;

/// The project has no registry, and a name without one would be pulled from Docker Hub.
pub const NAME: &str = concat!("localhost/memprofd:", env!("CARGO_PKG_VERSION"));

/// Each program, and its Debian package. memprofd runs the first, and `kubectl cp` the second.
const PROGRAMS: [(&str, &str); 2] = [("debuginfod-find", "debuginfod"), ("tar", "tar")];

const FILES: [(&str, &str); 3] = [
    ("/etc/passwd", "root:x:0:0:root:/tmp:/sbin/nologin\n"),
    ("/etc/group", "root:x:0:\n"),
    // glibc has both services built in.
    ("/etc/nsswitch.conf", "passwd: files\ngroup: files\nhosts: files dns\n"),
];

pub fn write(workspace: &Workspace, memprofd: &Path, archive: &Path) -> Result<()> {
    let mut root = Rootfs::new()?;
    root.add_program("memprofd", memprofd)?;
    Command::new("strip").arg(root.path("/usr/bin/memprofd")?).run()?;
    for (name, package) in PROGRAMS {
        root.add_installed_program(name, package)?;
    }
    for (path, content) in FILES {
        root.write(path, content)?;
    }
    root.credit("ca-certificates")?;
    root.write("/etc/ssl/certs/ca-certificates.crt", public_authorities()?)?;

    let documents = Path::new("/usr/share/doc/memprofd");
    for licence in ["LICENSE-APACHE", "LICENSE-MIT"] {
        root.write(documents.join(licence), fs::read(workspace.root.join(licence))?)?;
    }
    root.write(documents.join(crates::FILE), crates::licences(workspace)?)?;

    let execution = json!({
        "Entrypoint": ["/usr/bin/memprofd"],
        "Cmd": ["--help"],
        "Env": ["PATH=/usr/bin", "HOME=/tmp"],
        // `attach` writes to the current directory.
        "WorkingDir": "/tmp",
        "Labels": {
            "org.opencontainers.image.title": "memprofd",
            "org.opencontainers.image.version": VERSION,
        },
    });
    root.write_archive(NAME, execution, archive)
}

/// Mozilla's list. This system's own bundle may also hold the private authorities that it trusts.
fn public_authorities() -> Result<String> {
    let mut files: Vec<_> = fs::read_dir("/usr/share/ca-certificates/mozilla")?
        .map(|entry| Ok(entry?.path()))
        .collect::<Result<_>>()?;
    files.sort();
    files.iter().map(|file| Ok(fs::read_to_string(file)?.trim_end().to_owned() + "\n")).collect()
}
