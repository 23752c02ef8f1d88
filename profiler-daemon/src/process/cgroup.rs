//! What a process's control group says of it.

use super::proc_path;

/// The path in the unified tree, or else in systemd's own. Empty once the process has gone.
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

/// The innermost systemd service or scope.
pub fn unit(cgroup: &str) -> Option<&str> {
    cgroup.rsplit('/').find(|part| part.ends_with(".service") || part.ends_with(".scope"))
}

/// The 64 hexadecimal digits by which Docker, containerd, CRI-O and Podman name a container.
pub fn container_id(cgroup: &str) -> Option<&str> {
    let mut words = cgroup.rsplit(|c: char| !c.is_ascii_alphanumeric());
    words.find(|word| word.len() == 64 && word.bytes().all(|byte| byte.is_ascii_hexdigit()))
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
    fn units_and_containers_are_named() {
        assert_eq!(
            unit("/user.slice/user@0.service/app.slice/db.service/worker"),
            Some("db.service")
        );
        assert_eq!(unit("/system.slice"), None);
        let id = "0123456789abcdef".repeat(4);
        for cgroup in [
            format!("/docker/{id}"),
            format!("/system.slice/docker-{id}.scope"),
            format!("/kubepods.slice/kubepods-pod1_2.slice/cri-containerd-{id}.scope/init"),
        ] {
            assert_eq!(container_id(&cgroup), Some(id.as_str()));
        }
        assert_eq!(container_id("/system.slice/cafe.service"), None);
    }
}
