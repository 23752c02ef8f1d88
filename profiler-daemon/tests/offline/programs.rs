//! Builds the fixtures, and makes snapshots of them without probes.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::{Command, Output};
use std::sync::Arc;

use object::{Object, ObjectSegment, ObjectSymbol, SegmentFlags};
use profiler_profile::snapshot::{Context, Frame, Location, Module, Segment, Snapshot};
use profiler_profile::symbolize::{ModuleSource, Symbolizer};
use tempfile::TempDir;

use crate::symbolizer::{self, settings, symbolize};
use crate::synthetic;

/// A temporary directory that holds a copy of the fixtures' sources.
pub struct BuildDir(TempDir);

impl BuildDir {
    pub fn new() -> Self {
        let folder = tempfile::tempdir().unwrap();
        let fixtures = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/offline/fixtures");
        for source in fs::read_dir(fixtures).unwrap().map(Result::unwrap) {
            fs::copy(source.path(), folder.path().join(source.file_name())).unwrap();
        }
        Self(folder)
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    /// Runs a command line, split at its spaces, which must succeed.
    pub fn run(&self, line: &str) -> Output {
        let mut words = line.split_whitespace();
        let tool = words.next().unwrap();
        succeed(Command::new(tool).args(words).current_dir(self.0.path()))
    }

    /// The symbolized snapshot of one run of `./app`, in which every block lived five minutes.
    pub fn profile(&self) -> Snapshot {
        self.run("gcc -O1 -shared -fPIC stack_logger.c -o stack_logger.so");
        let log = succeed(
            Command::new(self.path("app"))
                .env("LD_PRELOAD", self.path("stack_logger.so"))
                .env("LD_LIBRARY_PATH", self.0.path()),
        );
        let mut snapshot = synthetic::process(41);
        for line in String::from_utf8(log.stdout).unwrap().lines() {
            let (size, callers) = line.split_once(' ').unwrap();
            let stack = callers.split(' ').map(|caller| add_location(&mut snapshot, caller));
            let (stack, stats) = (stack.collect(), synthetic::blocks(1, size.parse().unwrap()));
            snapshot.contexts.push(Context { stack, truncation: None, stats });
        }
        let sources: Vec<_> = snapshot.modules.iter().map(|it| source(&it.path)).collect();
        symbolize(&mut snapshot, &sources);
        snapshot
    }
}

fn succeed(command: &mut Command) -> Output {
    let output = command.output().unwrap_or_else(|error| {
        panic!("this test needs {:?}, which cannot be run: {error}", command.get_program())
    });
    let stderr = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success(), "{command:?}: {}\n{stderr}", output.status);
    output
}

fn add_location(snapshot: &mut Snapshot, caller: &str) -> u32 {
    let (path, address) = caller.rsplit_once('@').unwrap();
    let known = snapshot.modules.iter().position(|module| module.path == Path::new(path));
    let index = known.unwrap_or_else(|| {
        snapshot.modules.push(module(path.as_ref()));
        snapshot.modules.len() - 1
    });
    let address = u64::from_str_radix(address, 16).unwrap();
    snapshot.locations.push(location(index, &snapshot.modules[index], address));
    snapshot.locations.len() as u32 - 1
}

pub fn location(index: usize, module: &Module, address: u64) -> Location {
    let text = module.segments[0];
    let offset = address - text.vaddr + text.file_offset;
    Location { module: Some(index as u32), offset, ..Location::default() }
}

pub fn module(path: &Path) -> Module {
    let bytes = fs::read(path).unwrap();
    let elf = object::File::parse(&*bytes).unwrap();
    let executable = elf.segments().filter(|segment| {
        matches!(segment.flags(), SegmentFlags::Elf { p_flags } if p_flags & object::elf::PF_X != 0)
    });
    Module {
        path: path.to_owned(),
        build_id: elf.build_id().unwrap().unwrap_or_default().to_vec(),
        is_main: path.ends_with("app"),
        segments: executable
            .map(|it| Segment {
                file_offset: it.file_range().0,
                vaddr: it.address(),
                size: it.size(),
            })
            .collect(),
    }
}

pub fn source(path: &Path) -> ModuleSource {
    ModuleSource { file: Arc::new(File::open(path).unwrap()), root: None }
}

/// The name and the addresses of each function in a file's symbol table.
pub fn functions(path: &Path) -> Vec<(String, std::ops::Range<u64>)> {
    let bytes = fs::read(path).unwrap();
    let elf = object::File::parse(&*bytes).unwrap();
    let code =
        elf.symbols().filter(|it| it.kind() == object::SymbolKind::Text && it.is_definition());
    code.map(|it| (it.name().unwrap().to_owned(), it.address()..it.address() + it.size())).collect()
}

pub fn address_of(path: &Path, function: &str) -> u64 {
    functions(path).into_iter().find(|(name, _)| name == function).expect(function).1.start
}

/// Symbolizes addresses of one module.
pub fn frames_at(module: &Module, source: ModuleSource, addresses: &[u64]) -> Vec<Vec<Frame>> {
    symbolizer::frames_at(&mut Symbolizer::with(settings()), module, source, addresses)
}
