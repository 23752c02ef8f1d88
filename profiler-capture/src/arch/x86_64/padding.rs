//! Finds the bytes between instructions that only align the next one, and never run.

use std::ops::Range;

use iced_x86::{Decoder, DecoderOptions, FlowControl, Instruction, Mnemonic};

/// Compilers align labels and functions to this or more.
const ALIGNMENT: u64 = 8;
const FUNCTION_ALIGNMENT: u64 = 16;

/// `code` is at `start`, where an instruction begins. Gives nothing unless one also begins at `known`,
/// which shows that no data has misled the decoder.
pub(crate) fn find(code: &[u8], start: u64, known: u64) -> Vec<Range<u64>> {
    let decoder = Decoder::with_ip(64, code, start, DecoderOptions::NONE);
    let all = Vec::from_iter(decoder.into_iter().take_while(|it| !it.is_invalid()));
    if !all.iter().any(|it| it.ip() == known) {
        return Vec::new();
    }
    let is_filler = |it: &&Instruction| matches!(it.mnemonic(), Mnemonic::Nop | Mnemonic::Int3);
    let never_goes_on = |it: &Instruction| {
        use FlowControl::{IndirectBranch, Return, UnconditionalBranch};
        matches!(it.flow_control(), Return | UnconditionalBranch | IndirectBranch)
    };
    let after = |index: usize| {
        // An unoptimized build has single nops as statements, and a function may begin with nops.
        let first =
            all.get(index + 1).filter(|it| it.len() > 1 || it.mnemonic() == Mnemonic::Int3)?;
        let limit = first.ip().next_multiple_of(FUNCTION_ALIGNMENT);
        let fillers = all[index + 1..].iter().take_while(is_filler);
        let end = fillers.take_while(|it| it.next_ip() <= limit).last()?.next_ip();
        let is_target = |it: &Instruction| (first.ip()..end).contains(&it.near_branch_target());
        (end.is_multiple_of(ALIGNMENT) && !all.iter().any(is_target)).then(|| first.ip()..end)
    };
    (0..all.len()).filter(|&index| never_goes_on(&all[index])).filter_map(after).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    const RET: &[u8] = &[0xc3];
    const PUSH: &[u8] = &[0x55];
    const NOP7: &[u8] = &[0x0f, 0x1f, 0x80, 0, 0, 0, 0];

    fn of(parts: &[&[u8]]) -> Vec<(u64, u64)> {
        find(&parts.concat(), 0x100, 0x100).into_iter().map(|it| (it.start, it.end)).collect()
    }

    #[test]
    fn only_filler_that_nothing_reaches_is_padding() {
        assert_eq!(of(&[RET, NOP7, PUSH]), [(0x101, 0x108)]);
        assert_eq!(of(&[RET, &[0xcc; 20], PUSH]), [(0x101, 0x110)]);
        assert_eq!(of(&[PUSH, NOP7, PUSH]), [], "it runs");
        assert_eq!(of(&[PUSH, RET, NOP7, PUSH]), [], "it aligns nothing");
        assert_eq!(of(&[RET, &[0x90; 7], PUSH]), [], "these may be statements");
        assert_eq!(of(&[RET, NOP7, &[0xeb, 0xf7]]), [], "a jump leads there");
        assert_eq!(of(&[&[0x55; 15], RET, NOP7, &[0x90], PUSH]), [], "a function begins so");
        assert_eq!(find(&[RET, NOP7, PUSH].concat(), 0x100, 0x103), []);
    }
}
