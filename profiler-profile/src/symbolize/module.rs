//! Symbolizes the locations of one module.

use anyhow::ensure;

use super::dwarf::DebugInfo;
use super::elf::Elf;
use super::search::Search;
use super::symbol_table::SymbolTables;
use super::{ModuleSource, WorkerOptions, flow};
use crate::snapshot::{Frame, Location, Module, Segment};

pub fn symbolize(
    module: &Module,
    source: Option<&ModuleSource>,
    options: &WorkerOptions,
    locations: &mut [Location],
) -> anyhow::Result<()> {
    let search = Search::new(module, source.and_then(|it| it.root.clone()), options)?;
    let own = match source {
        Some(source) => {
            let elf = Elf::map(source.file.clone())?;
            ensure!(elf.build_id().unwrap_or_default() == module.build_id, "it was overwritten");
            Some(search.mapped(elf))
        }
        None => search.recorded(),
    };
    let own_elf = own.as_ref().map(|found| &found.elf);
    let separate = match options.symbol_tables_only || own_elf.is_some_and(Elf::has_debug_info) {
        true => None,
        false => search.debug_file(own_elf),
    };
    let files = || separate.iter().chain(&own);
    let symbols = SymbolTables::open(files().map(|found| &found.elf));

    // If the DWARF is damaged, the symbol tables still give function names.
    let warn = |error: &anyhow::Error| log::warn!("cannot read its debug info: {error:#}");
    let described = files().find(|it| !options.symbol_tables_only && it.elf.has_debug_info());
    let debug_info = described.and_then(|it| DebugInfo::new(it, &search).inspect_err(warn).ok());

    for location in &mut *locations {
        let Some(address) = Segment::vaddr_of(&module.segments, location.offset) else { continue };
        let symbol = symbols.name_at(address);
        let described = debug_info.as_ref().and_then(|info| info.frames_at(address, symbol));
        let named = || symbol.map(|name| vec![Frame { function: name.to_owned(), source: None }]);
        location.frames = described.or_else(named).unwrap_or_default();
    }
    match (own_elf, &debug_info) {
        _ if options.names_only => {}
        (Some(own), _) => {
            let files =
                Vec::from_iter([own].into_iter().chain(separate.as_ref().map(|it| &it.elf)));
            flow::analyze(module, &files, &symbols, debug_info.as_ref(), locations);
        }
        (None, Some(debug_info)) => flow::analyze_without_code(module, debug_info, locations),
        (None, None) => {}
    }
    Ok(())
}
