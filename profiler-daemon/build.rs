//! Builds the shim, for the binary to embed: `cargo install` would install no library beside it.

use std::env::var;
use std::error::Error;
use std::process::Command;

/// The kernel probes, and raises a semaphore for, each mapping of a page. GNU ld with these flags maps
/// no page of code twice, and has one writable segment.
const PRELOADED: &[&str] = &[
    "-Wl,--version-script=../profiler-shim/exports.map,-z,initfirst",
    "-Wl,-z,separate-code,-z,relro",
];

/// The code that only the preloaded shim needs must go, since it refers to thread-locals.
const INSERTED: &[&str] =
    &["-Wl,-T,../profiler-shim/inserted.ld,--gc-sections,-Bsymbolic,-z,norelro,--hash-style=gnu"];

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=../profiler-shim");
    println!("cargo::rerun-if-changed=../profiler-common/src/python");
    println!("cargo::rerun-if-changed=../profiler-common/src/shim");
    build("libmemprofd_shim", &[], PRELOADED)?;
    build("libmemprofd_shim_pages", &["--cfg=pages"], PRELOADED)?;
    build("libmemprofd_sampler", &["--cfg=inserted"], INSERTED)
}

fn build(name: &str, options: &[&str], layout: &[&str]) -> Result<(), Box<dyn Error>> {
    let (target, out) = (var("TARGET")?, var("OUT_DIR")?);
    let object = format!("{out}/{name}.o");
    let mut compile = Command::new(var("RUSTC")?);
    compile
        .args(["../profiler-shim/src/lib.rs", "--crate-name=memprofd_shim"])
        .args(["--crate-type=staticlib", "--emit=obj", "-o", &object, "--target", &target])
        .args(["--edition=2024", "--cfg=preload", "-Copt-level=3", "-Clto", "-Ccodegen-units=1"])
        .args(["-Cpanic=abort", "-Cforce-unwind-tables"])
        .args(options)
        // A vector load of words that were just stored one by one stalls.
        .arg("-Cno-vectorize-slp");

    // rustc's own linking cannot give symbols versions.
    let mut link = Command::new(var("RUSTC_LINKER").unwrap_or("cc".into()));
    link.args(["-shared", &object, "-o", &format!("{out}/{name}.so")])
        .args(["-fuse-ld=bfd", "-Wl,--build-id,--strip-debug"])
        // It needs no library, and so loads into any glibc and into musl.
        .args(["-nostdlib", "-Wl,--eh-frame-hdr,-z,defs,-z,now,-z,noexecstack"])
        .args(layout);

    for mut command in [compile, link] {
        if !command.status()?.success() {
            return Err(format!("cannot build the shim: {command:?} failed").into());
        }
    }
    Ok(())
}
