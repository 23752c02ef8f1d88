//! A file's frames, and how a stack reference is resolved to them.

use foldhash::HashMap;

use super::table::Item;
use crate::Frame;
use crate::error::{Cause, Result};
use crate::wire::Input;

#[derive(Default)]
pub struct Stacks<'a> {
    pub frames: Vec<Frame>,
    /// The index of each stored FrameId. Only version 2 has them.
    frame_indices: HashMap<u64, usize>,
    /// The FrameIds of each stored CallStackId. Only version 2 has them.
    stacks: HashMap<u64, Input<'a>>,
    /// The call-stack array of versions 3 and 4.
    radix_tree: Option<Input<'a>>,
}

impl<'a> Stacks<'a> {
    pub fn hashed(frame_items: Vec<Item<'a>>, stack_items: Vec<Item<'a>>) -> Result<Self> {
        let frame_indices =
            frame_items.iter().enumerate().map(|(index, item)| (item.key, index)).collect();
        let read_whole = |Item { mut data, .. }| {
            let frame = read_frame(&mut data)?;
            data.finish().map(|()| frame)
        };
        let frames = frame_items.into_iter().map(read_whole).collect::<Result<_>>()?;
        let stacks = stack_items.into_iter().map(|item| (item.key, item.data)).collect();
        Ok(Self { frames, frame_indices, stacks, radix_tree: None })
    }

    pub fn linear(mut frame_array: Input, stack_array: Input<'a>) -> Result<Self> {
        let mut frames = Vec::new();
        while !frame_array.rest().is_empty() {
            frames.push(read_frame(&mut frame_array)?);
        }
        Ok(Self { frames, radix_tree: Some(stack_array), ..Self::default() })
    }

    /// The frames of version 2, with their stored FrameIds.
    pub fn frame_keys(&self) -> impl Iterator<Item = (u64, &Frame)> {
        self.frame_indices.iter().map(|(&key, &index)| (key, &self.frames[index]))
    }

    /// The stored CallStackIds of version 2.
    pub fn stack_keys(&self) -> impl Iterator<Item = u64> {
        self.stacks.keys().copied()
    }

    /// The stored FrameIds of a stack. Empty after version 2.
    pub fn frame_ids(&self, reference: u64) -> &'a [u8] {
        self.stacks.get(&reference).map_or(&[], Input::rest)
    }

    /// The indices into `frames` of the stack that `reference`, stored at `reference_at`, names.
    pub fn decode(&self, reference: u64, reference_at: usize) -> Result<Vec<usize>> {
        let unknown = Cause::UnknownStack(reference).at(reference_at);
        let Some(tree) = self.radix_tree else {
            return look_up(*self.stacks.get(&reference).ok_or(unknown)?, &self.frame_indices);
        };
        let elements = tree.rest().as_chunks().0;
        let start = usize::try_from(reference).ok().filter(|&start| start < elements.len());
        let start = start.ok_or(unknown)?;
        walk(&elements[start..], tree.offset() + 4 * start, self.frames.len())
    }
}

fn read_frame(input: &mut Input) -> Result<Frame> {
    Ok(Frame {
        guid: input.u64()?,
        line_offset: input.u32()?,
        column: input.u32()?,
        is_inline: input.u8()? != 0,
    })
}

fn look_up(mut frame_ids: Input, frame_indices: &HashMap<u64, usize>) -> Result<Vec<usize>> {
    let mut stack = Vec::with_capacity(frame_ids.rest().len() / 8);
    while !frame_ids.rest().is_empty() {
        let (at, id) = (frame_ids.offset(), frame_ids.u64()?);
        stack.push(*frame_indices.get(&id).ok_or(Cause::UnknownFrame(id).at(at))?);
    }
    Ok(stack)
}

/// Decodes the stack whose length is the first of `elements`.
///
/// Every step goes forward, so there are no cycles, and a stack is shorter than the array.
fn walk(elements: &[[u8; 4]], offset: usize, frame_count: usize) -> Result<Vec<usize>> {
    let element = |position: usize| elements.get(position).copied().map(i32::from_le_bytes);
    let depth = u32::from_le_bytes(elements[0]) as usize;
    let too_deep =
        || Cause::CountTooLarge { part: "call-stack array", count: depth as u64 }.at(offset);
    if depth >= elements.len() {
        return Err(too_deep());
    }
    let mut stack = Vec::with_capacity(depth);
    let mut position = 0;
    for _ in 0..depth {
        position += 1;
        let mut index = element(position).ok_or_else(too_deep)?;
        if index < 0 {
            let jump_at = offset + 4 * position;
            position += index.unsigned_abs() as usize;
            index =
                element(position).filter(|&index| index >= 0).ok_or(Cause::BadJump.at(jump_at))?;
        }
        if index as usize >= frame_count {
            return Err(Cause::UnknownFrame(index as u64).at(offset + 4 * position));
        }
        stack.push(index as usize);
    }
    Ok(stack)
}
