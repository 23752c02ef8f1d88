//! Development tasks, run as `cargo xtask TASK`.

mod accuracy;
mod bench;
mod bpf;
#[path = "../../fixtures/browser.rs"]
mod browser;
mod command;
mod differential;
#[path = "../../fixtures/mod.rs"]
mod fixtures;
mod insertion;
mod kubernetes;
mod lint;
mod package;
mod prometheus;
mod random;
#[path = "../../fixtures/resident.rs"]
mod resident;
mod vm;
#[path = "../../fixtures/watchful.rs"]
mod watchful;
mod workspace;

use std::process::ExitCode;

use clap::Parser;

use crate::workspace::Workspace;

#[derive(Parser)]
#[command(bin_name = "cargo xtask", about = "Development tasks for memprofd")]
enum Task {
    /// Rebuild the committed BPF object and record the hash of its sources
    BuildBpf,
    /// Fail unless the committed BPF object was built from the present sources
    CheckBpf,
    /// Run check-bpf, rustfmt, shellcheck, eslint, tsc and clippy, with warnings denied
    Lint,
    /// Build the .deb, the tarball and the container image
    Package,
    /// Measure memprofd beside its peers and print Markdown tables (needs root)
    Bench(bench::Options),
    /// Compare access estimates and classes with LLVM's instrumentation (needs root)
    Accuracy(accuracy::Options),
    /// Test the service under real systemd, on three kernels in QEMU
    VmTest(vm::Options),
    /// Test the metrics, alerts and dashboard with a real Prometheus (needs root)
    PrometheusTest(vm::binary::Binary),
    /// Test the image and the manifests with a real API server, and a real kubelet in QEMU
    KubernetesTest(kubernetes::Options),
    /// Compare third-party programs alone and under each mode and kind of link (needs root)
    Differential(differential::Options),
    /// Insert the sampler into processes that watch for harm, with kills at random (needs root)
    Insertions(insertion::stress::Options),
    #[command(hide = true)]
    DifferentialCell(differential::inside::Options),
}

fn main() -> ExitCode {
    let task = Task::parse();
    let result = Workspace::locate().and_then(|workspace| match task {
        Task::BuildBpf => bpf::build(&workspace),
        Task::CheckBpf => bpf::check(&workspace),
        Task::Lint => lint::run(&workspace),
        Task::Package => package::run(&workspace),
        Task::Bench(options) => bench::run(&workspace, &options),
        Task::Accuracy(options) => accuracy::run(&workspace, &options),
        Task::PrometheusTest(binary) => prometheus::run(&workspace, &binary),
        Task::KubernetesTest(options) => kubernetes::run(&workspace, &options),
        Task::Differential(options) => differential::run(&workspace, &options),
        Task::DifferentialCell(options) => differential::inside::run(&options),
        Task::Insertions(options) => insertion::stress::run(&workspace, &options),
        Task::VmTest(options) => vm::run(&workspace, &options),
    });
    match result {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("xtask: {error:#}");
            ExitCode::FAILURE
        }
    }
}
