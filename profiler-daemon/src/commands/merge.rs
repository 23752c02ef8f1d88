//! `memprofd merge`

use std::fs::{self, File, Permissions};
use std::io::{self, Cursor, Write};
use std::num::NonZeroUsize;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use profiler_memprof::indexed::{self, Container, Limits, Schema, Version};
use profiler_memprof::{Field, raw};

use super::options::{ColdOptions, raw_version};
use crate::units;
use profiler_profile::export::{self, RAW_EXTENSION};
use profiler_profile::import::{self, BuildId, FileKind, ProfileFile, Reader};
use profiler_profile::merge::{self, Inputs};
use profiler_profile::snapshot;
use profiler_profile::terminal::wording::{bytes, number};

#[derive(clap::Args)]
pub struct Arguments {
    /// Snapshots, raw or indexed MemProf files, or directories, searched recursively
    #[arg(required = true, value_name = "PATH")]
    paths: Vec<PathBuf>,
    /// The file to write, or - for standard output
    #[arg(short, long, value_name = "FILE")]
    output: PathBuf,
    /// Take only each host's merged profile of this build, from copies of the daemon's `builds`
    #[arg(long, value_name = "ID|PROGRAM")]
    build_id: Option<BuildId>,
    /// The output format [default: by FILE's extension, or else profdata]
    #[arg(long, value_enum)]
    format: Option<Format>,
    #[command(flatten)]
    input: import::Options,
    /// The version of a raw file: 3 has no histograms, and 5 needs LLVM 22 [default: 4]
    #[arg(long, value_name = "N", value_parser = raw_version)]
    raw_version: Option<raw::Version>,
    #[command(flatten, next_help_heading = "For profdata and yaml")]
    indexed: IndexedOptions,
    #[command(flatten, next_help_heading = "Cold thresholds, overriding those of the recordings")]
    cold: ColdOptions,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Format {
    /// Indexed MemProf, for clang
    #[value(alias = "indexed")]
    Profdata,
    /// Everything that was measured, for reports and further merges
    Snapshot,
    /// Raw MemProf, for llvm-profdata
    #[value(alias = RAW_EXTENSION)]
    Raw,
    /// The text form of indexed MemProf
    #[value(alias = "yml")]
    Yaml,
}

#[derive(Default, PartialEq, clap::Args)]
struct IndexedOptions {
    /// Fold contexts that have more than N frames into shorter ones
    #[arg(long, value_name = "N")]
    max_depth: Option<NonZeroUsize>,
    /// Fold contexts that allocated less than SIZE into shorter ones
    #[arg(long, value_name = "SIZE", value_parser = units::size)]
    min_bytes: Option<u64>,
    /// The MemProf version: 2, 3 or 4; version 4 needs LLVM 21 [default: 3]
    #[arg(long, value_name = "N", value_parser = memprof_version)]
    memprof_version: Option<Version>,
    /// The container version: 12, 13 for LLVM 22 and later, or 14 for LLVM 23 [default: 12]
    #[arg(long, value_name = "N", value_parser = container)]
    container_version: Option<Container>,
    /// Store every field that the inputs have, and not only the four that clang reads
    #[arg(long, alias = "memprof-full-schema")]
    full_schema: bool,
    /// List a context under this many of its functions, for clang's early inlining [default: 8]
    #[arg(long, value_name = "N")]
    early_inline_depth: Option<usize>,
}

pub fn run(arguments: Arguments) -> Result<()> {
    let Arguments { output, raw_version, .. } = &arguments;
    let by_extension = || clap::ValueEnum::from_str(output.extension()?.to_str()?, true).ok();
    let format = arguments.format.or_else(by_extension).unwrap_or(Format::Profdata);
    ensure!(
        matches!(format, Format::Profdata | Format::Yaml)
            || arguments.indexed == IndexedOptions::default(),
        "--max-depth, --min-bytes and the options of indexed files need --format profdata or yaml"
    );
    ensure!(format == Format::Raw || raw_version.is_none(), "--raw-version needs --format raw");

    let write = |sources: Vec<ProfileFile>, skipped| {
        let inputs = Inputs {
            sources: &sources,
            reader: &mut Reader::new(&arguments.input)?,
            cold_rule: &|stored| arguments.cold.over(stored),
        };
        let contexts = match format {
            Format::Snapshot => write_snapshot(inputs, skipped, output)?,
            Format::Raw => write_raw(inputs, raw_version.unwrap_or_default(), output)?,
            Format::Profdata | Format::Yaml => arguments.indexed.write(inputs, format, output)?,
        };
        log::info!("{output:?}: profiles {}, contexts {}", count(sources.len()), count(contexts));
        Ok(())
    };
    let paths = match &arguments.build_id {
        Some(id) => &id.folders_under(&arguments.paths)?,
        None => &arguments.paths,
    };
    import::skipping_damaged(paths, &arguments.input, Some(output), write)?;
    Ok(())
}

fn write_snapshot(inputs: Inputs, skipped: usize, output: &Path) -> Result<usize> {
    let mut sum = merge::to_snapshot(inputs)?;
    sum.losses.skipped_files = sum.losses.skipped_files.saturating_add(skipped as u64);
    let mut file = Cursor::new(Vec::new());
    sum.write_to(&mut file)?;
    save(output, |out| out.write_all(file.get_ref()))?;
    Ok(snapshot::View::new(&sum).contexts.len())
}

fn write_raw(inputs: Inputs, version: raw::Version, output: &Path) -> Result<usize> {
    let sum = merge::to_raw(inputs)?;
    if sum.dropped() > 0 {
        log::warn!("contexts left out because no frame is in a file: {}", sum.dropped());
    }
    if version == raw::Version::V3 && sum.contexts().any(|it| !it.histogram.is_empty()) {
        log::warn!("the histograms are left out, since raw version 3 has none");
    }
    save(output, |out| raw::write(&sum, version, out))?;
    Ok(sum.contexts().len())
}

impl IndexedOptions {
    fn write(&self, inputs: Inputs, format: Format, output: &Path) -> Result<usize> {
        let keeps_fields =
            self.full_schema || inputs.sources.iter().all(|it| it.kind == FileKind::Indexed);
        let sum = merge::to_indexed(inputs, self.limits())?;
        let (profile, contexts) = (&sum.profile, sum.profile.contexts().len());
        if profile.dropped() > 0 {
            log::warn!(
                "contexts left out because no frame has debug info: {}, of {}",
                number(profile.dropped()),
                bytes(sum.dropped_bytes)
            );
        }
        if self.limits().is_some() {
            let derived = profile.contexts().filter(|context| context.is_derived()).count();
            let folded = sum.measured_contexts - (contexts - derived);
            log::info!("contexts that were folded: {}, into {}", count(folded), count(derived));
        }

        let default = indexed::Format::default();
        let layout = indexed::Format {
            container: self.container_version.unwrap_or_default(),
            version: self.memprof_version.unwrap_or_default(),
            schema: match keeps_fields {
                true if sum.fields == Field::ALL => Schema::full(),
                true => Schema::of(&sum.fields),
                false => default.schema,
            },
            early_inline_depth: self.early_inline_depth.unwrap_or(default.early_inline_depth),
        };
        save(output, |out| match format {
            Format::Yaml => indexed::write_yaml(profile, &layout, out),
            _ => indexed::write(profile, &layout, out),
        })?;
        Ok(contexts)
    }

