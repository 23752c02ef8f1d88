//! Installs random filters in child processes, and compares the evaluator with the kernel.

use std::collections::HashSet;
use std::io::Read;
use std::os::fd::AsRawFd;

use fastrand::Rng;
use libc::*;
use nix::errno::Errno;
use nix::sys::signal::Signal;
use nix::sys::wait::{WaitStatus, waitpid};
use nix::unistd::{ForkResult, fork};
use profiler_common::seccomp::Instruction;

use super::action::Effect;
use super::tests::{give, jump, load, stacked, statement};
use super::{Call, Filter, results};

const CASES: u64 = 600;
const MAX_ERRNO: u32 = 4095;
const SCRATCH_WORDS: u32 = 3;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Seen {
    Made,
    Errno(u32),
    Sigsys,
}

#[test]
fn the_evaluator_agrees_with_the_kernel() {
    let mut variety = HashSet::new();
    for seed in 0..CASES {
        let rng = &mut Rng::with_seed(seed);
        let stack = Vec::from_iter((0..rng.usize(1..=3)).map(|_| random_filter(rng)));
        let arguments = [(); 6].map(|()| u64::from(number(rng)) << 32 | u64::from(number(rng)));
        let known = Call { name: "getpid", number: SYS_getpid, arguments: arguments.map(Some) };

        let [result] = results(&stack, &known)[..] else { panic!("seed {seed}: not one result") };
        let seen = call_in_child(&stack, arguments);
        assert_eq!(expected(result), seen, "seed {seed}: {result:#x}");
        variety.insert(seen);

        let filters = stacked(&stack);
        for _ in 0..8 {
            let vague = Call { arguments: arguments.map(|it| rng.bool().then_some(it)), ..known };
            let worst = results(&stack, &vague).into_iter().map(Effect::of).max().unwrap();
            assert!(worst >= Effect::of(result), "seed {seed}: {worst:?} for {vague:?}");
            assert_eq!(filters.outcome(&vague), worst.outcome());
        }
    }
    let kinds = [Seen::Made, Seen::Errno(0), Seen::Errno(ENOSYS as u32), Seen::Sigsys];
    assert!(variety.len() > 40 && kinds.iter().all(|it| variety.contains(it)), "{variety:?}");
}

fn expected(result: u32) -> Seen {
    match Effect::of(result) {
        Effect::Allowed => Seen::Made,
        Effect::Fails => Seen::Errno((result & SECCOMP_RET_DATA).min(MAX_ERRNO)),
        Effect::FakesSuccess => Seen::Errno(0),
        // The child has neither a tracer nor a supervisor.
        Effect::Traced | Effect::Notifies => Seen::Errno(ENOSYS as u32),
        _ => Seen::Sigsys,
    }
}

/// Small numbers are common, so that comparisons go both ways.
fn number(rng: &mut Rng) -> u32 {
    match rng.u8(..4) {
        0 => rng.u32(..4),
        1 => rng.u32(..70),
        _ => rng.u32(..),
    }
}

/// It allows every call but `getpid`, and often shows its accumulator in an errno.
fn random_filter(rng: &mut Rng) -> Filter {
    let mut filter = vec![load(0), jump(BPF_JEQ, SYS_getpid as u32, 1, 0), give(SECCOMP_RET_ALLOW)];
    // The kernel refuses a filter that could read a scratch word before it is written.
    filter.extend((0..SCRATCH_WORDS).flat_map(|it| [load(16 + 4 * it), statement(BPF_ST, it)]));
    filter.push(statement(BPF_LDX | BPF_IMM, number(rng)));
    filter.extend((0..rng.u8(1..30)).rev().map(|left| random_instruction(rng, left)));
    if rng.bool() {
        let steps = [(BPF_RSH, rng.u32(..=20)), (BPF_AND, MAX_ERRNO), (BPF_OR, SECCOMP_RET_ERRNO)];
        filter.extend(steps.map(|(operation, constant)| statement(BPF_ALU | operation, constant)));
        filter.push(statement(BPF_RET | BPF_A, 0));
    } else {
        filter.push(random_return(rng));
    }
    filter
}

