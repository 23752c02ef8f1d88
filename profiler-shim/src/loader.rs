//! Reads the dynamic loader's list of files, and their symbols and relocations.
//!
//! The shim cannot use `dlsym`, which allocates, changes `dlerror`, and misses the hidden symbol
//! versions that glibc's debugging allocator uses. It may also be intercepted by a sanitizer that
//! has not started yet.

use core::arch::asm;
use core::cell::Cell;
use core::ffi::CStr;
use core::iter::successors;
use core::mem::transmute;
use core::ops::Range;
use core::slice;
use core::sync::atomic::AtomicI32;
use core::sync::atomic::Ordering::Relaxed;

use crate::shared::specs::Name;
use crate::writer::Writer;
use crate::{inserted, sys};

const DT_PLTRELSZ: usize = 2;
const DT_HASH: usize = 4;
const DT_STRTAB: usize = 5;
const DT_SYMTAB: usize = 6;
const DT_RELA: usize = 7;
const DT_RELASZ: usize = 8;
const DT_JMPREL: usize = 23;
const DT_GNU_HASH: usize = 0x6fff_fef5;
const DT_VERSYM: usize = 0x6fff_fff0;
const DT_RELACOUNT: usize = 0x6fff_fff9;
const DT_VERDEF: usize = 0x6fff_fffc;
const STT_OBJECT: u8 = 1;
const STT_FUNC: u8 = 2;
const STT_TLS: u8 = 6;
const STT_GNU_IFUNC: u8 = 10;

/// The public part of `struct link_map`.
#[repr(C)]
pub struct File {
    pub bias: usize,
    pub name: Cell<*const u8>,
    pub dynamic: *const [usize; 2],
    next: Option<&'static File>,
}

/// The start of `struct r_debug`.
#[repr(C)]
struct Rendezvous {
    version: i32,
    first: Option<&'static File>,
    breakpoint: usize,
    /// 0 while the list is consistent.
    state: AtomicI32,
}

/// `Elf64_Sym`.
#[repr(C)]
struct Symbol {
    name: u32,
    info: u8,
    other: u8,
    section: u16,
    value: usize,
    size: usize,
}

/// An index into a file's symbol table.
#[derive(Clone, Copy)]
pub struct SymbolIndex(u32);

/// `Elf64_Rela`.
#[repr(C)]
pub struct Relocation {
    vaddr: usize,
    pub kind: u32,
    symbol: u32,
    addend: isize,
}

/// `Elf64_Verdef`.
#[repr(C)]
struct VersionDefinition {
    format: u16,
    flags: u16,
    index: u16,
    name_count: u16,
    hash: u32,
    names: u32,
    next: u32,
}

/// The hash of a version's name. `None` matches every version.
pub type Version = Option<u32>;

/// Returns the loaded files. Until one is loaded by `dlopen`, this is the loader's search order.
pub fn files() -> impl Iterator<Item = &'static File> + Clone {
    successors(rendezvous().0.and_then(|it| it.first), |file| file.next)
}

/// The files that are never unloaded. The preloaded shim may ask only at the program's start.
pub fn files_of_start() -> impl Iterator<Item = &'static File> {
    files().take(if inserted::IS_BUILT { inserted::files_of_start() } else { usize::MAX })
}

pub fn is_list_consistent() -> bool {
    rendezvous().0.is_some_and(|it| it.state.load(Relaxed) == 0)
}

/// As [`files`], while other threads may unload some. An entry may then hold anything.
pub fn readable_files() -> impl Iterator<Item = &'static File> {
    let is_readable = |file: &*const File| {
        let last_word = (*file as usize).wrapping_add(size_of::<File>() - 8);
        file.is_aligned() && sys::is_readable(*file as usize) && sys::is_readable(last_word)
    };
    successors(files().next(), move |file| {
        // SAFETY: the entry can be read, and so can the next one if it is given.
        unsafe {
            Some((&raw const file.next).cast::<*const File>().read_volatile())
                .filter(is_readable)?
                .as_ref()
        }
    })
}

