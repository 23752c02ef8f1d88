use std::io::Write;
use std::process::ExitCode;

use clap::Parser;
use memprofd::commands::Cli;

fn main() -> ExitCode {
    // aya warns of things that are ours to judge, such as BTF that the kernel does not need.
    let filter = env_logger::Env::new().filter_or("MEMPROFD_LOG", "error,memprofd=info");
    env_logger::Builder::from_env(filter)
        .format(|out, record| writeln!(out, "memprofd: {}", record.args()))
        .init();
    Cli::parse().run().unwrap_or_else(|error| {
        eprintln!("memprofd: {error:#}");
        ExitCode::FAILURE
    })
}
