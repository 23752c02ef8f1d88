//! The hashes recorded beside the BPF objects.
//!
//! Two compilers need not produce the same bytes, so the object is tied to its sources by a
//! record, not by rebuilding and comparing.

use std::fs;

use anyhow::{Context, Result, ensure};

use super::OBJECTS;
use crate::workspace::Workspace;

const STAMP: &str = "profiler-capture/bpf/memprofd.bpf.hash";

const SOURCES: [&str; 5] = [
    "profiler-common/Cargo.toml",
    "profiler-common/src",
    "profiler-ebpf/Cargo.lock",
    "profiler-ebpf/Cargo.toml",
    "profiler-ebpf/src",
];

pub fn write(workspace: &Workspace) -> Result<()> {
    let mut stamp = sources_line(workspace)? + "\n";
    for (_, file) in OBJECTS {
        stamp += &(object_line(workspace, file)? + "\n");
    }
    fs::write(workspace.root.join(STAMP), stamp).with_context(|| format!("cannot write {STAMP}"))
}

pub fn check(workspace: &Workspace) -> Result<()> {
    const CURE: &str = "run `cargo xtask build-bpf` and commit what it writes";
    let stamp = fs::read_to_string(workspace.root.join(STAMP))
        .with_context(|| format!("cannot read {STAMP}: {CURE}"))?;
    let records = |wanted: String| stamp.lines().any(|line| line == wanted);
    ensure!(records(sources_line(workspace)?), "the BPF sources have changed: {CURE}");
    for (_, file) in OBJECTS {
        ensure!(
            records(object_line(workspace, file)?),
            "{file} is not the recorded object: {CURE}"
        );
    }
    Ok(())
}

fn sources_line(workspace: &Workspace) -> Result<String> {
    let mut hasher = blake3::Hasher::new();
    for source in SOURCES {
        for file in workspace.files(source)? {
            let content = fs::read(workspace.root.join(&file))?;
            hasher.update(format!("{} {}\n", file.display(), blake3::hash(&content)).as_bytes());
        }
    }
    Ok(format!("sources {}", hasher.finalize()))
}

fn object_line(workspace: &Workspace, file: &str) -> Result<String> {
    let object =
        fs::read(workspace.root.join(file)).with_context(|| format!("cannot read {file}"))?;
    Ok(format!("{file} {}", blake3::hash(&object)))
}

#[cfg(test)]
mod tests {
    use tempfile::TempDir;

    use super::*;

    fn put(workspace: &Workspace, file: &str, content: &str) {
        let path = workspace.root.join(file);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, content).unwrap();
    }

    fn freshly_built() -> (TempDir, Workspace) {
        let dir = TempDir::new().unwrap();
        let workspace = Workspace { root: dir.path().into(), target_dir: dir.path().into() };
        for source in SOURCES {
            let file = if source.ends_with("src") { &format!("{source}/lib.rs") } else { source };
            put(&workspace, file, "first");
        }
        for (_, file) in OBJECTS {
            put(&workspace, file, "first");
        }
        write(&workspace).unwrap();
        check(&workspace).unwrap();
        (dir, workspace)
    }

    #[test]
    fn a_changed_or_new_source_makes_the_object_stale() {
        for file in
            ["profiler-common/src/lib.rs", "profiler-ebpf/Cargo.lock", "profiler-ebpf/src/a/new.rs"]
        {
            let (_dir, workspace) = freshly_built();
            put(&workspace, file, "second");
            assert!(check(&workspace).unwrap_err().to_string().contains("have changed"), "{file}");
        }
    }

    #[test]
    fn a_replaced_object_is_refused() {
        for (_, file) in OBJECTS {
            let (_dir, workspace) = freshly_built();
            put(&workspace, file, "second");
            assert!(check(&workspace).unwrap_err().to_string().contains("not the recorded object"));
        }
    }
}
