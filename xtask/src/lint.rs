//! Every static check, the quickest first.

use std::process::Command;

use anyhow::Result;

use crate::bpf;
use crate::command::CommandExt;
use crate::workspace::Workspace;

const DENY_WARNINGS: [&str; 3] = ["--", "-D", "warnings"];

pub fn run(workspace: &Workspace) -> Result<()> {
    bpf::check(workspace)?;

    workspace.cargo("fmt").args(["--all", "--check"]).run()?;
    workspace.cargo("fmt").current_dir(workspace.root.join(bpf::CRATE)).arg("--check").run()?;

    Command::new("shellcheck")
        .current_dir(&workspace.root)
        .arg("--external-sources")
        .args(workspace.files("scripts")?)
        .args(["postinst", "prerm", "postrm"].map(|it| format!("debian/{it}")))
        .args(workspace.files("fixtures/differential")?)
        .args(workspace.files("fixtures/guest/checks")?)
        .args(
            ["build-image", "run-checks", "soak.sh", "support.sh"]
                .map(|it| format!("fixtures/guest/{it}")),
        )
        .args(workspace.files("fixtures/kubernetes/checks")?)
        .args(
            ["build-node", "start-node", "support.sh"]
                .map(|it| format!("fixtures/kubernetes/{it}")),
        )
        .args([".ci/run", "examples/hints/run", "fuzz/seed"])
        .run()?;

    Command::new("pyflakes3").arg(workspace.root.join("fixtures")).run()?;

    let page = workspace.root.join("profiler-profile/src/report/html/page");
    // Debian's packages keep their modules where only Debian's own Node.js looks.
    Command::new("eslint")
        .env("NODE_PATH", "/usr/share/nodejs:/usr/lib/nodejs")
        .arg("--format=unix")
        .arg(&page)
        .run()?;
    Command::new("tsc").arg("--project").arg(&page).run()?;

    let mut clippy = workspace.cargo("clippy");
    clippy.args(["--locked", "--workspace", "--all-targets"]).args(DENY_WARNINGS).run()?;
    bpf::Toolchain::find(workspace)?.cargo("clippy").arg("--locked").args(DENY_WARNINGS).run()
}
