//! Finds a process's control group.
//!
//! The kernel gives each path from the root of the reader's cgroup namespace. So memprofd in a
//! container sees the host's groups as `/../../system.slice`, which no selection would match.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use super::proc_path;

/// The unified hierarchy as PID 1 sees it. In the host's PID namespace, that is all of it.
const HIERARCHY: &str = "/proc/1/root/sys/fs/cgroup";

/// Where in that hierarchy the root of memprofd's cgroup namespace is, if it is further down.
static OWN_ROOT: LazyLock<Option<PathBuf>> = LazyLock::new(|| {
    let own = std::process::id();
    let is_apart = !super::shares_namespace(1, "cgroup");
    is_apart.then(|| find_root(HIERARCHY.as_ref(), own, &lines_of(own))).flatten()
});

/// The path in the unified hierarchy, or else in that of systemd or of the memory controller. It is
/// empty once the process has exited.
pub fn of(pid: u32) -> String {
    let lines = lines_of(pid);
    match (OWN_ROOT.as_deref(), path_for("", &lines)) {
        (Some(root), Some(path)) => resolve(root, path),
        _ => path_in(&lines).to_owned(),
    }
}

fn lines_of(pid: u32) -> String {
    String::from_utf8_lossy(&fs::read(proc_path(pid, "cgroup")).unwrap_or_default()).into_owned()
}

fn path_for<'a>(controller: &str, lines: &'a str) -> Option<&'a str> {
    let mut paths = lines.lines().filter_map(|line| line.split_once(':')?.1.split_once(':'));
    paths.find(|&(name, _)| name == controller).map(|(_, path)| path)
}

fn path_in(lines: &str) -> &str {
    let mut paths = ["", "name=systemd", "memory"].into_iter().filter_map(|it| path_for(it, lines));
    paths.find(|&path| path != "/").unwrap_or(if lines.is_empty() { "" } else { "/" })
}

/// `own_lines` are what `own_pid` reads of its own groups.
fn find_root(hierarchy: &Path, own_pid: u32, own_lines: &str) -> Option<PathBuf> {
    // On a host with cgroup v1, the folder holds several hierarchies.
    hierarchy.join("cgroup.controllers").exists().then_some(())?;
    let group = find_group(hierarchy, &own_pid.to_string())?;
    let group = Path::new("/").join(group.strip_prefix(hierarchy).ok()?);
    let below_root = Path::new(path_for("", own_lines)?).strip_prefix("/").ok()?;
    group.ends_with(below_root).then_some(())?;
    group.ancestors().nth(below_root.iter().count()).map(Into::into)
}

fn find_group(group: &Path, pid: &str) -> Option<PathBuf> {
    let members = fs::read_to_string(group.join("cgroup.procs")).unwrap_or_default();
    if members.lines().any(|it| it == pid) {
        return Some(group.into());
    }
    let entries = fs::read_dir(group).ok()?.flatten();
    let mut children = entries.filter(|entry| entry.file_type().is_ok_and(|it| it.is_dir()));
    children.find_map(|child| find_group(&child.path(), pid))
}

fn resolve(root: &Path, path: &str) -> String {
    let mut resolved = root.to_owned();
    for part in path.split('/').filter(|part| !part.is_empty()) {
        match part {
            // The group is outside PID 1's namespace too.
            ".." if !resolved.pop() => return path.to_owned(),
            ".." => {}
            name => resolved.push(name),
        }
    }
    resolved.to_string_lossy().into_owned()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_unified_tree_comes_first_unless_it_is_unused() {
        assert_eq!(path_in("1:name=systemd:/a\n0::/b:c\n"), "/b:c");
        assert_eq!(path_in("4:memory:/m\n1:name=systemd:/a\n0::/\n"), "/a");
        assert_eq!(path_in("0::/\n"), "/");
    }

    #[test]
    fn a_path_from_inside_a_container_is_given_from_the_hosts_root() {
        let root = Path::new("/pods/a/own");
        assert_eq!(resolve(root, "/"), "/pods/a/own");
        assert_eq!(resolve(root, "/../../b/app"), "/pods/b/app");
        assert_eq!(resolve(root, "/../../.."), "/");
        assert_eq!(resolve(root, "/../../../../outside"), "/../../../../outside");
    }

    #[test]
    fn the_namespaces_root_is_found_by_the_group_that_lists_us() {
        let hierarchy = tempfile::tempdir().unwrap();
        for (group, members) in [("pods/a", "77\n"), ("pods/b/init", "5\n7\n"), ("pods/c", "")] {
            fs::create_dir_all(hierarchy.path().join(group)).unwrap();
            fs::write(hierarchy.path().join(group).join("cgroup.procs"), members).unwrap();
        }
        let root = |own_lines| find_root(hierarchy.path(), 7, own_lines);
        assert_eq!(root("0::/\n"), None);
        fs::write(hierarchy.path().join("cgroup.controllers"), "").unwrap();
        assert_eq!(root("0::/\n"), Some("/pods/b/init".into()));
        assert_eq!(root("0::/init\n"), Some("/pods/b".into()));
        assert_eq!(root("0::/../init\n"), None);
    }
}
