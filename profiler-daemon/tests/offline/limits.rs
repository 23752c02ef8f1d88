//! Small inputs that would ask for much memory or time.

use std::fs::{self, File};
use std::io::Cursor;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;

use object::LittleEndian as LE;
use object::elf::{FileHeader64, PT_NOTE};
use object::read::elf::{FileHeader, ProgramHeader};
use profiler_capture::process::UnwindTable;
use profiler_profile::elf::ElfFile;
use profiler_profile::export::{indexed_profile, raw_profile};
use profiler_profile::file::reopen;
use profiler_profile::import::ProfileFile;
use profiler_profile::snapshot::{Context, Snapshot, View};

use crate::synthetic;

/// Reads a valid library after padding it with zeros to a terabyte and applying `change`.
fn altered(change: impl FnOnce(&File, &FileHeader64<LE>, &[u8])) -> anyhow::Result<ElfFile> {
    let folder = tempfile::tempdir().unwrap();
    let bytes = fs::read(memprofd::shim::PLAIN.store(folder.path()).unwrap()).unwrap();
    let file = tempfile::tempfile().unwrap();
    file.write_all_at(&bytes, 0).unwrap();
    file.set_len(1 << 40).unwrap();
    change(&file, FileHeader64::parse(&*bytes).unwrap(), &bytes);
    ElfFile::read(file)
}

#[test]
fn the_counts_in_an_elf_header_cannot_force_a_large_allocation() {
    let (e_phnum, e_shnum, sh_size) = (56, 60, 32);
    let sound = altered(|_, _, _| ()).unwrap();
    assert!(sound.eh_frame.is_some() && !sound.build_id.is_empty());

    let segments = altered(|file, _, _| file.write_all_at(&[0xfe, 0xff], e_phnum).unwrap());
    assert_eq!(segments.err().unwrap().to_string(), "it has over 256 segments");

    let sections = altered(|file, header, _| {
        file.write_all_at(&[0, 0], e_shnum).unwrap();
        file.write_all_at(&5000u64.to_le_bytes(), header.e_shoff(LE) + sh_size).unwrap();
    });
    let sections = sections.unwrap();
    assert!(sections.eh_frame.is_none() && sections.build_id == sound.build_id);
    assert!(sections.for_each_symbol(|_| ()).unwrap_err().to_string().contains("4096 sections"));

    let notes = altered(|file, header, bytes| {
        for (index, program) in (0..).zip(header.program_headers(LE, bytes).unwrap()) {
            let p_filesz = header.e_phoff(LE) + 56 * index + 32;
            if program.p_type(LE) == PT_NOTE {
                file.write_all_at(&(1u64 << 20).to_le_bytes(), p_filesz).unwrap();
            }
        }
    });
    assert!(notes.unwrap().build_id.is_empty());
}

#[test]
fn an_unwind_table_without_functions_is_not_kept() {
    let error_of = |table: &[u8]| {
        let mut elf = altered(|file, _, _| file.write_all_at(table, 1 << 30).unwrap()).unwrap();
        let section = elf.eh_frame.as_mut().unwrap();
        (section.file_offset, section.size) = (1 << 30, table.len() as u64);
        UnwindTable::read(&elf).err().unwrap().to_string()
    };
    let cie = [9, 0, 0, 0, 0, 0, 0, 0, 1, 0, 1, 0x78, 16];
    assert!(error_of(&cie.repeat(70_000)).contains("too many CIEs"));
    assert!(error_of(&[0; 4096]).contains("no function"));
}

#[test]
fn a_lease_on_a_file_is_not_waited_for() {
    const F_SETSIG: i32 = 10;
    let file = tempfile::tempfile().unwrap();
    // SAFETY: the calls take no pointers. The lease's signal is one that does nothing.
    let leased = unsafe {
        libc::fcntl(file.as_raw_fd(), F_SETSIG, libc::SIGURG)
            | libc::fcntl(file.as_raw_fd(), libc::F_SETLEASE, libc::F_WRLCK)
    };
    assert_eq!(leased, 0);
    assert_eq!(reopen(&file).unwrap_err().kind(), std::io::ErrorKind::WouldBlock);
}

#[test]
fn too_large_a_profile_is_refused_unread() {
    let file = tempfile::NamedTempFile::new().unwrap();
    synthetic::app(1).write_to(file.as_file()).unwrap();
    file.as_file().set_len(1 << 40).unwrap();
    assert!(
        format!("{:#}", ProfileFile::at(file.path()).unwrap_err()).contains("larger than 4 GiB")
    );
}

#[test]
fn a_long_name_cannot_be_repeated_without_end() {
    let mut snapshot = synthetic::app(1);
    snapshot.locations[0].frames = vec![synthetic::symbol(&"n".repeat(100_000))];
    let mut file = Cursor::new(Vec::new());
    snapshot.write_to(&mut file).unwrap();
    let mut file = file.into_inner();

    // A location of a million empty frames, each of which therefore has the first name.
    const LOCATION_TAG: u32 = 6;
    const FRAMES_TAG: u8 = 3;
    let mut record = Vec::new();
    prost::encoding::bytes::encode(
        LOCATION_TAG,
        &[FRAMES_TAG << 3 | 2, 0].repeat(1_000_000),
        &mut record,
    );
    prost::encode_length_delimiter(record.len(), &mut file).unwrap();
    file.extend(record);
    let checksum = blake3::hash(&file[44..]);
    file[12..44].copy_from_slice(checksum.as_bytes());
    assert!(Snapshot::read_from(&*file).unwrap_err().to_string().contains("repeat long names"));
}

#[test]
fn deep_inlining_in_deep_stacks_truncates_them_and_keeps_the_bytes() {
    let mut snapshot = synthetic::app(1);
    snapshot.locations[0].frames = vec![synthetic::frame("f", 2); 10_000];
    snapshot.contexts = vec![Context {
        stack: vec![0; 4000].into(),
        truncation: None,
        stats: synthetic::blocks(3, 10),
    }];
    let (profile, _) = indexed_profile(&View::new(&snapshot));
    let kept = profile.contexts().map(|it| (it.frames().len(), it.mib.total_size));
    assert_eq!(Vec::from_iter(kept), [(32_000_000, 30)]);
}

#[test]
fn a_raw_file_has_histograms_for_its_largest_contexts() {
    let mut snapshot = synthetic::app(1);
    snapshot.locations = (0..1100).map(|index| synthetic::at(0, 0x1000 + index, &[])).collect();
    let context = |index: u32| {
        let mut stats = synthetic::blocks(1 + u64::from(index < 1024), 64 << 10);
        stats.evidence.watch(64 << 10, 1_000_000, 1000);
        stats.histograms.add(0, 64 << 10, 1);
        Context { stack: [index].into(), truncation: None, stats }
    };
    snapshot.contexts = (0..1100).rev().map(context).collect();
    let profile = raw_profile(&View::new(&snapshot));
    assert_eq!(profile.contexts().len(), 1100);
    assert!(profile.contexts().all(|it| it.histogram.is_empty() == (it.mib.alloc_count == 1)));
}
