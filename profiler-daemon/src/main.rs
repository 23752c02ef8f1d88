use std::io::Write;
use std::process::ExitCode;

use clap::Parser;
use memprofd::commands::Cli;

fn main() -> ExitCode {
    // Other crates log only errors, because aya warns of harmless things such as unused BTF.
    // A name matches as a prefix, so `profiler` covers all of our library crates.
    let default = "error,memprofd=info,profiler=info";
    let filter = env_logger::Env::new().filter_or("MEMPROFD_LOG", default);
    let is_journal = stderr_is_journal();
    env_logger::Builder::from_env(filter)
        .format(move |out, record| match is_journal {
            // The HTTP client traces what it sends, and that includes secret headers.
            _ if record.target().starts_with("ureq") => Ok(()),
            true => writeln!(out, "<{}>{}", syslog_priority(record.level()), record.args()),
            false => writeln!(out, "memprofd: {}", record.args()),
        })
        .init();
    Cli::parse().run().unwrap_or_else(|error| {
        log::error!("{error:#}");
        ExitCode::FAILURE
    })
}

/// Child processes inherit `JOURNAL_STREAM` even if stderr is redirected, so compare the inode in
/// it.
fn stderr_is_journal() -> bool {
    let stream =
        nix::sys::stat::fstat(std::io::stderr()).map(|it| format!("{}:{}", it.st_dev, it.st_ino));
    stream.is_ok_and(|stream| std::env::var("JOURNAL_STREAM") == Ok(stream))
}

fn syslog_priority(level: log::Level) -> i32 {
    match level {
        log::Level::Error => libc::LOG_ERR,
        log::Level::Warn => libc::LOG_WARNING,
        log::Level::Info => libc::LOG_INFO,
        log::Level::Debug | log::Level::Trace => libc::LOG_DEBUG,
    }
}
