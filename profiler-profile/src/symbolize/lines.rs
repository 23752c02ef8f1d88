//! One unit's line table, without the sequences of code that the linker discarded.

use std::ops::Range;
use std::path::PathBuf;

use gimli::{ColumnType, UnitRef};

use super::intervals::Intervals;
use super::sections::Reader;

/// A number that DWARF does not give is 0.
#[derive(Clone, Copy, Default)]
pub struct Position {
    /// An index for [`file_name`].
    pub file: Option<u64>,
    pub line: u32,
    pub column: u32,
}

/// The rows of one stretch of code, in the order of their addresses.
pub struct Sequence(Vec<(u64, Position)>);

/// `code` holds the file's executable sections.
pub fn sequences(
    unit: UnitRef<Reader>,
    code: &Intervals<()>,
) -> gimli::Result<Vec<(Range<u64>, Sequence)>> {
    let Some(program) = unit.line_program.clone() else { return Ok(vec![]) };
    let (mut program, mut sequences, mut rows) = (program.rows(), vec![], vec![]);
    while let Some((_, row)) = program.next_row()? {
        if !row.end_sequence() {
            let line = row.line().map_or(0, |it| it.get() as u32);
            let column = match row.column() {
                ColumnType::Column(column) if line > 0 => column.get() as u32,
                _ => 0,
            };
            rows.pop_if(|(address, _)| *address == row.address());
            rows.push((row.address(), Position { file: Some(row.file_index()), line, column }));
            continue;
        }
        if let Some(&(start, _)) = rows.first().filter(|it| code.first(it.0).is_some()) {
            sequences.push((start..row.address(), Sequence(rows.clone())));
        }
        rows.clear();
    }
    Ok(sequences)
}

impl Sequence {
    /// `address` must be in the sequence's range.
    pub fn position_at(&self, address: u64) -> Position {
        self.0[self.0.partition_point(|row| row.0 <= address) - 1].1
    }

    pub fn has_row_at(&self, address: u64) -> bool {
        self.0.binary_search_by_key(&address, |row| row.0).is_ok()
    }
}

pub fn file_name(unit: UnitRef<Reader>, index: u64) -> Option<String> {
    let header = unit.line_program.as_ref()?.header();
    let file = header.file(index).filter(|_| index > 0 || header.version() >= 5)?;
    // Directory 0 is the compilation directory. An absolute part replaces those before it.
    let folder = file.directory(header).filter(|_| file.directory_index() > 0);
    let parts = folder.into_iter().chain([file.path_name()]).map(|it| unit.attr_string(it).ok());
    let parts = unit.comp_dir.clone().map(Some).into_iter().chain(parts);
    let path: Option<PathBuf> =
        parts.map(|part| Some(String::from_utf8_lossy(&part?).into_owned())).collect();
    path?.into_os_string().into_string().ok()
}
