//! Names the locations of one module.

use anyhow::{Context, ensure};

use super::dwarf::{DebugInfo, DebugSections};
use super::elf::Elf;
use super::symbol_table::SymbolTables;
use super::{ModuleSource, WorkerOptions, debug_file};
use crate::snapshot::{Frame, Location, Module, Segment};

pub fn symbolize(
    module: &Module,
    source: Option<&ModuleSource>,
    options: &WorkerOptions,
    locations: Vec<&mut Location>,
) -> anyhow::Result<()> {
    let source = source.context("its file is gone")?;
    let elf = Elf::map(source.file.clone())?;
    ensure!(elf.build_id().unwrap_or_default() == module.build_id, "it has been overwritten");
    let separate = match elf.has_debug_info() || options.symbol_tables_only {
        true => None,
        false => debug_file::find(module, &elf, source.root.as_deref()),
    };
    let symbols = SymbolTables::open(separate.iter().chain([&elf]));

    // Symbol tables still name the functions of a file whose DWARF is damaged.
    let warn = |error: &anyhow::Error| log::warn!("cannot read its debug info: {error:#}");
    let described = Some(separate.as_ref().unwrap_or(&elf)).filter(|_| !options.symbol_tables_only);
    let sections = described.and_then(|it| DebugSections::load(it).inspect_err(warn).ok());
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
