//! Split DWARF: the units that a module leaves to `.dwo` and `.dwp` files.

use std::cell::OnceCell;

use gimli::{Dwarf, DwarfPackage, SectionId, Unit, UnitRef};

use super::search::Search;
use super::sections::{self, Reader};

/// A unit, and the sections that it is in.
pub type SplitUnit = (Dwarf<Reader>, Unit<Reader>);

pub struct SplitUnits<'a> {
    search: &'a Search<'a>,
    packages: OnceCell<Vec<DwarfPackage<Reader>>>,
}

impl<'a> SplitUnits<'a> {
    pub fn new(search: &'a Search<'a>) -> Self {
        Self { search, packages: OnceCell::new() }
    }

    /// The unit that a skeleton stands for.
    pub fn load(&self, skeleton: UnitRef<Reader>) -> Option<SplitUnit> {
        let with_unit = |dwarf: Dwarf<Reader>| {
            let mut unit = dwarf.unit(dwarf.units().next().ok()??).ok()?;
            unit.copy_relocated_attributes(&skeleton);
            (unit.dwo_id == skeleton.dwo_id).then_some((dwarf, unit))
        };
        self.packaged(skeleton).and_then(with_unit).or_else(|| {
            let name = skeleton.attr_string(skeleton.dwo_name().ok()??).ok()?;
            let folder = skeleton.comp_dir.as_deref().unwrap_or_default();
            self.search.split_files(folder, &name).find_map(|found| {
                let mut dwarf = sections::load(&found.elf, SectionId::dwo_name).ok()?;
                dwarf.make_dwo(skeleton.dwarf);
                with_unit(dwarf)
            })
        })
    }

    fn packaged(&self, skeleton: UnitRef<Reader>) -> Option<Dwarf<Reader>> {
        let packages = self.packages.get_or_init(|| {
            self.search.packages().filter_map(|it| sections::load_package(&it.elf).ok()).collect()
        });
        packages
            .iter()
            .find_map(|package| package.find_cu(skeleton.dwo_id?, skeleton.dwarf).ok()?)
    }
}
