//! LLVM's on-disk chained hash table, with 64-bit keys that are their own hashes.

use std::io::{self, Write};

use crate::wire::{Output, unrepresentable};

pub struct Item<T> {
    pub key: u64,
    pub data_bytes: u64,
    pub data: T,
}

/// A table laid out in the file: its payload of buckets, then the offset of each bucket.
pub struct Table<T> {
    /// Sorted by bucket.
    items: Vec<Item<T>>,
    bucket_offsets: Vec<u64>,
    has_key_length: bool,
    pub payload_at: u64,
    pub table_at: u64,
}

impl<T> Table<T> {
    /// Of items with equal keys, the first is kept.
    pub fn new(
        payload_at: u64,
        has_key_length: bool,
        items: impl Iterator<Item = Item<T>>,
    ) -> io::Result<Self> {
        let mut items: Vec<_> = items.collect();
        let buckets = (items.len() * 4 / 3 + 1).next_power_of_two();
        items.sort_by_key(|item| (item.bucket(buckets), item.key));
        items.dedup_by_key(|item| item.key);

        let item_header_bytes = 24 + 8 * u64::from(has_key_length);
        let mut bucket_offsets = vec![0; buckets];
        let mut offset = payload_at;
        for chain in chains(&items, buckets) {
            if u16::try_from(chain.len()).is_err() {
                return Err(unrepresentable("more than 65535 keys fall into one hash bucket"));
            }
            bucket_offsets[chain[0].bucket(buckets)] = offset;
            offset += 2 + chain.iter().map(|item| item_header_bytes + item.data_bytes).sum::<u64>();
        }
        Ok(Self {
            items,
            bucket_offsets,
            has_key_length,
            payload_at,
            table_at: offset.next_multiple_of(8),
        })
    }

    pub fn end(&self) -> u64 {
        self.table_at + 16 + 8 * self.bucket_offsets.len() as u64
    }

    pub fn write<W: Write>(
        &self,
        out: &mut Output<W>,
        mut write_data: impl FnMut(&mut Output<W>, &T) -> io::Result<()>,
    ) -> io::Result<()> {
        for chain in chains(&self.items, self.bucket_offsets.len()) {
            out.u16(chain.len() as u16)?;
            for item in chain {
                out.u64(item.key)?;
                out.u64s(self.has_key_length.then_some(8))?;
                out.u64s([item.data_bytes, item.key])?;
                write_data(out, &item.data)?;
            }
        }
        out.pad_to_word()?;
        out.u64s([self.bucket_offsets.len() as u64, self.items.len() as u64])?;
        out.u64s(self.bucket_offsets.iter().copied())
    }
}

impl<T> Item<T> {
    fn bucket(&self, buckets: usize) -> usize {
        self.key as usize & (buckets - 1)
    }
}

fn chains<T>(items: &[Item<T>], buckets: usize) -> impl Iterator<Item = &[Item<T>]> {
    items.chunk_by(move |a, b| a.bucket(buckets) == b.bucket(buckets))
}
