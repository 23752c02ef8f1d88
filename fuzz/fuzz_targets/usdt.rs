//! Any `.note.stapsdt` is read or refused, wherever the file's base and symbols are.
#![no_main]

use profiler_capture::allocators::read_usdt_notes;

libfuzzer_sys::fuzz_target!(|section: &[u8]| {
    let address_of = |name: &str| name.bytes().next().map(|first| u64::MAX / u64::from(first | 1));
    let [in_place, moved] = [None, Some(u64::MAX)]
        .map(|base| read_usdt_notes(section, base, address_of).map(|notes| notes.len()).ok());
    assert_eq!(in_place, moved);
});