/// A jump may skip the `left` instructions that follow.
fn random_instruction(rng: &mut Rng, left: u8) -> Instruction {
    let (source, constant) = (if rng.bool() { BPF_K } else { BPF_X }, number(rng));
    let skips = [(); 2].map(|()| rng.u8(..=left.min(4)));
    let kind = rng.u8(..20);
    let mut one_of = |choices: &[u32]| *rng.choice(choices).unwrap();
    match kind {
        // Any word but those of the instruction pointer.
        0..3 => load(4 * ((constant % 14 + 4) % 16)),
        3 => statement(one_of(&[BPF_LD, BPF_LDX]) | one_of(&[BPF_IMM, BPF_LEN]), constant),
        4..6 => {
            let code = one_of(&[BPF_LD | BPF_MEM, BPF_LDX | BPF_MEM, BPF_ST, BPF_STX]);
            statement(code, constant % SCRATCH_WORDS)
        }
        6 => statement(BPF_MISC | one_of(&[BPF_TAX, BPF_TXA]), 0),
        7..11 => {
            let operation = one_of(&[BPF_ADD, BPF_SUB, BPF_MUL, BPF_AND, BPF_OR, BPF_XOR]);
            statement(BPF_ALU | operation | source, constant)
        }
        11 => statement(BPF_ALU | one_of(&[BPF_LSH, BPF_RSH]) | source, constant % 32),
        12 => statement(BPF_ALU | one_of(&[BPF_DIV | source, BPF_NEG]), constant.max(1)),
        13 => statement(BPF_JMP | BPF_JA, skips[0].into()),
        14..19 => {
            let test = one_of(&[BPF_JEQ, BPF_JGT, BPF_JGE, BPF_JSET]);
            jump(test | source, constant, skips[0], skips[1])
        }
        _ => random_return(rng),
    }
}

fn random_return(rng: &mut Rng) -> Instruction {
    let mild = [SECCOMP_RET_ALLOW, SECCOMP_RET_LOG, SECCOMP_RET_TRACE, SECCOMP_RET_USER_NOTIF];
    let harsh = [SECCOMP_RET_TRAP, SECCOMP_RET_KILL_THREAD, SECCOMP_RET_KILL_PROCESS, rng.u32(..)];
    let action = match rng.u8(..5) {
        0 => rng.choice(harsh).unwrap(),
        1 => SECCOMP_RET_ERRNO,
        _ => rng.choice(mild).unwrap(),
    };
    give(action | number(rng) & SECCOMP_RET_DATA)
}

fn call_in_child(stack: &[Filter], [a, b, c, d, e, f]: [u64; 6]) -> Seen {
    let (mut answers, pipe) = std::io::pipe().unwrap();
    // SAFETY: the child makes only system calls, whose pointers are valid, and then exits.
    let child = unsafe {
        match fork().unwrap() {
            ForkResult::Parent { child } => child,
            ForkResult::Child => {
                // No core is dumped.
                syscall(SYS_prctl, PR_SET_DUMPABLE, 0usize);
                syscall(SYS_prctl, PR_SET_NO_NEW_PRIVS, 1usize, 0usize, 0usize, 0usize);
                for filter in stack.iter().rev() {
                    let (len, filter) = (filter.len() as u16, filter.as_ptr().cast_mut().cast());
                    let program = sock_fprog { len, filter };
                    if syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, 0usize, &program) != 0 {
                        _exit(Errno::last_raw());
                    }
                }
                let answer = match syscall(SYS_getpid, a, b, c, d, e, f) {
                    -1 => -Errno::last_raw(),
                    value => value as i32,
                };
                write(pipe.as_raw_fd(), (&raw const answer).cast(), size_of_val(&answer));
                _exit(0)
            }
        }
    };
    match waitpid(child, None).unwrap() {
        WaitStatus::Signaled(_, Signal::SIGSYS, _) => return Seen::Sigsys,
        status => assert_eq!(status, WaitStatus::Exited(child, 0), "{stack:?}"),
    }
    let mut answer = [0; 4];
    answers.read_exact(&mut answer).unwrap();
    match i32::from_ne_bytes(answer) {
        1.. => Seen::Made,
        negated => Seen::Errno(negated.unsigned_abs()),
    }
}
