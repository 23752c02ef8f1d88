//! Frames, with `llvm-symbolizer` as the oracle.

use std::fs;

use profiler_profile::snapshot::{Frame, Snapshot, SourcePosition};
use serde_json::Value;

use crate::programs::{self, BuildDir};
use crate::symbolizer::symbolize;

/// LLVM's frames for each address. Empty where it has no debug info.
fn llvm_frames(dir: &BuildDir, addresses: &[u64], from_gcc: bool) -> Vec<Vec<Frame>> {
    let list: Vec<_> = addresses.iter().map(|address| format!("{address:#x}")).collect();
    let options = "--verbose --no-demangle --output-style=JSON --obj=app";
    let output = dir.run(&format!("llvm-symbolizer-22 {options} {}", list.join(" ")));
    let frame = |frame: &Value| {
        let number = |name: &str| frame[name].as_u64().unwrap() as u32;
        let file = frame["FileName"].as_str().unwrap().to_owned();
        let (line, column, decl_line) = (number("Line"), number("Column"), number("StartLine"));
        // LLVM takes the real function's name from the symbol table, with a clone's suffix.
        let function = frame["FunctionName"].as_str().unwrap().split('.').next().unwrap().into();
        Frame {
            function,
            source: Some(SourcePosition {
                file,
                line,
                column,
                decl_line,
                from_gcc,
                is_python: false,
            }),
        }
    };
    let answers: Vec<Value> = serde_json::from_slice(&output.stdout).unwrap();
    answers.iter().map(|it| it["Symbol"].as_array().unwrap().iter().map(frame).collect()).collect()
}

/// Compares every byte of the fixture's own functions.
fn assert_frames_equal_llvms(compiler: &str) {
    let dir = BuildDir::new();
    dir.run(&format!("{compiler} -O2 -g app.cc library.cc -o app"));
    let app = dir.path("app");
    let own = programs::functions(&app).into_iter();
    let own = own.filter(|(name, _)| name.starts_with("_Z") || name == "main");
    let addresses: Vec<_> = own.flat_map(|(_, addresses)| addresses).collect();

    let mut ours = programs::frames_at(&programs::module(&app), programs::source(&app), &addresses);

    assert!(ours.iter().any(|frames| frames.len() > 3), "the fixture has deep inlining");
    for frame in ours.iter_mut().flatten() {
        frame.function.truncate(frame.function.find('.').unwrap_or(usize::MAX));
    }
    let theirs = llvm_frames(&dir, &addresses, compiler.starts_with("g++"));
    assert_eq!(ours.len(), theirs.len());
    for ((ours, theirs), address) in ours.iter().zip(&theirs).zip(addresses) {
        assert_eq!(ours, theirs, "{compiler} at {address:#x}");
    }
}

#[test]
fn frames_of_clang_builds_equal_llvms() {
    assert_frames_equal_llvms("clang++-22");
    assert_frames_equal_llvms("clang++-22 -gdwarf-4 -gz=zlib -no-pie");
}

#[test]
fn frames_of_gcc_builds_equal_llvms() {
    assert_frames_equal_llvms("g++");
}

#[test]
fn frames_of_lto_builds_equal_llvms() {
    assert_frames_equal_llvms("g++ -flto");
    assert_frames_equal_llvms("clang++-22 -flto -fuse-ld=lld -gz=zstd");
    assert_frames_equal_llvms("clang++-22 -flto=thin -fuse-ld=lld");
}

#[test]
fn without_dwarf_only_addresses_inside_a_sized_symbol_are_named() {
    let dir = BuildDir::new();
    dir.run("clang++-22 -O2 app.cc library.cc -o app");
    let app = dir.path("app");
    let functions = programs::functions(&app);
    let module = programs::module(&app);
    let text = module.segments[0];
    let addresses: Vec<_> = (text.vaddr..text.vaddr + text.size).collect();

    let found = programs::frames_at(&module, programs::source(&app), &addresses);

    for (address, frames) in addresses.iter().zip(found) {
        let covering = functions.iter().find(|(_, range)| range.contains(address));
        let expected = covering.map(|(name, _)| crate::synthetic::symbol(name));
        assert_eq!(frames, Vec::from_iter(expected), "at {address:#x}");
    }
}

#[test]
fn a_bad_file_costs_only_its_own_names() {
    let dir = BuildDir::new();
    dir.run("clang++-22 -O2 -g app.cc library.cc -o app");
    let whole = fs::read(dir.path("app")).unwrap();
    fs::write(dir.path("empty"), b"").unwrap();
    fs::write(dir.path("cut"), &whole[..whole.len() / 2]).unwrap();
    fs::write(dir.path("noise"), [0x5a; 999]).unwrap();
    dir.run("objcopy --update-section .debug_info=noise app bad-dwarf");
    let module = programs::module(&dir.path("app"));
    let main = programs::address_of(&dir.path("app"), "main");
    let sources =
        ["empty", "cut", "noise", "bad-dwarf", "app"].map(|it| programs::source(&dir.path(it)));
    let mut snapshot = Snapshot {
        modules: vec![module.clone(); sources.len()],
        locations: (0..sources.len())
            .map(|index| programs::location(index, &module, main))
            .collect(),
        ..Snapshot::default()
    };
    fs::remove_file(dir.path("app")).unwrap();

    symbolize(&mut snapshot, &sources);

    let found = snapshot.locations.iter().map(|location| {
        location.frames.first().map(|frame| (frame.function.as_str(), frame.source.is_some()))
    });
    assert_eq!(
        Vec::from_iter(found),
        [None, None, None, Some(("main", false)), Some(("main", true))]
    );
}