/// Tells once that the loader, which had been seen at work, is done.
#[inline(always)]
pub fn has_finished_loading() -> bool {
    static SEEN: AtomicI32 = AtomicI32::new(0);
    let state = rendezvous().0.map_or(0, |it| it.state.load(Relaxed));
    state != SEEN.load(Relaxed) && SEEN.swap(state, Relaxed) != 0 && state == 0
}

pub fn is_glibc() -> bool {
    rendezvous().1
}

/// The addresses of the shim's code.
#[inline(always)]
pub fn own_code() -> Range<usize> {
    let (start, end);
    // SAFETY: it only computes addresses.
    unsafe {
        asm!(
            ".hidden __ehdr_start, _etext",
            "lea {}, [rip + __ehdr_start]",
            "lea {}, [rip + _etext]",
            out(reg) start,
            out(reg) end,
            options(pure, nomem, nostack, preserves_flags),
        );
    }
    start..end
}

/// Also tells whether it is glibc's.
#[inline(always)]
fn rendezvous() -> (Option<&'static Rendezvous>, bool) {
    let (glibc, musl): (*const Rendezvous, *const *const Rendezvous);
    // SAFETY: each is null, or the loader's variable of that type.
    unsafe {
        asm!(
            ".weak _r_debug, _dl_debug_addr",
            "mov {}, [rip + _r_debug@GOTPCREL]",
            "mov {}, [rip + _dl_debug_addr@GOTPCREL]",
            out(reg) glibc,
            out(reg) musl,
            options(pure, readonly, nostack),
        );
        (glibc.as_ref().or_else(|| musl.as_ref()?.as_ref()), !glibc.is_null())
    }
}

impl File {
    pub fn is_the_shim(&self) -> bool {
        let own: *const [usize; 2];
        // SAFETY: it only computes an address.
        unsafe { asm!("lea {}, [rip + _DYNAMIC]", out(reg) own, options(pure, nomem, nostack)) };
        self.dynamic == own
    }

    pub fn path(&self) -> &[u8] {
        let name = Some(self.name.get()).filter(|it| !it.is_null());
        // SAFETY: the loader keeps a string there.
        name.map_or(&[], |it| unsafe { CStr::from_ptr(it.cast()).to_bytes() })
    }

    /// The last part of its path.
    pub fn name(&self) -> &[u8] {
        self.path().rsplit(|&byte| byte == b'/').next().unwrap_or_default()
    }

    pub fn is_the_executable(&self) -> bool {
        files().next().is_some_and(|first| core::ptr::eq(first, self))
    }

    pub fn defines(&self, name: Name) -> bool {
        self.definitions(name).next().is_some()
    }

    pub fn version_of(&self, name: &str) -> Version {
        self.version_at(self.definitions(&[name]).next()?)
    }

    /// The address of the function that a reference to this name and version would get here.
    pub fn function(&self, name: &str, version: Version) -> Option<usize> {
        let has_version = |&symbol: &SymbolIndex| {
            version.is_none_or(|wanted| self.version_at(symbol).is_none_or(|it| it == wanted))
        };
        self.function_of(self.definitions(&[name]).find(has_version)?)
    }

    pub fn function_of(&self, symbol: SymbolIndex) -> Option<usize> {
        let address = self.address_of(symbol)?;
        match self.symbol(symbol).info & 0xf {
            STT_OBJECT | STT_TLS => None,
            STT_GNU_IFUNC => {
                // SAFETY: such a symbol is a function that returns the real one.
                Some(unsafe { transmute::<usize, extern "C" fn() -> usize>(address) }())
            }
            _ => Some(address),
        }
    }

