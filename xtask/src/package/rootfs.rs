//! A container's root file system, made of this system's programs and the libraries that they load.

use std::collections::BTreeSet;
use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use serde_json::Value;
use tempfile::TempDir;

use super::oci;
use crate::command::CommandExt;

/// Debian keeps the texts of the usual licences here, and each package's `copyright` refers to them.
const COMMON_LICENCES: &str = "/usr/share/common-licenses";
const PACKAGE_FIELDS: &str = "Package: ${Package}\nStatus: ${Status}\nArchitecture: ${Architecture}\n\
                              Version: ${Version}\nSource: ${source:Package} (${source:Version})";

pub struct Rootfs {
    folder: TempDir,
    /// The Debian packages from which it has files.
    packages: BTreeSet<String>,
}

impl Rootfs {
    pub fn new() -> Result<Self> {
        Ok(Self { folder: TempDir::with_prefix("memprofd-rootfs-")?, packages: BTreeSet::new() })
    }

    /// Where an absolute path of the container is. Its folder is made.
    pub fn path(&self, inside: impl AsRef<Path>) -> Result<PathBuf> {
        let path = self.folder.path().join(inside.as_ref().strip_prefix("/")?);
        fs::create_dir_all(path.parent().context("a file has a folder")?)?;
        Ok(path)
    }

    pub fn write(&self, inside: impl AsRef<Path>, content: impl AsRef<[u8]>) -> Result<()> {
        Ok(fs::write(self.path(inside)?, content)?)
    }

    /// Adds a program of our own to `/usr/bin`.
    pub fn add_program(&mut self, name: &str, program: &Path) -> Result<()> {
        fs::copy(program, self.path(Path::new("/usr/bin").join(name))?)
            .with_context(|| format!("cannot copy {}", program.display()))?;
        for line in Command::new("ldd").arg(program).capture()?.stdout.lines() {
            ensure!(!line.contains("not found"), "{} lacks {}", program.display(), line.trim());
            if let Some(library) = line.split_whitespace().find(|word| word.starts_with('/')) {
                self.copy(library)?;
                self.packages.insert(owner_of(Path::new(library))?);
            }
        }
        Ok(())
    }

    /// Adds a program that a Debian package has put into `/usr/bin`.
    pub fn add_installed_program(&mut self, name: &str, package: &str) -> Result<()> {
        self.credit(package)?;
        self.add_program(name, &Path::new("/usr/bin").join(name))
    }

    /// Notes that files come from this Debian package, which must be installed.
    pub fn credit(&mut self, package: &str) -> Result<()> {
        let status = query(package, "${db:Status-Status}").unwrap_or_default();
        ensure!(status == "installed", "the image needs `apt install {package}`");
        self.packages.insert(package.to_owned());
        Ok(())
    }

    /// Copies a file of this system to the same path.
    pub fn copy(&self, path: impl AsRef<Path>) -> Result<()> {
        let path = path.as_ref();
        let copied = fs::copy(path, self.path(path)?);
        copied.map(drop).with_context(|| format!("cannot copy {}", path.display()))
    }

    pub fn write_archive(self, name: &str, execution: Value, archive: &Path) -> Result<()> {
        self.add_credits()?;
        let tmp = self.path("/tmp")?;
        fs::create_dir(&tmp)?;
        super::set_modes(self.folder.path())?;
        fs::set_permissions(tmp, Permissions::from_mode(0o1777))?;
        oci::write_archive(self.folder.path(), name, execution, archive)
    }

    /// Each package's licence, and its version where scanners look for it in an image without dpkg.
    fn add_credits(&self) -> Result<()> {
        for package in &self.packages {
            let name = query(package, "${Package}")?;
            self.copy(format!("/usr/share/doc/{name}/copyright"))?;
            let fields = query(package, PACKAGE_FIELDS)? + "\n";
            self.write(format!("/var/lib/dpkg/status.d/{name}"), fields)?;
        }
        for entry in fs::read_dir(COMMON_LICENCES)? {
            let licence = entry?.path();
            match licence.read_link() {
                Ok(target) => symlink(target, self.path(&licence)?)?,
                Err(_) => self.copy(licence)?,
            }
        }
        self.copy("/etc/os-release")
    }
}

fn query(package: &str, format: &str) -> Result<String> {
    let mut query = Command::new("dpkg-query");
    Ok(query.args(["--show", "--showformat", format, package]).capture()?.stdout)
}

fn owner_of(file: &Path) -> Result<String> {
    // dpkg knows a library either under `/lib` or under `/usr/lib`, of which one is a link.
    let real = file.canonicalize()?;
    let pattern = format!("*{}", real.to_string_lossy().trim_start_matches("/usr"));
    let found = Command::new("dpkg-query").args(["--search", &pattern]).capture()?.stdout;
    let mut owners = found.lines().filter(|line| !line.starts_with("diversion "));
    let owner = owners.find_map(|line| line.split_once(": "));
    Ok(owner.with_context(|| format!("no package has {}", real.display()))?.0.to_owned())
}
