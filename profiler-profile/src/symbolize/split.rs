//! Split DWARF: the units that a module leaves to `.dwo` and `.dwp` files.

use std::cell::OnceCell;
use std::sync::Arc;

use addr2line::{LookupContinuation, LookupResult, SplitDwarfLoad};
use gimli::{Dwarf, DwarfPackage, SectionId};

use super::search::Search;
use super::sections::{self, Reader};

pub struct SplitUnits<'a> {
    search: &'a Search<'a>,
    packages: OnceCell<Vec<DwarfPackage<Reader>>>,
}

impl<'a> SplitUnits<'a> {
    pub fn new(search: &'a Search<'a>) -> Self {
        Self { search, packages: OnceCell::new() }
    }

    /// Runs a lookup to its end, loading the split units that it asks for.
    pub fn complete<L: LookupContinuation<Buf = Reader>>(
        &self,
        mut step: LookupResult<L>,
    ) -> L::Output {
        loop {
            step = match step {
                LookupResult::Output(output) => return output,
                LookupResult::Load { load, continuation } => {
                    let unit = self.packaged(&load).or_else(|| self.loose(&load));
                    continuation.resume(unit.map(Arc::new))
                }
            };
        }
    }

    fn packaged(&self, wanted: &SplitDwarfLoad<Reader>) -> Option<Dwarf<Reader>> {
        let packages = self.packages.get_or_init(|| {
            self.search.packages().filter_map(|it| sections::load_package(&it.elf).ok()).collect()
        });
        packages.iter().find_map(|package| package.find_cu(wanted.dwo_id, &wanted.parent).ok()?)
    }

    fn loose(&self, wanted: &SplitDwarfLoad<Reader>) -> Option<Dwarf<Reader>> {
        let folder = wanted.comp_dir.as_deref().unwrap_or_default();
        self.search.split_files(folder, wanted.path.as_ref()?).find_map(|found| {
            let mut dwarf = sections::load(&found.elf, SectionId::dwo_name).ok()?;
            dwarf.make_dwo(&wanted.parent);
            let unit = dwarf.unit(dwarf.units().next().ok()??).ok()?;
            (unit.dwo_id == Some(wanted.dwo_id)).then_some(dwarf)
        })
    }
}
