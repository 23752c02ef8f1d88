//! Filters that are made up, and what they do to calls.

use libc::*;
use profiler_common::seccomp::{Instruction, MAX_INSTRUCTIONS};

use super::{Call, Filter, Filters, Outcome};

const KILLS: Outcome = Outcome::Harms("would kill the process");
const KILLS_THREAD: Outcome = Outcome::Harms("would kill the thread");
const FAKES: Outcome = Outcome::Harms("would seem to succeed without being made");
const NOTIFIES: Outcome = Outcome::Harms("would be handed to a supervisor");
const REFUSE: u32 = SECCOMP_RET_ERRNO | EPERM as u32;
const INSTRUCTION_POINTER: u32 = 8;
const FIRST_ARGUMENT: u32 = 16;

pub fn statement(code: u32, constant: u32) -> Instruction {
    Instruction { code: code as u16, if_true: 0, if_false: 0, constant }
}

pub fn jump(test: u32, constant: u32, if_true: u8, if_false: u8) -> Instruction {
    Instruction { if_true, if_false, ..statement(BPF_JMP | test, constant) }
}

pub fn load(offset: u32) -> Instruction {
    statement(BPF_LD | BPF_ABS, offset)
}

pub fn give(result: u32) -> Instruction {
    statement(BPF_RET, result)
}

pub fn stacked(stack: &[Filter]) -> Filters {
    Filters { stacks: [stack.to_vec()].into_iter().collect(), ..Filters::default() }
}

fn call(first: Option<u64>) -> Call {
    Call { name: "close", number: SYS_close, arguments: [first, None, None, None, None, None] }
}

fn outcome(stack: &[Filter], first: Option<u64>) -> Outcome {
    stacked(stack).outcome(&call(first))
}

fn if_seven(offset: u32, then: u32, otherwise: u32) -> Filter {
    vec![load(offset), jump(BPF_JEQ, 7, 0, 1), give(then), give(otherwise)]
}

#[test]
fn each_action_has_its_outcome() {
    for (result, expected) in [
        (SECCOMP_RET_ALLOW, Outcome::Allowed),
        (SECCOMP_RET_LOG, Outcome::Allowed),
        (REFUSE, Outcome::Fails),
        (SECCOMP_RET_ERRNO, FAKES),
        (SECCOMP_RET_TRACE, Outcome::Harms("would be handed to a tracer")),
        (SECCOMP_RET_USER_NOTIF, NOTIFIES),
        (SECCOMP_RET_TRAP | 1, Outcome::Harms("would raise SIGSYS")),
        (SECCOMP_RET_KILL_THREAD, KILLS_THREAD),
        (SECCOMP_RET_KILL_PROCESS, KILLS),
        (0x7ffe_0000, KILLS),
    ] {
        assert_eq!(outcome(&[vec![give(result)]], None), expected, "{result:#x}");
    }
    assert!(Outcome::Allowed < Outcome::Fails && Outcome::Fails < KILLS);
}

#[test]
fn an_unknown_value_takes_both_branches() {
    let on = |offset| [if_seven(offset, SECCOMP_RET_KILL_PROCESS, SECCOMP_RET_ALLOW)];
    assert_eq!(outcome(&on(FIRST_ARGUMENT), Some(7)), KILLS);
    assert_eq!(outcome(&on(FIRST_ARGUMENT), Some(7 << 32)), Outcome::Allowed);
    assert_eq!(outcome(&on(FIRST_ARGUMENT + 4), Some(7 << 32)), KILLS);
    assert_eq!(outcome(&on(FIRST_ARGUMENT), None), KILLS);
    assert_eq!(outcome(&on(INSTRUCTION_POINTER), Some(0)), KILLS);
    assert_eq!(
        outcome(&[if_seven(FIRST_ARGUMENT, SECCOMP_RET_ALLOW, REFUSE)], None),
        Outcome::Fails
    );
}

