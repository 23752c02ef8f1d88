//! A binary's machine code, its functions, and the names of what they call.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::ops::Range;

use gimli::{
    BaseAddresses, CieOrFde, EhFrame, EndianSlice, FrameDescriptionEntry, LittleEndian,
    UnwindSection,
};
use object::{Object, ObjectSection, ObjectSymbol, ObjectSymbolTable, RelocationTarget};
use rustc_hash::FxHashMap;

use crate::arch::{self, Target};
use crate::snapshot::is_operator_new;

pub struct Code<'a> {
    /// The executable sections, by address.
    sections: BTreeMap<u64, &'a [u8]>,
    pub functions: BTreeMap<u64, Function<'a>>,
    pub is_stripped: bool,
    /// The symbols that the loader puts into the slots of the GOT.
    imports: FxHashMap<u64, Callee<'a>>,
    /// The sections of the PLT.
    stub_sections: Vec<Range<u64>>,
}

/// A function and all of its symbols.
#[derive(Default)]
pub struct Function<'a> {
    pub size: u64,
    pub names: Vec<Cow<'a, str>>,
}

#[derive(Clone, Copy, Default)]
pub struct Callee<'a> {
    pub name: Option<&'a str>,
    /// `None` unless this binary defines it.
    pub address: Option<u64>,
}

impl Function<'_> {
    fn name(&self) -> Option<&str> {
        let operator = self.names.iter().find(|name| is_operator_new(name));
        operator.or(self.names.first()).map(|name| &**name)
    }
}

impl<'a> Code<'a> {
    pub fn new(file: &object::File<'a>) -> Self {
        let text = file.sections().filter(|section| section.kind() == object::SectionKind::Text);
        let sections = text.filter_map(|it| Some((it.address(), it.data().ok()?))).collect();

        let mut functions = BTreeMap::<u64, Function>::new();
        for symbol in file.symbols().chain(file.dynamic_symbols()) {
            let is_code = symbol.kind() == object::SymbolKind::Text && symbol.is_definition();
            if let (true, Ok(name)) = (is_code, symbol.name()) {
                let function = functions.entry(symbol.address()).or_default();
                function.size = function.size.max(symbol.size());
                function.names.push(name.into());
            }
        }

        let import = |(slot, relocation): (u64, object::Relocation)| {
            let RelocationTarget::Symbol(index) = relocation.target() else { return None };
            let symbol = file.dynamic_symbol_table()?.symbol_by_index(index).ok()?;
            // A shared object calls the functions that it exports through the GOT too.
            let address = symbol.is_definition().then(|| symbol.address());
            Some((slot, Callee { name: Some(symbol.name().ok()?), address }))
        };
        let imports = file.dynamic_relocations().into_iter().flatten().filter_map(import).collect();
        let stubs = [".plt", ".plt.sec", ".plt.got"].iter().filter_map(|name| section(file, name));
        let stub_sections =
            stubs.map(|(at, code)| at..at.saturating_add(code.len() as u64)).collect();
        Self {
            sections,
            functions,
            is_stripped: file.symbol_table().is_none(),
            imports,
            stub_sections,
        }
    }

    pub fn sections(&self) -> impl Iterator<Item = (u64, &'a [u8])> {
        self.sections.iter().map(|(&address, &code)| (address, code))
    }

    pub fn import_slots(&self) -> impl Iterator<Item = u64> {
        self.imports.keys().copied()
    }

    /// The addresses at which an entry of the PLT may begin.
    pub fn stubs(&self) -> impl Iterator<Item = u64> {
        self.stub_sections.iter().flat_map(|it| it.clone().step_by(arch::STUB_ALIGNMENT))
    }

    pub fn is_in_stub(&self, address: u64) -> bool {
        self.stub_sections.iter().any(|it| it.contains(&address))
    }

    /// The ranges to disassemble: each function, and in a stripped binary what lies between too.
    pub fn pieces(&self) -> Vec<(u64, &'a [u8])> {
        if self.is_stripped {
            let mut starts = Vec::from_iter(self.sections.keys().chain(self.functions.keys()));
            starts.sort();
            starts.dedup();
            let ends = starts.iter().skip(1).copied().chain([&u64::MAX]);
            let pieces = starts.iter().zip(ends);
            return pieces.map(|(&&start, end)| (start, self.bytes(start, end - start))).collect();
        }
        let ends = self.functions.keys().skip(1).copied().chain([u64::MAX]);
        let pieces = self.functions.iter().zip(ends).map(|((&start, function), end)| {
            (start, self.bytes(start, function.size.min(end - start)))
        });
        pieces.collect()
    }

    /// The start and the name of the function that contains an address.
    pub fn function_at(&self, address: u64) -> Option<(u64, Option<&str>)> {
        let (&start, function) = self.functions.range(..=address).next_back()?;
        (address - start < function.size).then(|| (start, function.name()))
    }

    /// Up to `size` bytes of code at `address`.
    pub fn bytes(&self, address: u64, size: u64) -> &'a [u8] {
        let section = self.sections.range(..=address).next_back();
        let rest = section.and_then(|(start, code)| code.get((address - start) as usize..));
        rest.map_or(&[], |rest| &rest[..rest.len().min(size as usize)])
    }

    pub fn callee(&self, target: Target) -> Callee<'_> {
        let imported = |slot| self.imports.get(&slot).copied();
        let callee = match target {
            Target::Code(address) => {
                let name = self.functions.get(&address).map(Function::name);
                let defined = name.map(|name| Callee { name, address: Some(address) });
                let stub = || imported(arch::slot_of_stub(self.bytes(address, u64::MAX), address)?);
                // In a stripped binary, the first stub of the PLT looks like a function.
                let is_named = name.flatten().is_some() && !self.is_stripped;
                if is_named { defined } else { stub().or(defined) }
            }
            Target::Slot(slot) => imported(slot),
            Target::Unknown => None,
        };
        callee.unwrap_or_default()
    }
}

/// A section's address and contents.
pub fn section<'a>(file: &object::File<'a>, name: &str) -> Option<(u64, &'a [u8])> {
    let section = file.section_by_name(name)?;
    Some((section.address(), section.data().ok()?))
}

/// Visits each function in `.eh_frame`, which a stripped binary still has, up to any damage.
pub fn unwindable_functions<'a>(
    file: &object::File<'a>,
    mut visit: impl FnMut(FrameDescriptionEntry<EndianSlice<'a, LittleEndian>>),
) {
    let Some((address, data)) = section(file, ".eh_frame") else { return };
    let bases = BaseAddresses::default().set_eh_frame(address);
    let eh_frame = EhFrame::new(data, LittleEndian);
    let (mut entries, mut common) = (eh_frame.entries(&bases), FxHashMap::default());
    while let Ok(Some(entry)) = entries.next() {
        match entry {
            CieOrFde::Cie(entry) => drop(common.insert(entry.offset(), entry)),
            CieOrFde::Fde(partial) => {
                let missing = gimli::Error::NotCieId(0);
                let entry = partial.parse(|_, _, at| common.get(&at.0).cloned().ok_or(missing));
                entry.into_iter().for_each(&mut visit);
            }
        }
    }
}
