//! What each run adds to the cached image: the files to install in `root/`, the checks in `guest/`.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};

use super::qemu;
use crate::command::CommandExt;
use crate::fixtures;
use crate::package::Tree;
use crate::workspace::Workspace;

pub const CHECKS: &str = "fixtures/guest/checks";
/// Each program's name in the guest, its source, and further flags.
const PROGRAMS: [(&str, &str, &[&str]); 21] = [
    ("busy_leak", "busy_leak.c", &[]),
    ("confined", "confined.c", &[]),
    ("functions", "functions.c", &[]),
    ("http_sink", "http_sink.c", &[]),
    ("leak", "leak.c", &[]),
    ("main_exits", "main_exits.c", &[]),
    ("mappings", "mappings.c", &[]),
    ("nameless_plugin", "nameless_plugin.c", &[]),
    ("nameless_plugin.so", "nameless_plugin.c", &["-shared", "-fPIC", "-DPLUGIN"]),
    ("nested", "nested.c", &[]),
    ("pages", "pages.c", &[]),
    ("pairs", "pairs.c", &[]),
    ("plugin", "plugin.cc", &["-shared", "-fPIC", "-DVERSION=1", "-DOWN_NEW"]),
    ("plugin_host", "plugin_host.c", &[]),
    ("preempted", "preempted.c", &[]),
    ("service", "service.c", &[]),
    ("service-static", "service.c", &["-static"]),
    ("siblings", "siblings.cc", &[]),
    ("siblings-markers", "siblings.cc", &["-DMARKERS"]),
    ("watchful", "watchful.c", &["-Wl,-z,relro,-z,now"]),
    ("watchful_plugin.so", "watchful_plugin.c", &["-shared", "-fPIC"]),
];
/// The soak also runs these. The guest is the same Debian as this machine, so they are copied.
const REAL_PROGRAMS: [&str; 5] = [
    "/usr/bin/redis-benchmark",
    "/usr/bin/redis-cli",
    "/usr/bin/redis-server",
    "/usr/bin/sqlite3",
    "/usr/sbin/nginx",
];
/// The modules without which Python does not start.
const PYTHON_FILES: [&str; 4] =
    ["os", "encodings/__init__", "encodings/aliases", "encodings/utf_8"];
pub const SOAK: &str = "soak";
/// Each file's path in the checkout, and its path in the archive.
const FILES: [(&str, &str); 4] = [
    ("systemd/memprofd.service", "root/usr/lib/systemd/system/memprofd.service"),
    ("systemd/memprofd.toml", "root/etc/memprofd/memprofd.toml"),
    ("fixtures/guest/run-checks", "guest/run-checks"),
    ("fixtures/guest/support.sh", "guest/support.sh"),
];

/// Those of `checks` that say that they do not depend on the kernel.
pub fn for_any_kernel(workspace: &Workspace, checks: &[String]) -> Result<Vec<String>> {
    let mut chosen = Vec::new();
    for check in checks {
        let text = fs::read_to_string(workspace.root.join(CHECKS).join(format!("{check}.sh")))?;
        chosen.extend(text.contains("\n# Any kernel will do.\n").then(|| check.clone()));
    }
    Ok(chosen)
}

/// Returns a copy of `root_image` that holds the payload.
pub fn make_disk(
    workspace: &Workspace,
    root_image: &Path,
    memprofd: &Path,
    checks: &[String],
    soak_seconds: u64,
    scratch: &Path,
) -> Result<PathBuf> {
    let tree = scratch.join("payload");
    copy(memprofd, &tree.join("root/usr/bin/memprofd"))?;
    for (source, destination) in FILES {
        copy(&workspace.root.join(source), &tree.join(destination))?;
    }
    for check in checks {
        let file = format!("{check}.sh");
        let folder = if check == SOAK { "fixtures/guest" } else { CHECKS };
        copy(&workspace.root.join(folder).join(&file), &tree.join("guest/checks").join(&file))?;
    }
    fs::write(tree.join("guest/soak-seconds"), soak_seconds.to_string())?;
    if soak_seconds > 0 {
        REAL_PROGRAMS.iter().try_for_each(|it| copy_with_libraries(it, &tree.join("root")))?;
    }
    if checks.iter().any(|check| check.contains("python")) {
        copy_with_libraries("/usr/bin/python3.11", &tree.join("root"))?;
        for file in PYTHON_FILES.map(|it| format!("usr/lib/python3.11/{it}.py")) {
            copy(&Path::new("/").join(&file), &tree.join("root").join(&file))?;
        }
    }
    if checks.iter().any(|check| check.ends_with("package")) {
        let package = Tree::new(workspace, memprofd)?;
        for version in ["1", "2"] {
            let deb = tree.join(format!("guest/memprofd_{version}.deb"));
            package.write_deb(workspace, version, "none", &deb)?;
        }
    }
    let programs = tree.join("root/usr/local/bin");
    fs::create_dir_all(&programs)?;
    for (name, source, flags) in PROGRAMS {
        let compiler = if source.ends_with(".cc") { "g++" } else { "gcc" };
        fixtures::compile(compiler, source, &programs.join(name)).args(flags).run()?;
    }
    let debug_file = tree.join("root/usr/lib/debug/usr/local/bin/leak.debug");
    split_off_debug_file(&programs.join("leak"), &debug_file)?;

    qemu::disk_with_payload(root_image, &tree, scratch)
}

fn split_off_debug_file(program: &Path, debug_file: &Path) -> Result<()> {
    copy(program, debug_file)?;
    let link = format!("--add-gnu-debuglink={}", debug_file.display());
    Command::new("objcopy").args(["--strip-all", &link]).arg(program).run()
}

/// Libraries go where the loader looks last, so that the guest keeps those that it has.
fn copy_with_libraries(program: &str, root: &Path) -> Result<()> {
    copy(Path::new(program), &root.join(program.trim_start_matches('/')))?;
    for line in Command::new("ldd").arg(program).capture()?.stdout.lines() {
        if let [name, "=>", path, _] = Vec::from_iter(line.split_whitespace())[..] {
            copy(Path::new(path), &root.join("usr/lib").join(name))?;
        }
    }
    Ok(())
}

fn copy(source: &Path, destination: &Path) -> Result<()> {
    fs::create_dir_all(destination.parent().context("a file has a folder")?)?;
    fs::copy(source, destination).with_context(|| format!("cannot copy {}", source.display()))?;
    Ok(())
}