#[test]
fn a_mask_can_decide_a_comparison_of_an_unknown_value() {
    let masked = |mask| {
        let mut filter = if_seven(FIRST_ARGUMENT, SECCOMP_RET_KILL_PROCESS, SECCOMP_RET_ALLOW);
        filter.insert(1, statement(BPF_ALU | BPF_AND, mask));
        outcome(&[filter], None)
    };
    assert_eq!([0, 0xf3, 0xf7].map(masked), [Outcome::Allowed, Outcome::Allowed, KILLS]);
}

#[test]
fn stacked_filters_follow_the_kernels_precedence() {
    let newest_first = |results: [u32; 2]| outcome(&results.map(|it| vec![give(it)]), None);
    assert_eq!(newest_first([REFUSE, SECCOMP_RET_KILL_PROCESS]), KILLS);
    assert_eq!(newest_first([SECCOMP_RET_KILL_THREAD, SECCOMP_RET_KILL_PROCESS]), KILLS);
    assert_eq!(newest_first([SECCOMP_RET_USER_NOTIF, REFUSE]), Outcome::Fails);
    assert_eq!(newest_first([REFUSE, SECCOMP_RET_ERRNO]), Outcome::Fails);
    assert_eq!(newest_first([SECCOMP_RET_ERRNO, REFUSE]), FAKES);

    let may_refuse = if_seven(FIRST_ARGUMENT, REFUSE, SECCOMP_RET_ALLOW);
    let stack = [may_refuse, vec![give(SECCOMP_RET_USER_NOTIF)]];
    assert_eq!((outcome(&stack, Some(7)), outcome(&stack, None)), (Outcome::Fails, NOTIFIES));
}

#[test]
fn one_threads_errno_does_not_hide_another_threads_harm() {
    let mut filters = stacked(&[vec![give(REFUSE)], vec![give(SECCOMP_RET_ALLOW)]]);
    filters.stacks.insert(vec![vec![give(SECCOMP_RET_USER_NOTIF)]]);
    assert_eq!((filters.outcome(&call(None)), filters.count()), (NOTIFIES, 2));
}

#[test]
fn a_result_or_a_divisor_that_is_not_known_counts_at_its_worst() {
    let give_a = statement(BPF_RET | BPF_A, 0);
    assert_eq!(outcome(&[vec![load(FIRST_ARGUMENT), give_a]], None), KILLS);

    let errno = |bits| {
        let [and, or] = [statement(BPF_ALU | BPF_AND, 0xff), statement(BPF_ALU | BPF_OR, bits)];
        outcome(&[vec![load(FIRST_ARGUMENT), and, or, give_a]], None)
    };
    assert_eq!([SECCOMP_RET_ERRNO, REFUSE].map(errno), [FAKES, Outcome::Fails]);

    let [to_x, divide] = [BPF_MISC | BPF_TAX, BPF_ALU | BPF_DIV | BPF_X].map(|it| statement(it, 0));
    let stack = [vec![load(FIRST_ARGUMENT), to_x, divide, give(SECCOMP_RET_ALLOW)]];
    let outcomes = [Some(1), Some(0), None].map(|first| outcome(&stack, first));
    assert_eq!(outcomes, [Outcome::Allowed, KILLS_THREAD, KILLS_THREAD]);
}

#[test]
fn what_is_not_understood_harms() {
    let allow = give(SECCOMP_RET_ALLOW);
    for filter in [
        vec![],
        vec![load(0)],
        vec![load(2), allow],
        vec![load(64), allow],
        vec![statement(BPF_ST, 16), allow],
        vec![statement(BPF_ALU | BPF_MOD, 3), allow],
        vec![statement(BPF_JMP | BPF_JA, u32::MAX), allow],
    ] {
        assert_eq!(outcome(std::slice::from_ref(&filter), None), KILLS, "{filter:?}");
    }
}

#[test]
fn the_largest_filter_is_evaluated_though_its_paths_are_countless() {
    let fork = [load(FIRST_ARGUMENT), jump(BPF_JEQ, 7, 0, 1), statement(BPF_ST, 0)];
    let mut filter = fork.repeat(MAX_INSTRUCTIONS / fork.len());
    filter.push(give(REFUSE));
    assert_eq!(filter.len(), MAX_INSTRUCTIONS);
    assert_eq!(outcome(&[filter], None), Outcome::Fails);
}
