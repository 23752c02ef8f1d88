//! Puts the descriptions of code objects together from their pieces, and keeps them by id.

use std::sync::Arc;

use profiler_common::python::Code;
use rustc_hash::FxHashMap;

use super::lines::Lines;

/// Past this, the code that has been freed is forgotten, and then no more is taken.
const MAX_BYTES: usize = 64 << 20;
/// About what the tables take for each code object.
const ENTRY_BYTES: usize = 200;
/// Few threads describe code at the same moment, so further ones have been given up.
const MAX_UNFINISHED: usize = 64;

pub struct Function {
    pub name: Arc<str>,
    pub file: Arc<str>,
    pub first_line: u32,
    pub first_instruction: u32,
    pub lines: Lines,
    address: u64,
}

#[derive(Default)]
pub struct Codes {
    by_id: FxHashMap<u64, Function>,
    /// The id of the latest code at each address. Any other has been freed.
    latest: FxHashMap<u64, u64>,
    unfinished: Vec<(u64, Vec<u8>)>,
    bytes: usize,
}

impl Codes {
    pub fn get(&self, id: u64) -> Option<&Function> {
        self.by_id.get(&id)
    }

    /// Two threads may send the same pieces, in any interleaving.
    pub fn add_piece(&mut self, code: &Code, piece: &[u8]) {
        if self.by_id.contains_key(&code.id) {
            self.latest.entry(code.address).and_modify(|id| *id = code.id);
            return;
        }
        let position = self.unfinished.iter().position(|it| it.0 == code.id);
        let mut bytes = position.map_or(Vec::new(), |it| self.unfinished.remove(it).1);
        if bytes.len() == code.offset as usize && bytes.len() < MAX_BYTES / MAX_UNFINISHED {
            bytes.extend(piece);
        }
        if bytes.len() as u64 == code.total_bytes() {
            return self.add(code, &bytes);
        }
        self.unfinished.truncate(MAX_UNFINISHED - 1);
        self.unfinished.insert(0, (code.id, bytes));
    }

    fn add(&mut self, code: &Code, bytes: &[u8]) {
        // The second condition keeps a full table from being searched for each new code object.
        if self.bytes > MAX_BYTES && self.by_id.len() > self.latest.len() / 8 * 9 {
            self.by_id.retain(|id, it| self.latest.get(&it.address) == Some(id));
            self.bytes = self.by_id.values().map(Function::bytes).sum();
        }
        if self.bytes > MAX_BYTES {
            return;
        }
        let (name, rest) = bytes.split_at(code.name_bytes.into());
        let (file, table) = rest.split_at(code.file_bytes.into());
        let function = Function {
            name: text(name, code.name_unit),
            file: text(file, code.file_unit),
            first_line: code.first_line,
            first_instruction: code.first_instruction,
            lines: Lines::decode(table, code.first_line),
            address: code.address,
        };
        self.bytes += function.bytes();
        self.latest.insert(code.address, code.id);
        self.by_id.insert(code.id, function);
    }
}

impl Function {
    fn bytes(&self) -> usize {
        ENTRY_BYTES + self.name.len() + self.file.len() + self.lines.bytes()
    }
}

/// A string has one code point in each unit of 1, 2 or 4 bytes.
fn text(bytes: &[u8], unit: u8) -> Arc<str> {
    let point = |unit: &[u8]| unit.iter().rev().fold(0u32, |sum, &it| sum << 8 | u32::from(it));
    let characters = bytes.chunks(unit.max(1).into()).map(|it| char::from_u32(point(it)));
    String::from_iter(characters.map(|it| it.unwrap_or(char::REPLACEMENT_CHARACTER))).into()
}
