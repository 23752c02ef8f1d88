//! The daemon parses the symbols, code, notes and unwind tables of untrusted programs itself.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;

use profiler_capture::allocators::AllocatorRegistry;
use profiler_capture::process::MappedFile;

/// Returns how many probes it found.
fn examine(file: &std::path::Path) -> usize {
    let Ok(file) = MappedFile::read(File::open(file).unwrap()) else { return 0 };
    let points = AllocatorRegistry { avoids_return_probes: true, ..AllocatorRegistry::default() }
        .search(&file);
    points.sites.len() + points.usdt_probes.len()
}

#[test]
fn damage_anywhere_in_the_shim_costs_at_most_its_probes() {
    let folder = tempfile::tempdir().unwrap();
    let path = memprofd::shim::PLAIN.store(folder.path()).unwrap();
    let (whole, sound) = (fs::read(&path).unwrap(), examine(&path));
    assert!(sound > 20, "{sound}");

    let file = File::options().write(true).open(&path).unwrap();
    let (mut random, mut changed) = (fastrand::Rng::with_seed(8), 0);
    for _ in 0..1500 {
        file.write_all_at(&whole, 0).unwrap();
        for _ in 0..random.u32(1..40) {
            let word = [0, 1, u64::MAX, 1 << 63, 0xffff_fff0, random.u64(..), random.u64(..0x4000)]
                [random.usize(..7)];
            let bytes = &word.to_le_bytes()[..1 << random.u32(..4)];
            file.write_all_at(
                bytes,
                (random.usize(..whole.len()) / bytes.len() * bytes.len()) as u64,
            )
            .unwrap();
        }
        changed += u32::from(examine(&path) != sound);
    }
    assert!(changed > 100, "the damage reached nothing that is read");
}