    /// `None` unless this file defines it. The loaders of glibc and musl both skip a symbol without
    /// a value.
    pub fn address_of(&self, symbol: SymbolIndex) -> Option<usize> {
        let Symbol { section, value, .. } = self.symbol(symbol);
        (section != 0 && value != 0).then(|| self.bias.wrapping_add(value))
    }

    pub fn size_of(&self, symbol: SymbolIndex) -> usize {
        self.symbol(symbol).size
    }

    /// Empty unless it is ASCII, as the names of the wrapped functions are.
    pub fn name_of(&self, symbol: SymbolIndex) -> &str {
        let Some(names) = self.table::<u8>(DT_STRTAB) else { return "" };
        // SAFETY: the table's names end with a 0, and ASCII is UTF-8.
        unsafe {
            let start = names.add(self.symbol(symbol).name as usize);
            let name = CStr::from_ptr(start.cast()).to_bytes();
            if name.is_ascii() { str::from_utf8_unchecked(name) } else { "" }
        }
    }

    /// Hides one of the shim's own definitions from the loader's later lookups.
    pub fn withdraw(&self, name: &str, writer: &mut Writer) {
        for symbol in self.definitions(&[name]) {
            // SAFETY: it is an entry of the table, and lookups go on to the next file.
            unsafe { writer.write(&raw mut (*self.entry(symbol)).value, 0) };
        }
    }

    /// Makes the loader's later lookups of a function give `address`. Tells whether it could.
    ///
    /// # Safety
    /// A function that does the same must be there.
    pub unsafe fn redirect(
        &self,
        symbol: SymbolIndex,
        address: usize,
        writer: &mut Writer,
    ) -> bool {
        let (entry, info) = (self.entry(symbol), self.symbol(symbol).info);
        // SAFETY: the caller's promise. The new function is no resolver, even if the old one was.
        unsafe {
            writer.write(&raw mut (*entry).value, address.wrapping_sub(self.bias))
                && writer.write(&raw mut (*entry).info, info & 0xf0 | STT_FUNC)
        }
    }

    /// The relocations that name a symbol.
    pub fn relocations(&self) -> impl Iterator<Item = &Relocation> {
        let list = |table, size| match self.table::<Relocation>(table).zip(self.value(size)) {
            // SAFETY: the loader has read the same table.
            Some((first, size)) => unsafe {
                slice::from_raw_parts(first, size / size_of::<Relocation>())
            },
            None => &[],
        };
        // The linker puts that many relative ones first.
        let data = list(DT_RELA, DT_RELASZ).iter().skip(self.value(DT_RELACOUNT).unwrap_or(0));
        data.chain(list(DT_JMPREL, DT_PLTRELSZ)).filter(|it| it.symbol != 0)
    }

    pub fn symbol_of(&self, relocation: &Relocation) -> SymbolIndex {
        SymbolIndex(relocation.symbol)
    }

    pub fn place_of(&self, relocation: &Relocation) -> *mut usize {
        self.bias.wrapping_add(relocation.vaddr) as *mut usize
    }

    pub fn symbols(&self) -> Option<*mut ()> {
        self.table(DT_SYMTAB)
    }

    fn entry(&self, symbol: SymbolIndex) -> *mut Symbol {
        self.symbols().unwrap_or_default().cast::<Symbol>().wrapping_add(symbol.0 as usize)
    }

    fn symbol(&self, symbol: SymbolIndex) -> Symbol {
        // SAFETY: an index comes from the file's own hash table or relocations.
        unsafe { self.entry(symbol).read() }
    }

    fn value(&self, tag: usize) -> Option<usize> {
        if self.dynamic.is_null() {
            return None;
        }
        // SAFETY: the entries end with a tag of 0.
        let entries = (0..).map(|index| unsafe { self.dynamic.add(index).read() });
        entries.take_while(|it| it[0] != 0).find(|it| it[0] == tag).map(|it| it[1])
    }

