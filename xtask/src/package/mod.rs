//! The `.deb`, a tarball of the same files, and the container image.

mod crates;
pub mod image;
mod oci;
pub mod rootfs;

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use tempfile::TempDir;

use crate::command::CommandExt;
use crate::workspace::Workspace;

const VERSION: &str = env!("CARGO_PKG_VERSION");

/// Each file's path in the checkout, and where it is installed.
const FILES: [(&str, &str); 9] = [
    ("systemd/memprofd.service", "usr/lib/systemd/system"),
    ("systemd/memprofd.toml", "etc/memprofd"),
    ("prometheus/alerts.yml", "usr/share/memprofd/prometheus"),
    ("prometheus/dashboard.json", "usr/share/memprofd/prometheus"),
    ("kubernetes", "usr/share/memprofd"),
    ("README.md", "usr/share/doc/memprofd"),
    ("docs", "usr/share/doc/memprofd"),
    ("LICENSE-APACHE", "usr/share/doc/memprofd"),
    ("LICENSE-MIT", "usr/share/doc/memprofd"),
];

const COMPLETIONS: [(&str, &str, &str); 3] = [
    ("bash", "usr/share/bash-completion/completions", "memprofd"),
    ("zsh", "usr/share/zsh/vendor-completions", "_memprofd"),
    ("fish", "usr/share/fish/vendor_completions.d", "memprofd.fish"),
];

pub fn run(workspace: &Workspace) -> Result<()> {
    workspace.cargo("build").args(["--locked", "--release", "--package", "memprofd"]).run()?;
    let memprofd = workspace.target_dir.join("release/memprofd");
    let tree = Tree::new(workspace, &memprofd)?;
    let folder = workspace.target_dir.join("package");
    fs::create_dir_all(&folder)?;
    let tarball = folder.join(format!("memprofd-{VERSION}-x86_64-linux.tar.gz"));
    let mut tar = Command::new("tar");
    tar.args(["--owner=0", "--group=0", "--sort=name", "-czf"]).arg(&tarball);
    tar.arg("-C").arg(tree.0.path()).args(["etc", "usr"]).run()?;
    let deb = folder.join(format!("memprofd_{VERSION}_amd64.deb"));
    tree.write_deb(workspace, VERSION, "xz", &deb)?;
    println!("{}\n{}", deb.display(), tarball.display());
    let archive = folder.join(format!("memprofd-{VERSION}-image.tar"));
    image::write(workspace, &memprofd, &archive)?;
    println!("{}", archive.display());
    Ok(())
}

fn set_modes(folder: &Path) -> Result<()> {
    Command::new("chmod").args(["-R", "u=rwX,go=rX"]).arg(folder).run()
}

/// The installed files, under a root of their own.
pub struct Tree(TempDir);

impl Tree {
    pub fn new(workspace: &Workspace, memprofd: &Path) -> Result<Self> {
        let tree = Self(TempDir::with_prefix("memprofd-package-")?);
        Command::new("strip")
            .arg(memprofd)
            .arg("-o")
            .arg(tree.folder("usr/bin")?.join("memprofd"))
            .run()?;
        for (file, folder) in FILES {
            Command::new("cp")
                .arg("-r")
                .arg(workspace.root.join(file))
                .arg(tree.folder(folder)?)
                .run()?;
        }
        for (shell, folder, name) in COMPLETIONS {
            let file = File::create(tree.folder(folder)?.join(name))?;
            Command::new(memprofd).args(["completions", shell]).stdout(file).run()?;
        }
        let pages = tree.folder("usr/share/man/man1")?;
        Command::new(memprofd).arg("manual").arg(&pages).run()?;
        Command::new("gzip").args(["-9nr"]).arg(pages).run()?;
        let documents = tree.folder("usr/share/doc/memprofd")?;
        fs::write(documents.join(crates::FILE), crates::licences(workspace)?)?;
        set_modes(tree.0.path())?;
        Ok(tree)
    }

    fn folder(&self, path: &str) -> Result<PathBuf> {
        fs::create_dir_all(self.0.path().join(path))?;
        Ok(self.0.path().join(path))
    }

    pub fn write_deb(
        &self,
        workspace: &Workspace,
        version: &str,
        compression: &str,
        deb: &Path,
    ) -> Result<()> {
        let control = self.folder("DEBIAN")?;
        Command::new("cp").arg("-rT").arg(workspace.root.join("debian")).arg(&control).run()?;
        // The binary runs on the C library that it was built with, and later ones.
        let libc = Command::new("getconf").arg("GNU_LIBC_VERSION").capture()?.stdout;
        let libc = libc.split_whitespace().last().context("this system has no glibc")?;
        let usage = Command::new("du")
            .args(["-ks", "--apparent-size"])
            .arg(self.0.path())
            .capture()?
            .stdout;
        let kib = usage.split_whitespace().next().context("du printed nothing")?;
        let fields = fs::read_to_string(control.join("control"))?;
        fs::write(
            control.join("control"),
            fields.replace("VERSION", version).replace("LIBC", libc).replace("SIZE", kib),
        )?;
        set_modes(self.0.path())?;
        let mut build = Command::new("dpkg-deb");
        build
            .args(["--root-owner-group", "-Z", compression, "--build"])
            .arg(self.0.path())
            .arg(deb);
        build.capture().map(drop)
    }
}
