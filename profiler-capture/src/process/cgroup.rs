//! Finds a process's control group.

use super::proc_path;

/// The path in the unified hierarchy, or else in that of systemd or of the memory controller. It is
/// empty once the process has exited.
pub fn of(pid: u32) -> String {
    let lines = std::fs::read(proc_path(pid, "cgroup")).unwrap_or_default();
    path_in(&String::from_utf8_lossy(&lines)).to_owned()
}

fn path_in(lines: &str) -> &str {
    let path_for = |controller| {
        let mut paths = lines.lines().filter_map(|line| line.split_once(':')?.1.split_once(':'));
        paths.find(|&(name, path)| name == controller && path != "/").map(|(_, path)| path)
    };
    let root = if lines.is_empty() { "" } else { "/" };
    ["", "name=systemd", "memory"].into_iter().find_map(path_for).unwrap_or(root)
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
}
