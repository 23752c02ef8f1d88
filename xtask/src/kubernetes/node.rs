//! A node in QEMU, with a real kubelet and containerd. It can reach nothing but the API server.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use serde_json::json;

use super::control_plane::{self, CERTIFICATE, ControlPlane, KEY};
use crate::command::CommandExt;
use crate::fixtures;
use crate::package::rootfs::Rootfs;
use crate::prometheus::background::Background;
use crate::vm::kernel_log;
use crate::vm::qemu::{self, Machine, QEMU};
use crate::workspace::Workspace;

/// The API server's address as the node sees it.
pub const API_SERVER: &str = "10.0.2.100";

const BOOT_DEADLINE: Duration = Duration::from_secs(600);

/// `sleep` is the pods' pause process, and `nsenter` runs commands on the node.
const INSTALLED_PROGRAMS: [(&str, &str); 2] = [("sleep", "coreutils"), ("nsenter", "util-linux")];

pub struct Node {
    qemu: Background,
    console: PathBuf,
}

impl Node {
    /// Returns once the kubelet has registered the node.
    pub fn boot(
        workspace: &Workspace,
        series: &str,
        archive: &Path,
        plane: &ControlPlane,
    ) -> Result<Self> {
        let mut script = Command::new(fixtures::path("kubernetes/build-node"));
        script.env("CARGO_TARGET_DIR", &workspace.target_dir).stderr(Stdio::inherit());
        let image = PathBuf::from(script.capture()?.stdout);
        let payload = make_payload(archive, &plane.folder)?;
        let disk = &qemu::disk_with_payload(&image.join("root.img"), &payload, &plane.folder)?;

        let [kubelet] = control_plane::free_ports()?;
        let console = plane.folder.join("console.log");
        let machine = Machine {
            image: &image,
            series,
            disk,
            console: &console,
            processors: 2,
            megabytes: 3072,
        };
        let network = format!(
            "user,id=net,restrict=on,ipv6=off,hostfwd=tcp:127.0.0.1:{kubelet}-:{kubelet},\
             guestfwd=tcp:{API_SERVER}:443-cmd:socat STDIO TCP:127.0.0.1:{}",
            plane.port
        );
        let mut command = Command::new(QEMU);
        command.args(machine.arguments(&format!("kubelet.port={kubelet}")));
        command.args(["-netdev", &network, "-device", "virtio-net-pci,netdev=net,romfile="]);
        let qemu = Background::start(&mut command, &plane.folder.join("node.log"))?;
        let mut node = Self { qemu, console };
        node.await_registration(plane)?;
        Ok(node)
    }

    fn await_registration(&mut self, plane: &ControlPlane) -> Result<()> {
        let start = Instant::now();
        while plane.kubectl().args(["get", "nodes", "--output=name"]).capture()?.stdout.is_empty() {
            let may_come = self.qemu.is_running()? && start.elapsed() < BOOT_DEADLINE;
            ensure!(may_come, "the node has not registered:\n{}", self.qemu.output()?);
            thread::sleep(Duration::from_secs(2));
        }
        Ok(())
    }

    pub fn require_clean_kernel_log(&mut self) -> Result<()> {
        let console = String::from_utf8_lossy(&fs::read(&self.console)?).into_owned();
        let lines = Vec::from_iter(console.lines());
        if let Some(at) = kernel_log::first_fault(&lines)? {
            bail!("the kernel's log is not clean: {}", lines[at]);
        }
        if let Some(status) = self.qemu.status()? {
            bail!("QEMU ended with {status}");
        }
        Ok(())
    }
}

fn make_payload(archive: &Path, folder: &Path) -> Result<PathBuf> {
    let payload = folder.join("payload");
    fs::create_dir(&payload)?;
    fs::copy(archive, payload.join("memprofd.tar"))?;
    fs::copy(fixtures::path("kubernetes/start-node"), payload.join("start-node"))?;
    for file in [CERTIFICATE, KEY] {
        fs::copy(folder.join(file), payload.join(file))?;
    }
    control_plane::write_kubeconfig(&payload, API_SERVER)?;

    let mut root = Rootfs::new()?;
    fixtures::compile("gcc", "leak.c", &folder.join("leak")).run()?;
    root.add_program("leak", &folder.join("leak"))?;
    for (name, package) in INSTALLED_PROGRAMS {
        root.add_installed_program(name, package)?;
    }
    let execution = json!({ "Entrypoint": ["/usr/bin/sleep", "infinity"] });
    root.write_archive("localhost/fixtures:1", execution, &payload.join("fixtures.tar"))?;
    Ok(payload)
}
