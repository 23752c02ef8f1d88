//! A real control plane on this machine, which listens only on loopback.

use std::fs;
use std::net::TcpListener;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use serde_json::json;

use super::node;
use crate::command::CommandExt;
use crate::prometheus::background::{Background, eventually};

/// One self-signed certificate is the authority, both servers' identity and the administrator's.
pub const CERTIFICATE: &str = "certificate.pem";
pub const KEY: &str = "key.pem";

pub struct ControlPlane {
    pub port: u16,
    /// It holds the certificate, the key, `kubeconfig` and the logs.
    pub folder: PathBuf,
    programs: PathBuf,
    processes: Vec<Background>,
}

impl ControlPlane {
    /// Starts etcd and the API server.
    pub fn start(programs: &Path, folder: &Path) -> Result<Self> {
        let [port, etcd, peer] = free_ports()?;
        let (folder, programs) = (folder.to_owned(), programs.to_owned());
        let mut plane = Self { port, folder, programs, processes: Vec::new() };
        plane.make_certificate()?;
        write_kubeconfig(&plane.folder, &format!("127.0.0.1:{port}"))?;

        let [etcd, peer] = [etcd, peer].map(|port| format!("http://127.0.0.1:{port}"));
        plane.spawn(
            "etcd",
            &format!(
                "--data-dir=etcd --listen-client-urls={etcd} --advertise-client-urls={etcd} \
                 --listen-peer-urls={peer} --initial-advertise-peer-urls={peer} \
                 --initial-cluster=default={peer}"
            ),
        )?;
        // The node's host name leads to loopback, where QEMU forwards the kubelet's port.
        plane.spawn(
            "kube-apiserver",
            &format!(
                "--etcd-servers={etcd} --bind-address=127.0.0.1 --secure-port={port} \
                 --advertise-address=127.0.0.1 --endpoint-reconciler-type=none \
                 --service-cluster-ip-range=10.96.0.0/24 --authorization-mode=RBAC \
                 --allow-privileged --kubelet-preferred-address-types=Hostname \
                 --tls-cert-file={CERTIFICATE} --tls-private-key-file={KEY} \
                 --client-ca-file={CERTIFICATE} --service-account-issuer=test \
                 --kubelet-client-certificate={CERTIFICATE} --kubelet-client-key={KEY} \
                 --service-account-key-file={CERTIFICATE} \
                 --service-account-signing-key-file={KEY}"
            ),
        )?;
        eventually(|| plane.kubectl().args(["get", "--raw=/readyz"]).capture())
            .with_context(|| plane.processes[1].output().unwrap_or_default())?;
        Ok(plane)
    }

    /// Starts what turns a DaemonSet into a pod on a node.
    pub fn start_controllers(&mut self) -> Result<()> {
        let common = "--kubeconfig=kubeconfig --secure-port=0 --leader-elect=false";
        self.spawn("kube-scheduler", common)?;
        // An emulated node on a busy machine may be silent for long.
        let own = format!(
            "--node-monitor-grace-period=10m --root-ca-file={CERTIFICATE} --flex-volume-plugin-dir=flex"
        );
        self.spawn("kube-controller-manager", &format!("{common} {own}"))
    }

    pub fn kubectl(&self) -> Command {
        self.client(self.programs.join("kubectl"))
    }

    /// A command whose `kubectl` talks to this cluster.
    pub fn client(&self, program: impl AsRef<Path>) -> Command {
        let path =
            format!("{}:{}", self.programs.display(), std::env::var("PATH").unwrap_or_default());
        let mut command = Command::new(program.as_ref());
        command.env("PATH", path).env("KUBECONFIG", self.folder.join("kubeconfig"));
        command.env("KUBECACHEDIR", self.folder.join("cache"));
        command
    }

    fn spawn(&mut self, program: &str, flags: &str) -> Result<()> {
        let mut command = Command::new(self.programs.join(program));
        command.current_dir(&self.folder).args(flags.split(' '));
        let log = self.folder.join(format!("{program}.log"));
        self.processes.push(Background::start(&mut command, &log)?);
        Ok(())
    }

    fn make_certificate(&self) -> Result<()> {
        let names = format!("subjectAltName=IP:127.0.0.1,IP:{}", node::API_SERVER);
        let mut openssl = Command::new("openssl");
        openssl.current_dir(&self.folder).args(["req", "-x509", "-noenc", "-days", "7"]);
        openssl.args(["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-addext", &names]);
        openssl.args(["-subj", "/O=system:masters/CN=test", "-keyout", KEY, "-out", CERTIFICATE]);
        openssl.capture().map(drop)
    }
}

/// The certificate and the key must lie in the same folder.
pub fn write_kubeconfig(folder: &Path, address: &str) -> Result<()> {
    let server = format!("https://{address}");
    let config = json!({
        "apiVersion": "v1",
        "kind": "Config",
        "clusters": [{ "name": "test", "cluster": { "server": server, "certificate-authority": CERTIFICATE } }],
        "users": [{ "name": "test", "user": { "client-certificate": CERTIFICATE, "client-key": KEY } }],
        "contexts": [{ "name": "test", "context": { "cluster": "test", "user": "test" } }],
        "current-context": "test",
    });
    Ok(fs::write(folder.join("kubeconfig"), config.to_string())?)
}

/// Neither the API server nor QEMU can be told to choose a port.
pub fn free_ports<const N: usize>() -> Result<[u16; N]> {
    let (mut ports, mut held) = ([0; N], Vec::new());
    for port in &mut ports {
        let listener = TcpListener::bind("127.0.0.1:0")?;
        *port = listener.local_addr()?.port();
        held.push(listener);
    }
    Ok(ports)
}
