//! Cargo set up for the BPF target, on the stable compiler.

use std::path::PathBuf;
use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result, ensure};

use super::{CRATE, rust_src};
use crate::command::CommandExt;
use crate::workspace::Workspace;

const TARGET: &str = "bpfel-unknown-none";

/// The linker derives BTF from full debug info.
const RUSTFLAGS: [&str; 3] =
    [r#"--cfg=bpf_target_arch="x86_64""#, "-Cdebuginfo=2", "-Clink-arg=--btf"];

pub struct Toolchain<'a> {
    workspace: &'a Workspace,
    rust_library: PathBuf,
    cargo_home: PathBuf,
}

impl<'a> Toolchain<'a> {
    pub fn find(workspace: &'a Workspace) -> Result<Self> {
        Command::new("bpf-linker")
            .arg("--version")
            .capture()
            .context("scripts/install-bpf-toolchain installs bpf-linker")?;
        let cargo_home = env::var_os("CARGO_HOME")
            .map(PathBuf::from)
            .or_else(|| Some(env::home_dir()?.join(".cargo")))
            .context("neither CARGO_HOME nor HOME is set")?;
        Ok(Self { workspace, rust_library: rust_src::library()?, cargo_home })
    }

    /// A cargo command for the kernel programs' crate.
    pub fn cargo(&self, subcommand: &str) -> Command {
        let remaps = self
            .local_paths()
            .into_iter()
            .map(|(path, name)| format!("--remap-path-prefix={}={name}", path.display()));
        let rustflags: Vec<_> = RUSTFLAGS.map(String::from).into_iter().chain(remaps).collect();

        let mut cargo = self.workspace.cargo(subcommand);
        cargo
            .current_dir(self.workspace.root.join(CRATE))
            .args(["--release", "--target", TARGET, "-Zbuild-std=core"])
            .env("CARGO_TARGET_DIR", self.target_dir())
            .env("CARGO_ENCODED_RUSTFLAGS", rustflags.join("\x1f"))
            // The target has no prebuilt `core`, and building one is an unstable feature.
            .env("RUSTC_BOOTSTRAP", "1")
            .env("__CARGO_TESTS_ONLY_SRC_ROOT", &self.rust_library);
        cargo
    }

    pub fn output_dir(&self) -> PathBuf {
        self.target_dir().join(TARGET).join("release")
    }

    /// BTF contains source paths, and the committed object must not reveal where it was built.
    pub fn ensure_no_local_path_in(&self, object: &[u8]) -> Result<()> {
        for (path, _) in self.local_paths() {
            let prefix = path.as_os_str().as_encoded_bytes();
            let found = object.split(|&byte| byte == 0).any(|string| string.starts_with(prefix));
            ensure!(!found, "the BPF object names the local path {}", path.display());
        }
        Ok(())
    }

    fn target_dir(&self) -> PathBuf {
        self.workspace.target_dir.join("bpf")
    }

    /// Each local directory with its name in the object. If two match, rustc uses the later one.
    fn local_paths(&self) -> Vec<(PathBuf, &'static str)> {
        let mut paths = vec![
            (self.workspace.root.clone(), "memprofd"),
            (self.workspace.target_dir.clone(), "target"),
            (self.cargo_home.clone(), "cargo"),
            (self.rust_library.clone(), "rust"),
        ];
        // A registry's folder is named after its host, which differs behind a mirror.
        let registries = fs::read_dir(self.cargo_home.join("registry/src")).into_iter().flatten();
        paths.extend(registries.flatten().map(|registry| (registry.path(), "crates")));
        paths
    }
}
