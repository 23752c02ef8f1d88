//! Reads the systemd unit, the container and the pod from a control group's path.

/// The innermost systemd service or scope.
pub fn unit(cgroup: &str) -> Option<&str> {
    cgroup.rsplit('/').find(|part| part.ends_with(".service") || part.ends_with(".scope"))
}

/// The 64 hexadecimal digits by which Docker, containerd, CRI-O and Podman name a container.
pub fn container_id(cgroup: &str) -> Option<&str> {
    let mut words = cgroup.rsplit(|c: char| !c.is_ascii_alphanumeric());
    words.find(|word| word.len() == 64 && word.bytes().all(|byte| byte.is_ascii_hexdigit()))
}

/// The kubelet names a pod's group `podUID`, or with systemd's driver `...-podUID.slice` with
/// underscores for the dashes. A static pod has a hash of 32 digits for its UID.
pub fn pod_uid(cgroup: &str) -> Option<String> {
    cgroup.rsplit(['/', ':']).find_map(|part| {
        let uid = part.trim_end_matches(".slice").rsplit_once("pod")?.1.replace('_', "-");
        let is_uid = uid.bytes().all(|it| it == b'-' || it.is_ascii_hexdigit());
        (is_uid && matches!(uid.len(), 32 | 36)).then_some(uid)
    })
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

        let uid = "0a1b2c3d-0000-1111-2222-333344445555";
        let slice = format!("kubepods-besteffort-pod{}.slice", uid.replace('-', "_"));
        for cgroup in [
            format!("/kubepods/burstable/pod{uid}/{id}"),
            format!("/kubepods.slice/{slice}/crio-{id}.scope"),
            format!("/system.slice/containerd.service/{slice}:cri-containerd:{id}"),
        ] {
            assert_eq!(pod_uid(&cgroup).as_deref(), Some(uid));
        }
        assert_eq!(pod_uid(&format!("/machine.slice/libpod-{id}.scope")), None);
    }
}
