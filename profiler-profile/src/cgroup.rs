//! Reads the systemd unit and the container from a control group's path.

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
