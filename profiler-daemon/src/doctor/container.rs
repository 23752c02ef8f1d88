//! Checks what a container, or a Kubernetes pod, hides from memprofd.

use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::{env, fs};

use profiler_capture::process::CONTAINER_LOGS;

use super::Finding;

const TOPIC: &str = "container";

/// The kernel's `PROC_PID_INIT_INO`.
const HOSTS_PID_NAMESPACE: u64 = 0xEFFF_FFFC;

/// The kubelet sets this variable in every container.
pub fn is_pod() -> bool {
    env::var_os("KUBERNETES_SERVICE_HOST").is_some()
}

/// Finds nothing on a host.
pub fn examine() -> Vec<Finding> {
    let mut findings =
        Vec::from_iter([pid_namespace(), apparmor(), pod_names()].into_iter().flatten());
    if findings.is_empty() && is_pod() {
        findings
            .push(Finding::ok(TOPIC, "this pod sees the node's processes and their pods' names"));
    }
    findings
}

fn pid_namespace() -> Option<Finding> {
    let is_own = fs::metadata("/proc/self/ns/pid").ok()?.ino() != HOSTS_PID_NAMESPACE;
    let cure = match is_pod() {
        true => "set hostPID: true in the pod's spec; if it is set, the node is itself a container",
        false => "run memprofd on the host, or in a container with --pid=host",
    };
    let detail = "this is not the host's PID namespace, and no process outside it can be seen";
    is_own.then(|| Finding::warning(TOPIC, detail, cure))
}

fn apparmor() -> Option<Finding> {
    let label = fs::read_to_string("/proc/self/attr/apparmor/current").ok()?;
    let profile = label.trim().strip_suffix(" (enforce)")?;
    let cure = match is_pod() {
        true => "set securityContext.appArmorProfile.type to Unconfined",
        false => "run memprofd unconfined, as with --security-opt apparmor=unconfined",
    };
    let detail =
        format!("the AppArmor profile {profile} may hide processes that have another or none");
    Some(Finding::warning(TOPIC, detail, cure))
}

fn pod_names() -> Option<Finding> {
    let detail = format!(
        "without {CONTAINER_LOGS}, no process is labelled or selected by its pod's name or namespace"
    );
    let cure = "mount the node's folder at the same path, read-only";
    (is_pod() && !Path::new(CONTAINER_LOGS).is_dir()).then(|| Finding::warning(TOPIC, detail, cure))
}
