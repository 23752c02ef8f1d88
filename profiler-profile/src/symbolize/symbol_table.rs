//! Function names from `.symtab` and `.dynsym`.

use blazesym::helper::ElfResolver;
use blazesym::symbolize::{FindSymOpts, Symbolize};

use super::elf::Elf;

/// The tables of a module's files, asked in order.
pub struct SymbolTables(Vec<ElfResolver>);

impl SymbolTables {
    pub fn open<'a>(files: impl Iterator<Item = &'a Elf>) -> Self {
        let open = |elf: &Elf| {
            ElfResolver::open(elf.path())
                .inspect_err(|error| log::warn!("cannot read a symbol table: {error:#}"))
                .ok()
        };
        Self(files.filter_map(open).collect())
    }

    /// The name of the symbol that covers `address`, without its `@VERSION`.
    pub fn name_at(&self, address: u64) -> Option<&str> {
        self.0.iter().find_map(|table| {
            let symbol = table.find_sym(address, &FindSymOpts::Basic).ok()?.ok()?;
            // blazesym stretches a symbol without a size up to the next one.
            let covers = address.checked_sub(symbol.addr)? < symbol.size? as u64;
            symbol.name.split('@').next().filter(|name| covers && !name.is_empty())
        })
    }
}
