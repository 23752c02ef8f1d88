//! LLVM's on-disk chained hash table, with 64-bit keys that are their own hashes.

use foldhash::HashSet;

use crate::error::{Cause, Result};
use crate::wire::Input;

pub struct Item<'a> {
    pub key: u64,
    pub data: Input<'a>,
}

/// Returns every item, after checking that LLVM's lookup by key would find that same item.
///
/// The walk follows the payload, not the bucket offsets, so no byte is visited twice.
pub fn read<'a>(
    payload: Input<'a>,
    mut table: Input<'a>,
    has_key_length: bool,
) -> Result<Vec<Item<'a>>> {
    let part = table.part();
    let check = |holds: bool, at, fault| {
        if holds { Ok(()) } else { Err(Cause::BadTable { part, fault }.at(at)) }
    };
    let mut payload = payload.up_to(table)?;
    let (table_at, buckets, item_count) = (table.offset(), table.u64()?, table.u64()?);
    check(buckets.is_power_of_two(), table_at, "the bucket count is not a power of two")?;
    let bucket_offsets = table.elements(buckets)?;

    let (mut items, mut keys) = (Vec::new(), HashSet::default());
    let mut chains = 0;
    while (items.len() as u64) < item_count {
        let chain_at = payload.offset() as u64;
        chains += 1;
        for _ in 0..payload.u16()? {
            let (at, hash) = (payload.offset(), payload.u64()?);
            check(!has_key_length || payload.u64()? == 8, at, "a key is not 8 bytes long")?;
            let (data_bytes, key) = (payload.u64()?, payload.u64()?);
            check(hash == key, at, "a hash differs from its key")?;
            let bucket_at = u64::from_le_bytes(bucket_offsets[(key & (buckets - 1)) as usize]);
            check(bucket_at == chain_at, at, "an item is not in its key's bucket")?;
            check(keys.insert(key), at, "a key occurs twice")?;
            items.push(Item { key, data: payload.split_off(part, data_bytes)? });
        }
    }
    check(items.len() as u64 == item_count, table_at, "it has more items than it declares")?;
    let used_buckets = bucket_offsets.iter().filter(|&&offset| offset != [0; 8]).count();
    check(used_buckets == chains, table_at, "a bucket points to no items")?;
    payload.finish_padded()?;
    Ok(items)
}
