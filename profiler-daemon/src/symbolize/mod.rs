//! Gives names and source positions to a snapshot's locations.

mod debug_file;
mod declaration;
mod demangle;
mod dwarf;
mod elf;
mod symbol_table;

use std::fs::File;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

pub use demangle::demangle;
use dwarf::{DebugInfo, DebugSections};
use elf::Elf;
use symbol_table::SymbolTables;

use crate::snapshot::{Frame, Location, Module, Segment, Snapshot};

/// Where the contents of a [`Module`] are read from.
#[derive(Clone, Debug)]
pub struct ModuleSource {
    /// The ELF file as it was mapped. It may have been deleted since.
    pub file: Arc<File>,
    /// The target's root directory, in which debug files are looked for. `None` stands for ours.
    pub root: Option<Arc<File>>,
}

/// Fills in [`Location::frames`], given a source for each of the snapshot's modules.
///
/// A file that cannot be read costs its own names and nothing else.
pub fn symbolize(snapshot: &mut Snapshot, sources: &[ModuleSource]) {
    let mut locations_by_module: Vec<Vec<_>> = snapshot.modules.iter().map(|_| vec![]).collect();
    for location in &mut snapshot.locations {
        if let Some(module) = location.module {
            locations_by_module[module as usize].push(location);
        }
    }
    for ((module, source), locations) in
        snapshot.modules.iter().zip(sources).zip(locations_by_module)
    {
        if locations.is_empty() {
            continue;
        }
        // The parsers read files that anyone may have made.
        let outcome =
            catch_unwind(AssertUnwindSafe(|| symbolize_module(module, source, locations)))
                .unwrap_or_else(|_| Err(anyhow::anyhow!("its parser panicked")));
        if let Err(error) = outcome {
            log::warn!("cannot symbolize {:?}: {error:#}", module.path);
        }
    }
}

fn symbolize_module(
    module: &Module,
    source: &ModuleSource,
    locations: Vec<&mut Location>,
) -> anyhow::Result<()> {
    let elf = Elf::map(source.file.clone())?;
    let separate = match elf.has_debug_info() {
        true => None,
        false => debug_file::find(module, &elf, source.root.as_deref()),
    };
    let symbols = SymbolTables::open(separate.iter().chain([&elf]));

    // Symbol tables still name the functions of a file whose DWARF is damaged.
    let warn = |error: &anyhow::Error| {
        log::warn!("cannot read the debug info of {:?}: {error:#}", module.path);
    };
    let sections = DebugSections::load(separate.as_ref().unwrap_or(&elf)).inspect_err(warn).ok();
    let mut debug_info = sections.as_ref().and_then(|it| DebugInfo::new(it).inspect_err(warn).ok());

    for location in locations {
        let Some(address) = Segment::vaddr_of(&module.segments, location.offset) else { continue };
        let symbol = symbols.name_at(address);
        let described = debug_info.as_mut().and_then(|info| info.frames_at(address, symbol));
        let named = || symbol.map(|name| vec![Frame { function: name.to_owned(), source: None }]);
        location.frames = described.or_else(named).unwrap_or_default();
    }
    Ok(())
}
