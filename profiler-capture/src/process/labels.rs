//! Finds a process's labels, without asking a container runtime or the API server.

use std::fs;
use std::path::Path;
use std::time::Duration;

use profiler_profile::cgroup;
use profiler_profile::elf::ElfFile;
use profiler_profile::file::{file_name, reopen};
use profiler_profile::labels::{self, Label, Labels};
use profiler_profile::snapshot::ProcessInfo;

/// The kubelet keeps a link here for each container, named `POD_NAMESPACE_CONTAINER-ID.log`.
pub const CONTAINER_LOGS: &str = "/var/log/containers";

/// The kubelet makes the link once the container has started, and never for a pod's sandbox.
const MAX_LINK_DELAY: Duration = Duration::from_secs(30);

/// All that a process may say of itself. Any other label could make it pass for another pod or host.
const SELF_DESCRIBED: [&str; 3] =
    [labels::SERVICE, labels::SERVICE_NAMESPACE, labels::SERVICE_VERSION];

pub fn labels_of(process: &ProcessInfo) -> Labels {
    let mut found = of_cgroup(&process.cgroup, CONTAINER_LOGS.as_ref());
    let service = default_service(&found, &process.exe);
    let host = nix::unistd::gethostname().ok().map(|it| it.to_string_lossy().into_owned());
    add(&mut found, [(labels::HOST, host), (labels::SERVICE, Some(service))]);
    add(&mut found, [(labels::BUILD_ID, build_id(process.pid))]);
    found.extend(self_described(&super::environment(process.pid)));
    found
}

/// Whether the process is in a pod whose name is not known.
pub fn lacks_pod_name(process: &ProcessInfo) -> bool {
    process.labels.contains_key(labels::POD_UID) && !process.labels.contains_key(labels::POD)
}

/// Whether the process is in a container so new that the kubelet may not have named it yet.
pub fn awaits_pod_name(process: &ProcessInfo) -> bool {
    lacks_pod_name(process)
        && super::age(process.start_ticks) < MAX_LINK_DELAY
        && Path::new(CONTAINER_LOGS).exists()
}

fn add<const N: usize>(to: &mut Labels, pairs: [(&str, Option<String>); N]) {
    for (key, value) in pairs {
        if let Some(mut value) = value.filter(|it| !it.is_empty()) {
            value.truncate(value.floor_char_boundary(labels::MAX_BYTES));
            to.insert(key.into(), value);
        }
    }
}

fn of_cgroup(path: &str, container_logs: &Path) -> Labels {
    let (mut found, id) = (Labels::new(), cgroup::container_id(path));
    // A container's scope only repeats its id.
    let unit = cgroup::unit(path).filter(|unit| id.is_none_or(|id| !unit.contains(id)));
    add(
        &mut found,
        [(labels::UNIT, unit.map(Into::into)), (labels::POD_UID, cgroup::pod_uid(path))],
    );
    add(&mut found, [(labels::CONTAINER_ID, id.map(Into::into))]);
    if let Some(names) = id.and_then(|id| names_of_container(id, container_logs)) {
        // None of the three may hold an underscore.
        let mut names = names.split('_').map(str::to_owned);
        add(
            &mut found,
            [labels::POD, labels::NAMESPACE, labels::CONTAINER].map(|it| (it, names.next())),
        );
    }
    found
}

/// `POD_NAMESPACE_CONTAINER`
fn names_of_container(id: &str, container_logs: &Path) -> Option<String> {
    fs::read_dir(container_logs).ok()?.flatten().find_map(|entry| {
        let name = entry.file_name().into_string().ok()?;
        // The kubelet shortens the id where the name would be too long for a file.
        let (names, kept) = name.strip_suffix(".log")?.rsplit_once('-')?;
        (kept.len() >= 12 && id.starts_with(kept)).then(|| names.to_owned())
    })
}

