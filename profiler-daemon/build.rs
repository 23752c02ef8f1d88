//! Builds the shim, for the binary to embed: `cargo install` would install no library beside it.

use std::env::var;
use std::error::Error;
use std::process::Command;

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=../profiler-shim/src");
    let status = Command::new(var("RUSTC")?)
        .args(["../profiler-shim/src/lib.rs", "--crate-name=memprofd_shim", "--crate-type=cdylib"])
        .args([
            "--edition=2024",
            "--cfg=preload",
            "--target",
            &var("TARGET")?,
            "--out-dir",
            &var("OUT_DIR")?,
        ])
        .args([
            "-Copt-level=3",
            "-Clto",
            "-Cpanic=abort",
            "-Cforce-unwind-tables",
            "-Cstrip=debuginfo",
        ])
        // It links no library, and so loads into any glibc and into musl. The kernel probes, and
        // raises a semaphore for, each mapping of a page, so no page may be in two segments.
        .arg("-Clink-args=-nostartfiles -Wl,-z,initfirst,-z,separate-code,-z,separate-loadable-segments")
        .status()?;
    if status.success() { Ok(()) } else { Err("cannot build the shim".into()) }
}
