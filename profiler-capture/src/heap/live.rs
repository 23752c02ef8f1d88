//! The live blocks, in the order of their addresses.
//!
//! Blocks that start close together form a group, and a small cache finds the groups in use. An
//! allocator hands out what was just freed or what lies beside it, so few calls reach the tree.

use std::collections::BTreeMap;

use super::block::Block;

const GROUP_SHIFT: u32 = 10;

/// The cache grows to this with the heap.
const MAX_CACHED: usize = 1024;

/// No address has this key.
const NO_KEY: u64 = u64::MAX;

type Group = Vec<(u64, Block)>;

#[derive(Default)]
pub(super) struct LiveBlocks {
    /// Indices into `groups`. Only a group in the cache can be empty.
    index: BTreeMap<u64, u32>,
    groups: Vec<Group>,
    unused: Vec<u32>,
    /// Keys with their groups. Its length is 0 or a power of two.
    cache: Vec<(u64, u32)>,
    len: usize,
}

impl LiveBlocks {
    pub fn len(&self) -> usize {
        self.len
    }

    #[inline(always)]
    fn cached(&self, key: u64) -> Option<u32> {
        let entry = self.cache.get(key as usize & self.cache.len().wrapping_sub(1))?;
        (entry.0 == key).then_some(entry.1)
    }

    /// Brings a group into the cache, and makes it if `creates`.
    #[inline(never)]
    fn fetch(&mut self, key: u64, creates: bool) -> Option<u32> {
        let group = match self.index.get(&key) {
            Some(&group) => group,
            None if !creates => return None,
            None => {
                let group = self.unused.pop().unwrap_or(self.groups.len() as u32);
                self.groups.resize_with(self.groups.len().max(group as usize + 1), Group::new);
                self.index.insert(key, group);
                group
            }
        };
        let wanted = (2 * self.index.len()).next_power_of_two().min(MAX_CACHED);
        if self.cache.len() < wanted {
            std::mem::replace(&mut self.cache, vec![(NO_KEY, 0); wanted])
                .into_iter()
                .for_each(|it| self.evict(it));
        }
        let place = key as usize & (self.cache.len() - 1);
        let old = std::mem::replace(&mut self.cache[place], (key, group));
        self.evict(old);
        Some(group)
    }

    fn evict(&mut self, (key, index): (u64, u32)) {
        let Some(group) = self.groups.get_mut(index as usize).filter(|_| key != NO_KEY) else {
            return;
        };
        if group.len() < group.capacity() / 4 || group.is_empty() {
            group.shrink_to_fit();
        }
        if group.is_empty() {
            self.index.remove(&key);
            self.unused.push(index);
        }
    }

    /// Gives the block that had the address.
    #[inline(always)]
    pub fn insert(&mut self, address: u64, block: Block) -> Option<Block> {
        let key = address >> GROUP_SHIFT;
        let index = self.cached(key).or_else(|| self.fetch(key, true))?;
        let group = &mut self.groups[index as usize];
        let at = group.iter().rposition(|it| it.0 < address).map_or(0, |before| before + 1);
        match group.get_mut(at) {
            Some(old) if old.0 == address => return Some(std::mem::replace(&mut old.1, block)),
            Some(_) => group.insert(at, (address, block)),
            None => {
                // A large block is alone in its group.
                group.reserve_exact((group.capacity() == 0).into());
                group.push((address, block));
            }
        }
        self.len += 1;
        None
    }

    #[inline(always)]
    pub fn remove(&mut self, address: u64) -> Option<Block> {
        let key = address >> GROUP_SHIFT;
        let index = self.cached(key).or_else(|| self.fetch(key, false))?;
        let group = &mut self.groups[index as usize];
        let at = group.iter().rposition(|it| it.0 == address)?;
        self.len -= 1;
        // With one way out, the block is read field by field, as it was just written. A copy stalls.
        if at + 1 < group.len() {
            group[at..].rotate_left(1);
        }
        group.pop().map(|it| it.1)
    }

    pub fn get(&self, address: u64) -> Option<&Block> {
        self.at_or_before(address).filter(|it| it.0 == address).map(|it| it.1)
    }

    fn position_at_or_before(&self, address: u64) -> Option<(usize, usize)> {
        self.index.range(..=address >> GROUP_SHIFT).rev().find_map(|(_, &index)| {
            Some((
                index as usize,
                self.groups[index as usize].iter().rposition(|it| it.0 <= address)?,
            ))
        })
    }

    /// The last block that starts at or before `address`, with its start.
    pub fn at_or_before(&self, address: u64) -> Option<(u64, &Block)> {
        let (group, at) = self.position_at_or_before(address)?;
        let (start, block) = &self.groups[group][at];
        Some((*start, block))
    }

    pub fn at_or_before_mut(&mut self, address: u64) -> Option<(u64, &mut Block)> {
        let (group, at) = self.position_at_or_before(address)?;
        let (start, block) = &mut self.groups[group][at];
        Some((*start, block))
    }

    pub fn iter(&self) -> impl Iterator<Item = &(u64, Block)> {
        self.index.values().flat_map(|&index| &self.groups[index as usize])
    }

    pub fn values(&self) -> impl Iterator<Item = &Block> {
        self.iter().map(|it| &it.1)
    }

    pub fn into_values(mut self) -> impl Iterator<Item = Block> {
        let groups =
            self.index.into_values().map(move |it| std::mem::take(&mut self.groups[it as usize]));
        groups.flatten().map(|it| it.1)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::heap::{ContextId, Moment};

    #[test]
    fn it_answers_as_a_sorted_map_does_and_keeps_few_empty_groups() {
        let mut random = fastrand::Rng::with_seed(8);
        let (mut live, mut map) = (LiveBlocks::default(), BTreeMap::new());
        for size in 0..60_000 {
            let address = random.u64(..4000) << [4, 9, 52][random.usize(..3)];
            if random.bool() {
                let old =
                    live.insert(address, Block::new(size, 1.0, ContextId(0), Moment::default()));
                assert_eq!(old.map(|it| it.size), map.insert(address, size));
            } else {
                assert_eq!(live.remove(address).map(|it| it.size), map.remove(&address));
            }
            let expected = map.range(..=address ^ 0x530).next_back().map(|(&at, &size)| (at, size));
            assert_eq!(live.at_or_before(address ^ 0x530).map(|(at, it)| (at, it.size)), expected);
        }
        assert!(
            live.values().map(|it| it.size).eq(map.values().copied()) && live.len() == map.len()
        );
        map.into_keys().for_each(|address| _ = live.remove(address));
        assert!(live.index.len() <= MAX_CACHED);
    }
}