fn default_service(found: &Labels, exe: &Path) -> String {
    let unit = found.get(labels::UNIT).filter(|_| !found.contains_key(labels::CONTAINER_ID));
    // The instances of a template are one service, and a scope is a session rather than a service.
    let unit = unit.and_then(|it| it.strip_suffix(".service")?.split('@').next());
    let name = found.get(labels::CONTAINER).map(String::as_str).or(unit);
    name.map_or_else(|| file_name(exe), str::to_owned)
}

fn build_id(pid: u32) -> Option<String> {
    let elf = ElfFile::read(reopen(&super::open_executable(pid).ok()?).ok()?).ok()?;
    Some(hex::encode(elf.build_id))
}

/// The labels that a process has in the variables of OpenTelemetry's SDKs.
fn self_described(environment: &[u8]) -> Labels {
    let variable = |name: &[u8]| {
        let value = environment.split(|&it| it == 0).find_map(|it| it.strip_prefix(name));
        String::from_utf8_lossy(value.unwrap_or_default())
    };
    let attributes = variable(b"OTEL_RESOURCE_ATTRIBUTES=");
    let is_allowed = |Label(key, _): &Label| SELF_DESCRIBED.contains(&key.0.as_str());
    let allowed = labels::parse_attributes(&attributes).flatten().filter(is_allowed);
    let mut found = Labels::from_iter(allowed.map(Into::into));
    add(&mut found, [(labels::SERVICE, Some(variable(b"OTEL_SERVICE_NAME=").trim().into()))]);
    found
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_container_is_named_by_the_kubelets_link() {
        let (logs, id) = (tempfile::tempdir().unwrap(), "0123456789abcdef".repeat(4));
        for name in
            [format!("web-5d.1_shop_my-app-{id}.log"), format!("a_b_c-{}.log", "f".repeat(64))]
        {
            std::os::unix::fs::symlink("/gone", logs.path().join(name)).unwrap();
        }
        let pod = "kubepods-burstable-pod0a1b2c3d_0000_1111_2222_333344445555.slice";
        let found = of_cgroup(&format!("/../../{pod}/cri-containerd-{id}.scope"), logs.path());
        let expected = [
            (labels::CONTAINER_ID, id.as_str()),
            (labels::CONTAINER, "my-app"),
            (labels::NAMESPACE, "shop"),
            (labels::POD, "web-5d.1"),
            (labels::POD_UID, "0a1b2c3d-0000-1111-2222-333344445555"),
        ];
        assert_eq!(found, Labels::from(expected.map(|(key, value)| (key.into(), value.into()))));
        assert_eq!(default_service(&found, "/bin/app".as_ref()), "my-app");
    }

    #[test]
    fn a_service_is_named_after_its_unit_or_else_its_program() {
        for (cgroup, service) in [
            ("/system.slice/redis.service".into(), "redis"),
            ("/system.slice/system-db.slice/db@15-main.service".into(), "db"),
            ("/user.slice/user-0.slice/session-4.scope".into(), "app"),
            (format!("/system.slice/containerd.service/{}", "ab".repeat(32)), "app"),
        ] {
            let found = of_cgroup(&cgroup, "/dev/null".as_ref());
            assert_eq!(default_service(&found, "/bin/app".as_ref()), service);
        }
    }

    #[test]
    fn a_process_can_name_its_service_and_nothing_else() {
        let attributes = "OTEL_RESOURCE_ATTRIBUTES=service.name=a,k8s.pod.name=b,service.version=2";
        let values = |text: &str| Vec::from_iter(self_described(text.as_bytes()).into_values());
        assert_eq!(values(&format!("{attributes}\0OTEL_SERVICE_NAME=\0")), ["a", "2"]);
        assert_eq!(values(&format!("OTEL_SERVICE_NAME=c\0{attributes}\0")), ["c", "2"]);
        assert_eq!(values(&format!("OTEL_SERVICE_NAME={}", "é".repeat(999)))[0].len(), 254);
    }
}
