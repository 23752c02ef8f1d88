//! Which fields of a MemInfoBlock an indexed profile stores.

use std::io::{self, Write};

use crate::error::{Cause, Result};
use crate::wire::{Input, Output, mib};
use crate::{Field, MemInfoBlock};

/// The stored fields, in their order. One that is absent reads as 0.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Schema(Vec<Column>);

/// The two histogram fields take up space, although an indexed file never stores the counters.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Column {
    Field(Field),
    HistogramSize,
    HistogramPointer,
}

impl Column {
    fn all() -> impl Iterator<Item = Self> {
        let fields = Field::ALL.iter().copied().map(Self::Field);
        fields.chain([Self::HistogramSize, Self::HistogramPointer])
    }

    fn tag(self) -> u64 {
        match self {
            Self::Field(field) => field as u64,
            Self::HistogramSize => 26,
            Self::HistogramPointer => 27,
        }
    }

    fn bytes(self) -> usize {
        match self {
            Self::Field(field) => field.width().bytes(),
            Self::HistogramSize => 4,
            Self::HistogramPointer => 8,
        }
    }
}

impl Default for Schema {
    /// The four fields that the compiler uses.
    fn default() -> Self {
        use Field::{AllocCount, TotalLifetime, TotalLifetimeAccessDensity, TotalSize};
        Self::of(&[AllocCount, TotalSize, TotalLifetime, TotalLifetimeAccessDensity])
    }
}

impl Schema {
    /// Every field, as with `llvm-profdata merge --memprof-full-schema`.
    pub fn full() -> Self {
        Self(Column::all().collect())
    }

    /// The given fields, once each, in the order of their tags.
    pub fn of(fields: &[Field]) -> Self {
        let chosen = Field::ALL.iter().filter(|field| fields.contains(field));
        Self(chosen.copied().map(Column::Field).collect())
    }

    pub fn fields(&self) -> impl Iterator<Item = Field> {
        self.0.iter().filter_map(|column| match column {
            Column::Field(field) => Some(*field),
            _ => None,
        })
    }

    pub fn has(&self, field: Field) -> bool {
        self.0.contains(&Column::Field(field))
    }

    pub(super) fn encoded_bytes(&self) -> u64 {
        8 + 8 * self.0.len() as u64
    }

    pub(super) fn mib_bytes(&self) -> u64 {
        self.0.iter().map(|column| column.bytes() as u64).sum()
    }

    pub(super) fn write(&self, out: &mut Output<impl Write>) -> io::Result<()> {
        out.u64(self.0.len() as u64)?;
        out.u64s(self.0.iter().map(|column| column.tag()))
    }

    pub(super) fn write_mib(
        &self,
        out: &mut Output<impl Write>,
        mib: &MemInfoBlock,
    ) -> io::Result<()> {
        let stored = mib::with_stored_count(mib);
        self.0.iter().try_for_each(|&column| match column {
            Column::Field(field) => mib::write_field(out, &stored, field),
            _ => out.bytes(&[0; 8][..column.bytes()]),
        })
    }

    pub(super) fn read(input: &mut Input) -> Result<Self> {
        let mut unused: Vec<_> = Column::all().collect();
        let columns = input.list(8, |input| {
            let (at, tag) = (input.offset(), input.u64()?);
            let index = unused.iter().position(|column| column.tag() == tag);
            Ok(unused.swap_remove(index.ok_or(Cause::BadSchemaTag(tag).at(at))?))
        });
        columns.map(Self)
    }

    pub(super) fn read_mib(&self, input: &mut Input) -> Result<MemInfoBlock> {
        let mut block = MemInfoBlock::default();
        for &column in &self.0 {
            match column {
                Column::Field(field) => mib::read_field(input, &mut block, field)?,
                _ => _ = input.bytes(column.bytes() as u64)?,
            }
        }
        Ok(block)
    }
}
