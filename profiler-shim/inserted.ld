/* The layout of the inserted sampler: code, data and zeroed memory, each at its offset in the file.
   So a stub of a few instructions can map it. */
ENTRY(memprofd_enter)

PHDRS {
    code PT_LOAD FILEHDR PHDRS FLAGS(5);
    data PT_LOAD FLAGS(6);
    dynamic PT_DYNAMIC;
    note PT_NOTE;
    index PT_GNU_EH_FRAME;
}

SECTIONS {
    . = SIZEOF_HEADERS;
    .note.gnu.build-id : { *(.note.gnu.build-id) } :code :note
    .gnu.hash : { *(.gnu.hash) } :code
    .dynsym : { *(.dynsym) }
    .dynstr : { *(.dynstr) }
    .rela.dyn : { *(.rela.*) }
    .text : { *(.text .text.*) }
    _etext = .;
    .rodata : { *(.rodata .rodata.*) }
    .stapsdt.base : { *(.stapsdt.base) }
    .eh_frame_hdr : { *(.eh_frame_hdr) } :code :index
    .eh_frame : { KEEP(*(.eh_frame)) } :code

    . = ALIGN(4096);
    .dynamic : { *(.dynamic) } :data :dynamic
    .got : { *(.got .got.plt) } :data
    .data : { *(.data .data.*) }
    .probes : { *(.probes) }

    /* This is `DATA_BYTES`. */
    . = ADDR(.dynamic) + 16K;
    .bss : { *(.bss.memprofd_control) *(.bss .bss.*) }

    .note.stapsdt 0 : { KEEP(*(.note.stapsdt)) } :NONE
}
