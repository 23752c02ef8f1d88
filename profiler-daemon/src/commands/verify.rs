//! `memprofd verify`

use std::io::Write;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use profiler_memprof::verify::{Ids, Sound};

use profiler_profile::import::{self, Binary};
use profiler_profile::terminal::wording::{self, number};
use profiler_profile::verify::verify;

#[derive(clap::Args)]
pub struct Arguments {
    /// Snapshots, raw or indexed MemProf files, or directories, searched recursively
    #[arg(required = true, value_name = "PATH")]
    paths: Vec<PathBuf>,
    /// Also check that the profile was taken of this binary, by its build id
    #[arg(long, value_name = "FILE")]
    binary: Option<PathBuf>,
}

pub fn run(Arguments { paths, binary }: Arguments) -> Result<ExitCode> {
    let binary = binary.as_deref().map(Binary::open).transpose()?;
    let (mut out, mut status) = (super::standard_output(), ExitCode::SUCCESS);
    for path in &paths {
        for file in import::files(path)? {
            let name = wording::path(&file);
            match verify(&file, binary.as_ref()) {
                Ok(sound) => write(&name, &sound, &mut out)?,
                Err(error) => {
                    log::error!("{error:#}");
                    status = ExitCode::FAILURE;
                }
            }
        }
    }
    Ok(status)
}

fn write(name: &str, sound: &Sound, out: &mut impl Write) -> std::io::Result<()> {
    let [records, contexts] = [sound.records, sound.contexts].map(|it| number(it as u64));
    writeln!(out, "{name}: ok: {}; records {records}, contexts {contexts}", sound.format)?;
    let ids = match sound.ids {
        Ids::Hashes => "every CallStackId is the hash of its stack",
        Ids::HashesOfOpaqueFrames => {
            "every CallStackId is the hash of its FrameIds; those are opaque, and consistent"
        }
        Ids::Opaque => "its ids are opaque, so only their consistency was checked",
        Ids::Positions => "it stores no CallStackIds; its references to stacks are consistent",
    };
    writeln!(out, "  {ids}")?;
    sound.cautions.iter().try_for_each(|caution| writeln!(out, "  caution: {caution}"))
}