    fn limits(&self) -> Option<Limits> {
        (self.max_depth.is_some() || self.min_bytes.is_some()).then(|| Limits {
            max_depth: self.max_depth.map_or(usize::MAX, NonZeroUsize::get),
            min_bytes: self.min_bytes.unwrap_or(0),
        })
    }
}

/// A regular file is replaced once all of the output is ready, so the output may be one of the inputs.
fn save(path: &Path, write: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> Result<()> {
    let attempt = || {
        if path == Path::new("-") {
            let mut out = super::standard_output();
            return write(&mut out).and_then(|()| out.flush());
        }
        // A device, a pipe, or a link to a file that has no path, as `/dev/stdout` can be.
        let leads_nowhere = path.is_symlink() && fs::canonicalize(path).is_err();
        if leads_nowhere || fs::metadata(path).is_ok_and(|it| !it.is_file()) {
            return write(&mut File::create(path)?);
        }
        let path = fs::canonicalize(path).or_else(|_| std::path::absolute(path))?;
        let mut builder = tempfile::Builder::new();
        let builder = builder.permissions(Permissions::from_mode(0o666));
        let mut temporary = match builder.tempfile_in(path.parent().unwrap_or(&path)) {
            // A file can be writable in a directory that is not.
            Err(error) if path.exists() && error.kind() != io::ErrorKind::StorageFull => {
                let mut bytes = Vec::new();
                return write(&mut bytes).and_then(|()| fs::write(&path, bytes));
            }
            temporary => temporary?,
        };
        write(temporary.as_file_mut())?;
        export::replace(temporary, &path)
    };
    attempt().with_context(|| format!("cannot write {path:?}"))
}

fn count(items: usize) -> String {
    number(items as u64)
}

fn memprof_version(text: &str) -> Result<Version, &'static str> {
    text.parse().ok().and_then(Version::from_repr).ok_or("it must be 2, 3 or 4")
}

fn container(text: &str) -> Result<Container, &'static str> {
    text.parse().ok().and_then(Container::from_repr).ok_or("it must be 12, 13 or 14")
}