    fn table<T>(&self, tag: usize) -> Option<*mut T> {
        let address = self.value(tag)?;
        // glibc adds the load bias if the section is writable, and musl never does.
        Some(if address < self.bias { address.wrapping_add(self.bias) } else { address } as *mut T)
    }

    fn version_at(&self, SymbolIndex(symbol): SymbolIndex) -> Version {
        const HIDDEN: u16 = 0x8000;
        // SAFETY: the first table has an entry for each symbol, and the second is a linked list.
        unsafe {
            let index = self.table::<u16>(DT_VERSYM)?.add(symbol as usize).read() & !HIDDEN;
            // Index 1 means that the symbol has no version.
            let first = self.table::<VersionDefinition>(DT_VERDEF).filter(|_| index > 1);
            let next = |it: &*mut VersionDefinition| {
                ((**it).next != 0).then(|| it.byte_add((**it).next as usize))
            };
            successors(first, next).find(|&it| (*it).index == index).map(|it| (*it).hash)
        }
    }

    /// The symbols of this name that the file defines, in all their versions.
    pub fn definitions<'a>(&'a self, name: Name<'a>) -> impl Iterator<Item = SymbolIndex> + 'a {
        let bytes = || name.iter().flat_map(|part| part.bytes());
        let (names, gnu) = (self.table::<u8>(DT_STRTAB), self.table(DT_GNU_HASH));
        let sysv = if gnu.is_none() { self.table(DT_HASH) } else { None };
        // SAFETY: these are the tables that the loader itself uses, and their names end with a 0.
        unsafe {
            let gnu = gnu.map(|table| gnu_hash_chain(table, bytes())).into_iter().flatten();
            let sysv = sysv.map(|table| sysv_hash_chain(table, bytes())).into_iter().flatten();
            gnu.chain(sysv).map(SymbolIndex).filter(move |&symbol| {
                let Some(text) = names.map(|it| it.add(self.symbol(symbol).name as usize)) else {
                    return false;
                };
                bytes().chain([0]).enumerate().all(|(at, byte)| text.add(at).read() == byte)
                    && self.address_of(symbol).is_some()
            })
        }
    }
}

/// The indices of the symbols that may have this name.
///
/// # Safety
/// `table` must be a whole `.gnu.hash`.
unsafe fn gnu_hash_chain(
    table: *mut u32,
    name: impl Iterator<Item = u8>,
) -> impl Iterator<Item = u32> {
    // SAFETY: the caller's promise.
    let word = move |index: u32| unsafe { table.add(index as usize).read() };
    let hash = name.fold(5381u32, |sum, byte| sum.wrapping_mul(33).wrapping_add(byte.into()));
    let (bucket_count, first_symbol, buckets) = (word(0), word(1), 4 + 2 * word(2));
    let first = hash.checked_rem(bucket_count).map(|it| word(buckets + it)).filter(|&it| it != 0);
    // The lowest bit of a symbol's hash marks the end of its chain.
    let hash_of = move |index| word(buckets + bucket_count + (index - first_symbol));
    let chain = successors(first, move |&index| (hash_of(index) & 1 == 0).then_some(index + 1));
    chain.filter(move |&index| hash_of(index) | 1 == hash | 1)
}

/// # Safety
/// `table` must be a whole `.hash`.
unsafe fn sysv_hash_chain(
    table: *mut u32,
    name: impl Iterator<Item = u8>,
) -> impl Iterator<Item = u32> {
    // SAFETY: the caller's promise.
    let word = move |index: u32| unsafe { table.add(index as usize).read() };
    let hash = name.fold(0u32, |sum, byte| {
        let sum = (sum << 4).wrapping_add(byte.into());
        (sum ^ (sum >> 24 & 0xf0)) & 0x0fff_ffff
    });
    let first = hash.checked_rem(word(0)).map(|bucket| word(2 + bucket));
    successors(first, move |&index| Some(word(2 + word(0) + index))).take_while(|&index| index != 0)
}
