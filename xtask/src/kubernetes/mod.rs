//! Runs `fixtures/kubernetes/checks` against a real cluster: the control plane on this machine's
//! loopback, and one node in QEMU.

mod control_plane;
mod node;

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;
use tempfile::TempDir;

use self::control_plane::ControlPlane;
use self::node::Node;
use crate::command::CommandExt;
use crate::fixtures;
use crate::package::image;
use crate::vm::Kernel;
use crate::vm::binary::Binary;
use crate::workspace::Workspace;

const CHECKS: &str = "fixtures/kubernetes/checks";
const CHECK_DEADLINE: &str = "30m";

#[derive(clap::Args)]
pub struct Options {
    /// Run only the checks whose names contain one of these words [default: all]
    checks: Vec<String>,

    /// The kernels to boot, one after the other [default: all]
    #[arg(long)]
    kernel: Vec<Kernel>,

    /// Run only the checks that need no node, which take seconds
    #[arg(long, conflicts_with = "kernel")]
    no_node: bool,

    /// After the checks, start a shell whose kubectl talks to the cluster
    #[arg(long)]
    shell: bool,

    #[command(flatten)]
    binary: Binary,
}

struct Run<'a> {
    workspace: &'a Workspace,
    options: &'a Options,
    archive: PathBuf,
}

pub fn run(workspace: &Workspace, options: &Options) -> Result<()> {
    let (without_node, with_node) = choose_checks(workspace, &options.checks)?;
    ensure!(!options.no_node || !without_node.is_empty(), "all of those checks need a node");
    let mut fetch = Command::new(workspace.root.join("scripts/fetch-kubernetes"));
    fetch.env("CARGO_TARGET_DIR", &workspace.target_dir).run()?;

    let scratch = TempDir::with_prefix("memprofd-image-")?;
    let memprofd = options.binary.path(workspace)?;
    let [archive, again] = ["image.tar", "again.tar"].map(|name| scratch.path().join(name));
    image::write(workspace, &memprofd, &archive)?;
    image::write(workspace, &memprofd, &again)?;
    ensure!(fs::read(&archive)? == fs::read(again)?, "two builds of the image differ");

    let run = Run { workspace, options, archive };
    let mut failures = Vec::new();
    if !without_node.is_empty() {
        failures.extend(run.in_new_cluster(None, &without_node).err());
    }
    if !options.no_node && !with_node.is_empty() {
        let kernels =
            if options.kernel.is_empty() { Kernel::value_variants() } else { &options.kernel };
        let fail = |kernel: &Kernel| run.in_new_cluster(Some(kernel.series()), &with_node).err();
        failures.extend(kernels.iter().filter_map(fail));
    }
    let failures = Vec::from_iter(failures.iter().map(|it| format!("{it:#}")));
    ensure!(failures.is_empty(), "{}", failures.join("\n"));
    println!("All checks passed.");
    Ok(())
}

/// The checks that say that they need no node, and the others.
fn choose_checks(workspace: &Workspace, words: &[String]) -> Result<(Vec<String>, Vec<String>)> {
    let (mut without_node, mut with_node) = (Vec::new(), Vec::new());
    for name in workspace.file_stems(CHECKS, words)? {
        let text = fs::read_to_string(workspace.root.join(CHECKS).join(format!("{name}.sh")))?;
        if text.contains("\n# It needs no node.\n") { &mut without_node } else { &mut with_node }
            .push(name);
    }
    Ok((without_node, with_node))
}

impl Run<'_> {
    /// With the series of a kernel, the cluster has a node. After a failure its logs are kept.
    fn in_new_cluster(&self, series: Option<&str>, checks: &[String]) -> Result<()> {
        let mut folder = TempDir::with_prefix("memprofd-cluster-")?;
        let outcome = self.pass(series, checks, folder.path());
        folder.disable_cleanup(outcome.is_err());
        outcome.with_context(|| format!("in {}", folder.path().display()))
    }

    fn pass(&self, series: Option<&str>, checks: &[String], folder: &Path) -> Result<()> {
        let programs = self.workspace.target_dir.join("kubernetes/bin");
        let mut plane = ControlPlane::start(&programs, folder)?;
        let mut node = None;
        if let Some(series) = series {
            plane.start_controllers()?;
            node = Some(Node::boot(self.workspace, series, &self.archive, &plane)?);
        }
        let mut failed = Vec::new();
        for check in checks {
            let start = Instant::now();
            let mut bash = self.script(&plane, "timeout", check)?;
            bash.args(["--foreground", CHECK_DEADLINE, "bash"]).stdin(Stdio::null());
            bash.arg(self.workspace.root.join(CHECKS).join(format!("{check}.sh")));
            let has_passed =
                bash.env("BASH_ENV", fixtures::path("kubernetes/support.sh")).status()?.success();
            let verdict = if has_passed { "ok" } else { "FAILED" };
            let (cluster, seconds) = (series.unwrap_or("api"), start.elapsed().as_secs());
            println!("{cluster:<6} | check {check}: {verdict} ({seconds} s)");
            failed.extend((!has_passed).then_some(check.as_str()));
        }
        if self.options.shell && (series.is_some() || self.options.no_node) {
            self.script(&plane, "bash", "shell")?.status()?;
        }
        node.as_mut().map(Node::require_clean_kernel_log).transpose()?;
        ensure!(failed.is_empty(), "{} failed", failed.join(", "));
        Ok(())
    }

    /// A command in a new folder, with the variables that `support.sh` describes.
    fn script(&self, plane: &ControlPlane, program: &str, name: &str) -> Result<Command> {
        let folder = plane.folder.join(name);
        fs::create_dir(&folder)?;
        let mut command = plane.client(program);
        command.current_dir(folder).env("CHECKOUT", &self.workspace.root);
        command.env("IMAGE_ARCHIVE", &self.archive).env("IMAGE_NAME", image::NAME);
        Ok(command)
    }
}
