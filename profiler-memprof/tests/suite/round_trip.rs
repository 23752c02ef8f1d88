//! Reading gives back what was written, for seeded profiles in every version.

use profiler_memprof::class::Thresholds;
use profiler_memprof::indexed::{self, Format, Header, Profile, Reader, Schema, Summary};
use profiler_memprof::{Field, hash, raw};

use crate::support::{by_frames, by_pcs, formats, indexed_file, random, raw_file};

const SEEDS: std::ops::Range<u64> = 0..200;

#[test]
fn raw_profiles_come_back() {
    for seed in SEEDS {
        let profile = random::raw_profile(seed);
        for version in raw::Version::ALL {
            let file = raw_file(&profile, version);
            let read = raw::read(&file).unwrap();
            let mut expected = by_pcs(&profile);
            if version == raw::Version::V3 {
                expected.values_mut().for_each(|(_, histogram)| histogram.clear());
            }
            assert_eq!(
                (by_pcs(&read), &read.segments),
                (expected, &profile.segments),
                "seed {seed}"
            );
            assert_eq!(file.len() % 8, 0);
        }
    }
}

#[test]
fn concatenated_raw_profiles_of_any_version_add_up() {
    for seed in SEEDS {
        let (first, mut second) = (random::raw_profile(seed), random::raw_profile(seed + 1));
        second.segments = first.segments.clone();
        let dumps =
            [(&first, raw::Version::V5), (&second, raw::Version::V3), (&first, raw::Version::V4)];
        let file = dumps.map(|(profile, version)| raw_file(profile, version)).concat();

        let mut expected = first.clone();
        second.contexts().for_each(|context| expected.add_context(context.pcs(), context.mib, &[]));
        first.contexts().for_each(|context| {
            expected.add_context(context.pcs(), context.mib, context.histogram)
        });
        assert_eq!(by_pcs(&raw::read(&file).unwrap()), by_pcs(&expected), "seed {seed}");
        assert!(
            raw::dumps(&file)
                .map(|dump| dump.unwrap().version)
                .eq(dumps.map(|(_, version)| version))
        );
    }
}

#[test]
fn indexed_profiles_come_back() {
    for seed in SEEDS {
        let profile = random::indexed_profile(seed);
        for format in formats() {
            let file = indexed_file(
                &profile,
                &Format { early_inline_depth: seed as usize % 5, ..format.clone() },
            );
            let read = indexed::read(&file).unwrap();
            assert_eq!(
                (by_frames(&read), &read.binary_ids),
                (by_frames(&profile), &profile.binary_ids),
                "seed {seed}"
            );

            let Format { container, version, schema, .. } = format;
            let summary = (version == indexed::Version::V4)
                .then(|| Summary::of(&profile, &Thresholds::default()));
            let header =
                Header { container, version, schema, summary, binary_ids: read.binary_ids };
            assert_eq!(Reader::new(&file).unwrap().header(), &header);
        }
    }
}

#[test]
fn fields_outside_the_schema_come_back_as_zero() {
    for seed in SEEDS {
        let mut rng = fastrand::Rng::with_seed(seed);
        let count = rng.usize(..6);
        let fields = rng.choose_multiple(Field::ALL.iter().copied(), count);
        let profile = random::indexed_profile(seed);
        let file =
            indexed_file(&profile, &Format { schema: Schema::of(&fields), ..Format::default() });

        let mut expected = by_frames(&profile);
        for mib in expected.values_mut() {
            let whole = std::mem::take(mib);
            fields.iter().for_each(|&field| mib.set(field, whole.get(field)));
        }
        assert_eq!(by_frames(&indexed::read(&file).unwrap()), expected, "seed {seed}");
        assert_eq!(Reader::new(&file).unwrap().header().schema.fields().count(), count);
    }
}

#[test]
fn the_order_of_contexts_does_not_change_an_indexed_file() {
    for seed in SEEDS {
        let profile = random::indexed_profile(seed);
        let mut reordered = Profile::default();
        reordered.binary_ids = profile.binary_ids.clone();
        by_frames(&profile)
            .into_iter()
            .for_each(|(frames, mib)| _ = reordered.add_context(frames, &mib));
        for format in formats() {
            assert_eq!(
                indexed_file(&profile, &format),
                indexed_file(&reordered, &format),
                "seed {seed}"
            );
        }
    }
}

#[test]
fn every_record_is_read_with_the_hash_of_its_stack() {
    for seed in SEEDS {
        let file = raw_file(&random::raw_profile(seed), raw::Version::V4);
        for record in raw::dumps(&file).flat_map(|dump| dump.unwrap().records) {
            let id = hash::call_stack_id_of_words(record.pcs());
            assert_eq!((record.call_stack_id, record.stored_id), (id, id));
        }
        for format in formats().take(3) {
            let file = indexed_file(&random::indexed_profile(seed), &format);
            let reader = Reader::new(&file).unwrap();
            for record in reader.records().map(Result::unwrap) {
                let calls = record.call_sites.iter().map(|site| site.stack);
                for stack in record.alloc_sites.iter().map(|site| site.stack).chain(calls) {
                    assert_eq!(
                        stack.call_stack_id,
                        crate::support::call_stack_id(reader.frames(&stack).unwrap())
                    );
                    assert_eq!(
                        stack.stored == stack.call_stack_id,
                        format.version == indexed::Version::V2
                    );
                }
            }
        }
    }
}
