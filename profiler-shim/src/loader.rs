//! Reads the dynamic loader's list of files, and their symbol tables.
//!
//! The shim cannot use `dlsym`, which allocates, changes `dlerror`, and misses the hidden symbol
//! versions that glibc's debugging allocator uses. It may also be intercepted by a sanitizer that
//! has not started yet.

use core::arch::asm;
use core::cell::Cell;
use core::iter::successors;
use core::mem::transmute;

const DT_HASH: usize = 4;
const DT_STRTAB: usize = 5;
const DT_SYMTAB: usize = 6;
const DT_GNU_HASH: usize = 0x6fff_fef5;
const DT_VERSYM: usize = 0x6fff_fff0;
const DT_VERDEF: usize = 0x6fff_fffc;
const STT_GNU_IFUNC: u8 = 10;
const PAGE_BYTES: usize = 4096;

/// The public part of `struct link_map`.
#[repr(C)]
pub struct File {
    bias: usize,
    pub name: Cell<*const u8>,
    dynamic: *const [usize; 2],
    next: Option<&'static File>,
}

/// The start of `struct r_debug`.
#[repr(C)]
struct Rendezvous {
    version: i32,
    first: Option<&'static File>,
}

/// `Elf64_Sym`.
#[repr(C)]
pub struct Symbol {
    name: u32,
    info: u8,
    other: u8,
    section: u16,
    value: usize,
    size: usize,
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
    let (glibc, musl): (*const Rendezvous, *const *const Rendezvous);
    // SAFETY: each is null, or the loader's variable of that type.
    let rendezvous = unsafe {
        asm!(
            ".weak _r_debug, _dl_debug_addr",
            "mov {}, [rip + _r_debug@GOTPCREL]",
            "mov {}, [rip + _dl_debug_addr@GOTPCREL]",
            out(reg) glibc,
            out(reg) musl,
            options(pure, readonly, nostack),
        );
        glibc.as_ref().or_else(|| musl.as_ref()?.as_ref())
    };
    successors(rendezvous.and_then(|it| it.first), |file| file.next)
}

impl File {
    pub fn is_the_shim(&self) -> bool {
        let own: *const [usize; 2];
        // SAFETY: it only computes an address.
        unsafe { asm!("lea {}, [rip + _DYNAMIC]", out(reg) own, options(pure, nomem, nostack)) };
        self.dynamic == own
    }

    pub fn version_of(&self, name: &str) -> Version {
        self.version_at(self.definition(name, None)?.0)
    }

    /// The address of the function that a reference to this name and version would get here.
    pub fn function(&self, name: &str, version: Version) -> Option<usize> {
        // SAFETY: it is an entry of the file's table.
        let symbol = unsafe { self.definition(name, version)?.1.read() };
        let address = self.bias.wrapping_add(symbol.value);
        if symbol.info & 0xf != STT_GNU_IFUNC {
            return Some(address);
        }
        // SAFETY: such a symbol is a function that returns the real one.
        Some(unsafe { transmute::<usize, extern "C" fn() -> usize>(address) }())
    }

    /// Hides one of the shim's own definitions from the loader's later lookups.
    pub fn withdraw(&self, name: &str) {
        const READ: usize = 1;
        const READ_WRITE: usize = 3;
        let Some((_, symbol)) = self.definition(name, None) else { return };
        // SAFETY: the shim is linked so that its symbol table is on pages of read-only data. The
        // loaders of glibc and musl both skip a symbol without a value.
        unsafe {
            let value = &raw mut (*symbol).value;
            if protect_page(value as usize, READ_WRITE) {
                value.write_volatile(0);
                protect_page(value as usize, READ);
            }
        }
    }

    fn table<T>(&self, tag: usize) -> Option<*mut T> {
        // SAFETY: the entries end with a tag of 0.
        let entries = (0..).map(|index| unsafe { self.dynamic.add(index).read() });
        let [_, address] = entries.take_while(|it| it[0] != 0).find(|it| it[0] == tag)?;
        // glibc adds the load bias if the section is writable, and musl never does.
        Some(if address < self.bias { address.wrapping_add(self.bias) } else { address } as *mut T)
    }

    fn version_at(&self, symbol: u32) -> Version {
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

    /// Returns the symbol together with its index.
    fn definition(&self, name: &str, version: Version) -> Option<(u32, *mut Symbol)> {
        if self.dynamic.is_null() {
            return None;
        }
        let (symbols, names) = (self.table::<Symbol>(DT_SYMTAB)?, self.table::<u8>(DT_STRTAB)?);
        // SAFETY: the index is from the file's own hash table, and its names end with a 0.
        let is_it = |index: u32| unsafe {
            let symbol = symbols.add(index as usize).read();
            let text = names.add(symbol.name as usize);
            let mut bytes = name.bytes().chain([0]).enumerate();
            symbol.section != 0
                && symbol.value != 0
                && bytes.all(|(at, byte)| text.add(at).read_volatile() == byte)
                && version.is_none_or(|wanted| self.version_at(index).is_none_or(|it| it == wanted))
        };
        // SAFETY: these are the tables that the loader itself uses.
        let index = unsafe {
            match self.table(DT_GNU_HASH) {
                Some(table) => search_gnu_hash(table, name, is_it),
                None => search_sysv_hash(self.table(DT_HASH)?, name, is_it),
            }
        }?;
        Some((index, symbols.wrapping_add(index as usize)))
    }
}

/// # Safety
/// `table` must be a whole `.gnu.hash`.
unsafe fn search_gnu_hash(table: *mut u32, name: &str, is_it: impl Fn(u32) -> bool) -> Option<u32> {
    // SAFETY: the caller's promise.
    let word = |index: u32| unsafe { table.add(index as usize).read() };
    let hash =
        name.bytes().fold(5381u32, |sum, byte| sum.wrapping_mul(33).wrapping_add(byte.into()));
    let (bucket_count, first_symbol, buckets) = (word(0), word(1), 4 + 2 * word(2));
    let first = Some(word(buckets + hash.checked_rem(bucket_count)?)).filter(|&it| it != 0);
    let is_last = |index| word(buckets + bucket_count + (index - first_symbol)) & 1 != 0;
    successors(first, |&index| (!is_last(index)).then_some(index + 1)).find(|&it| is_it(it))
}

/// # Safety
/// `table` must be a whole `.hash`.
unsafe fn search_sysv_hash(
    table: *mut u32,
    name: &str,
    is_it: impl Fn(u32) -> bool,
) -> Option<u32> {
    // SAFETY: the caller's promise.
    let word = |index: u32| unsafe { table.add(index as usize).read() };
    let hash = name.bytes().fold(0u32, |sum, byte| {
        let sum = (sum << 4).wrapping_add(byte.into());
        (sum ^ (sum >> 24 & 0xf0)) & 0x0fff_ffff
    });
    let first = word(2 + hash.checked_rem(word(0))?);
    let chain = successors(Some(first), |&index| Some(word(2 + word(0) + index)));
    chain.take_while(|&index| index != 0).find(|&it| is_it(it))
}

/// `mprotect`, without the C library.
unsafe fn protect_page(address: usize, protection: usize) -> bool {
    const MPROTECT: usize = 10;
    let result: usize;
    // SAFETY: the caller knows what is on the page.
    unsafe {
        asm!(
            "syscall",
            inout("rax") MPROTECT => result,
            in("rdi") address & !(PAGE_BYTES - 1),
            in("rsi") PAGE_BYTES,
            in("rdx") protection,
            out("rcx") _,
            out("r11") _,
            options(nostack),
        );
    }
    result == 0
}
