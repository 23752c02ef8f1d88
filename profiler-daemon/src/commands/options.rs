//! The options that every profiling command takes.

use std::path::PathBuf;

use anyhow::Result;
use bytesize::ByteSize;
use nix::sys::resource::{Resource, getrlimit, setrlimit};

use crate::engine::{self, Engine, Notice};
use crate::probes::LinkKind;

#[derive(clap::Args)]
#[command(next_help_heading = "Tuning")]
pub struct EngineOptions {
    /// The room for events that wait to be read, rounded up to a power of two
    #[arg(long, value_name = "SIZE", default_value = "16MiB", value_parser = ring_size)]
    ring_size: u32,
    /// How probes are linked [default: the first kind that the kernel has]
    #[arg(long, value_name = "KIND")]
    links: Option<LinkKind>,
}

impl EngineOptions {
    pub fn start(&self, notify: impl FnMut(Notice) + Send + 'static) -> Result<Engine> {
        // Each mapped file, link and watched thread takes a descriptor.
        let (_, most) = getrlimit(Resource::RLIMIT_NOFILE)?;
        setrlimit(Resource::RLIMIT_NOFILE, most, most)?;
        Engine::start(engine::Options { ring_bytes: self.ring_size, links: self.links }, notify)
    }
}

#[derive(clap::Args)]
pub struct OutputOptions {
    /// Where to write a folder for each process
    #[arg(short, long, value_name = "DIR", default_value = "memprofd-out")]
    pub output: PathBuf,
    /// End with a line of JSON on memprofd's own work and memory
    #[arg(long)]
    pub stats: bool,
}

fn ring_size(text: &str) -> Result<u32, String> {
    match text.parse::<ByteSize>()?.as_u64() {
        bytes @ 0x1_0000..=0x4000_0000 => Ok(bytes.next_power_of_two() as u32),
        _ => Err("it must be from 64KiB to 1GiB".into()),
    }
}
