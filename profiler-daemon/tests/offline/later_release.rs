//! Snapshots from a later release, with causes and kinds that this release does not know.

use profiler_profile::snapshot::{Class, Ending, Safeguard, Snapshot, Source, Truncation};
use prost::encoding::{bytes, uint64};
use serde_json::{Value, json};

use crate::profile_dir::{ProfileDir, assert_has};
use crate::synthetic;

const CAPTURE: u32 = 2;
const LOSSES: u32 = 3;
const LOCATION: u32 = 6;
const CONTEXT: u32 = 7;

fn number(tag: u32, value: u64) -> Vec<u8> {
    let mut field = Vec::new();
    uint64::encode(tag, &value, &mut field);
    field
}

fn message(tag: u32, fields: &[Vec<u8>]) -> Vec<u8> {
    let mut field = Vec::new();
    bytes::encode(tag, &fields.concat(), &mut field);
    field
}

/// Stores an exact snapshot with four locations and no contexts, followed by `records`.
///
/// A second capture or losses record replaces the first.
fn stored_with(records: &[Vec<u8>]) -> ProfileDir {
    let dir = ProfileDir::of(&[("later", &Snapshot { contexts: vec![], ..synthetic::app(41) })]);
    let mut file = dir.0.read("later.snapshot");
    for record in records {
        prost::encode_length_delimiter(record.len(), &mut file).unwrap();
        file.extend(record);
    }
    let checksum = blake3::hash(&file[44..]);
    file[12..44].copy_from_slice(checksum.as_bytes());
    dir.0.write("later.snapshot", &file);
    dir
}

/// Checks the reported process as it was stored, and again after each command that rewrites it.
fn check_with_rewrites(dir: &ProfileDir, check: impl Fn(&Value)) {
    let process = |file| dir.json(&format!("report {file}"))["processes"][0].clone();
    check(&process("later.snapshot"));
    dir.0.store("exact.snapshot", &synthetic::process(7));
    dir.text("merge exact.snapshot later.snapshot -o sum.snapshot");
    check(&process("sum.snapshot"));
    dir.text("symbolize later.snapshot");
    check(&process("later.snapshot"));
}

#[test]
fn an_unknown_loss_cause_is_counted_and_is_not_exact() {
    let causes = [number(2, 1), number(70, 20), number(71, 300), message(72, &[number(1, 9)])];
    let dir = stored_with(&[message(LOSSES, &causes)]);
    check_with_rewrites(&dir, |process| {
        assert_eq!([&process["exact"], &process["basis"]], [&json!(false), &json!("lower_bound")]);
        assert_eq!([&process["lost_events"], &process["losses"]["unknown"]], [322, 321]);
    });
    assert_has(&dir.text("report later.snapshot"), &["NOT EXACT", "frees 1, unknown 321)"]);

    let dir = stored_with(&[message(LOSSES, &[number(70, 1)])]);
    check_with_rewrites(&dir, |process| assert_eq!(process["exact"], false));

    let exact = &stored_with(&[]).json("report later.snapshot")["processes"][0];
    assert!(exact["exact"] == true && exact["losses"].get("unknown").is_none());
}

#[test]
fn an_unknown_truncation_is_still_a_truncated_stack() {
    let context = |code| message(CONTEXT, &[number(1, 2), number(2, code), number(3, 5)]);
    let dir = stored_with(&[context(60), context(61)]);
    check_with_rewrites(&dir, |process| {
        assert_eq!(process["contexts"][0]["cut"], "unknown");
        assert_eq!(process["cuts"], json!({"unknown": 10}));
    });
    assert_has(&dir.text("report later.snapshot"), &["the stack is cut: unknown"]);
}

#[test]
fn an_unknown_ending_source_and_safeguard_are_reported_as_unknown() {
    for source in [40, u64::MAX] {
        let (ending, coverage) = (number(4, 40), message(10, &[number(5, source)]));
        let safeguard = message(15, &[b"later".to_vec()]);
        let dir = stored_with(&[message(CAPTURE, &[ending, coverage, safeguard])]);
        check_with_rewrites(&dir, |process| {
            assert_eq!([&process["source"], &process["safeguards"][0]["kind"]], ["unknown"; 2]);
            assert_ne!(process["ending"], "exited");
        });
        assert_eq!(dir.json("report later.snapshot")["processes"][0]["ending"], "unknown");
    }
}

#[test]
fn an_unknown_kind_of_location_is_an_unnamed_frame_in_its_place() {
    // As native code, this would be a named frame in a module that does not exist.
    let location = [number(1, 99), number(2, 0x1200), message(3, &[number(1, 0)]), number(4, 7)];
    let context = [number(1, 4), number(1, 2), number(3, 1)];
    let unknown_record = message(90, &[number(1, 1)]);
    let records = [message(LOCATION, &location), unknown_record, message(CONTEXT, &context)];
    check_with_rewrites(&stored_with(&records), |process| {
        let frames = &process["contexts"][0]["frames"];
        assert_eq!([frames[0].get("function"), frames[0].get("module")], [Some(&Value::Null); 2]);
        assert_eq!(frames[1]["function"], "main");
    });
}

/// The names are derived from the variants, so renaming a variant would change them.
#[test]
fn released_numbers_and_names_stay() {
    let endings = [0, 1, 2, 3].map(|code| Ending::from_repr(code).unwrap().name());
    assert_eq!(endings.join(" "), "running detached exited execed");
    assert_eq!([Class::Cold, Class::NotCold].map(Class::name), ["cold", "not_cold"]);
    let sources = [0, 1, 2].map(|code| Source::try_from(code).unwrap().name());
    assert_eq!(sources.join(" "), "allocator shim usdt");
    assert_eq!(
        [0, 1, 2, 3, 4, 5].map(|code| Truncation::from_repr(code).unwrap().name()).join(" "),
        "stack_too_large too_many_frames no_unwind_info unknown_code ring_full too_many_contexts"
    );
    let safeguards = "copies_code code_moved shadow_stack translator plugin unsafe_markers \
                      records_stacks sanitizer leak_checker debugger";
    for name in safeguards.split(' ') {
        assert_eq!(Safeguard::from_name(name).map(Safeguard::name), Some(name));
    }
}
