use std::process::Command;

use profiler_common::python::{Code, frame_word};

use super::lines::Lines;
use super::*;

/// Prints each code object of some large modules: its first line, its table, and each instruction's line.
const TABLES: &str = "
import argparse, json, types, typing, unicodedata, _pydecimal
def show(code):
    lines = [line for start, end, line in code.co_lines() for _ in range(start, end, 2)]
    print(json.dumps([code.co_firstlineno, list(code.co_linetable), lines]))
    [show(it) for it in code.co_consts if isinstance(it, types.CodeType)]
for module in argparse, typing, _pydecimal:
    show(compile(open(module.__file__).read(), '', 'exec'))
";

#[test]
fn every_instruction_has_the_line_that_python_gives_it() {
    let output = Command::new("/usr/bin/python3").args(["-c", TABLES]).output().unwrap();
    let mut compared = 0;
    for row in String::from_utf8(output.stdout).unwrap().lines() {
        let (first_line, table, truth): (u32, Vec<u8>, Vec<Option<u32>>) =
            serde_json::from_str(row).unwrap();
        let lines = Lines::decode(&table, first_line);
        for (instruction, line) in (0..).zip(&truth).filter_map(|(at, it)| Some((at, (*it)?))) {
            assert_eq!(lines.line_of(instruction), line, "{row}");
            compared += 1;
        }
        assert_eq!(lines.line_of(truth.len() as u32), 0);
    }
    assert!(compared > 50_000, "{compared}");
}

/// A function `f` in the file `é`, whose first instruction comes before line 7.
fn describe(frames: &mut PythonFrames, id: u64, pieces: &[usize]) {
    let parts: [&[u8]; 3] = [b"f", &[0xe9, 0], &[0x80, 0, 0xd9, 0, 0]];
    for &index in pieces {
        let offset = parts[..index].concat().len() as u32;
        let sizes = Code {
            name_bytes: 1,
            name_unit: 1,
            file_bytes: 2,
            file_unit: 2,
            table_bytes: 5,
            ..Code::default()
        };
        let code = Code { id, address: 64, first_line: 6, first_instruction: 1, offset, ..sizes };
        frames.codes.add_piece(&code, parts[index]);
    }
}

fn names(frames: &PythonFrames, space: &AddressSpace, stack: &[u32]) -> String {
    let mut locations = space.describe(Default::default()).1;
    frames.describe(&mut locations);
    let name = |at: &Location| match at
        .frames
        .first()
        .and_then(|it| Some((&it.function, it.source.as_ref()?)))
    {
        Some((function, source)) => format!("{function}@{}:{}", source.file, source.line),
        None => at.offset.to_string(),
    };
    Vec::from_iter(stack.iter().map(|&at| name(&locations[at as usize]))).join(" ")
}

#[test]
fn code_is_known_only_once_all_its_pieces_have_come_in_order() {
    let (mut frames, mut space) = (PythonFrames::default(), AddressSpace::new(0));
    let mut name_after = |pieces: &[usize]| {
        describe(&mut frames, 5, pieces);
        let location = frames.location(&mut space, frame_word(5, 0, 2).unwrap()).unwrap();
        names(&frames, &space, location.as_slice())
    };
    assert_eq!(name_after(&[0, 2]), "(unknown Python frames)@:0");
    assert_eq!(name_after(&[0, 1, 1, 2, 2]), "f@é:7");
}

#[test]
fn frames_go_outside_the_native_frame_that_holds_their_address_or_else_outside_all() {
    let (mut frames, mut space) = (PythonFrames::default(), AddressSpace::new(0));
    describe(&mut frames, 5, &[0, 1, 2]);
    let [not_begun, f] = [0, 2].map(|instruction| frame_word(5, 0, instruction).unwrap());
    let mut stack_of = |words: &[u64], id| {
        let mut stack = Vec::from_iter((1..=4).map(|it| space.location_in_no_file(it).unwrap()));
        frames.keep_stack(0, words);
        frames
            .interleave(
                &mut space,
                (id, StackCopy { base: 0, bytes: &[] }),
                [100, 200, 300, 400].into_iter(),
                &mut stack,
            )
            .unwrap();
        names(&frames, &space, &stack)
    };
    assert_eq!(stack_of(&[not_begun, f, 200, f, f, 399], 0), "1 2 f@é:7 3 f@é:7 f@é:7 4");
    assert_eq!(stack_of(&[f, 150, f, 50], 0), "1 f@é:7 2 3 4 f@é:7");
    // The buffer's last stack does not stand in for one that was lost.
    assert_eq!(stack_of(&[f, 150], 64), "1 2 3 4 (unknown Python frames)@:0");
}

#[test]
fn any_pieces_and_words_are_accepted() {
    let (mut frames, mut space) = (PythonFrames::default(), AddressSpace::new(0));
    let (mut random, mut named) = (fastrand::Rng::with_seed(19), 0);
    for id in 1..3000 {
        let (name_bytes, file_bytes, table_bytes) =
            (random.u16(..6), random.u16(..6), random.u32(..30));
        let (name_unit, file_unit, first_line) = (random.u8(..8), random.u8(..8), random.u32(..));
        let code = Code {
            id,
            first_line,
            name_bytes,
            file_bytes,
            name_unit,
            file_unit,
            table_bytes,
            ..Code::default()
        };
        let bytes =
            Vec::from_iter((0..code.total_bytes() + random.u64(..2)).map(|_| random.u8(..)));
        frames.codes.add_piece(&code, &bytes);
        frames.location(&mut space, frame_word(id, 0, random.u64(..40)).unwrap()).unwrap();
        named += usize::from(frames.codes.get(id).is_some());
    }
    assert!((1000..2000).contains(&named), "{named}");
}
