//! The rules of the addresses that have been seen, shared by all threads without a lock.

use core::mem::transmute;
use core::sync::atomic::Ordering::Relaxed;
use core::sync::atomic::{AtomicU64, AtomicUsize};

use super::modules;
use super::rule::{Kind, Rule};
use crate::{interpreter, recording, sys};

/// A program with few call sites is spared the large table, which would count against its limits.
const FIRST_SETS: usize = 1 << 9;
const SETS: usize = 1 << 14;

/// An entry is a rule and its key XOR that rule, so one that is half written matches no key.
#[repr(align(64))]
struct Set([[AtomicUsize; 2]; 4]);

static FIRST: [Set; FIRST_SETS] =
    [const { Set([const { [const { AtomicUsize::new(0) }; 2] }; 4]) }; FIRST_SETS];
/// The address of the large table, or 0.
static LARGE: AtomicU64 = AtomicU64::new(0);
static LEARNED: AtomicUsize = AtomicUsize::new(0);

/// Counts the times at which code may have been unloaded.
static GENERATION: AtomicUsize = AtomicUsize::new(0);

#[inline(always)]
pub fn generation() -> usize {
    GENERATION.load(Relaxed)
}

/// Other code may come to the addresses that are known.
pub fn clear() {
    GENERATION.fetch_add(1, Relaxed);
}

#[inline(always)]
pub fn rule(address: usize) -> Rule {
    // No key is 0, as an unused entry's is.
    let key = !(address ^ generation().rotate_right(16));
    let hash = address.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (usize::BITS - SETS.ilog2());
    let set = match LARGE.load(Relaxed) as *const Set {
        large if large.is_null() => &FIRST[hash % FIRST_SETS],
        // SAFETY: that many are mapped there, and zeros make a set.
        large => unsafe { &*large.add(hash) },
    };
    for [checked, rule] in &set.0 {
        let rule = rule.load(Relaxed);
        if checked.load(Relaxed) ^ rule == key {
            // SAFETY: the word is a rule, or 0, which is one too.
            return unsafe { transmute::<usize, Rule>(rule) };
        }
    }
    learn(address, key, set)
}

pub fn grow() {
    sys::map_once(&LARGE, SETS * size_of::<Set>());
}

#[cold]
#[inline(never)]
fn learn(address: usize, key: usize, set: &Set) -> Rule {
    if LEARNED.fetch_add(1, Relaxed) == 2 * FIRST_SETS {
        grow();
    }
    let module = modules::find(address);
    let rule = module.map_or(Rule::of(Kind::Unknown), |module| Rule::read(&module, address));
    // These come first, since a thread that finds the rule takes its code for known.
    interpreter::note_code(address, module.as_ref());
    if !rule.is_permanent() {
        recording::announce_code(module.map(|it| it.bias), address);
    }
    // SAFETY: a rule has no padding.
    let word = unsafe { transmute::<Rule, usize>(rule) };
    // The newest entry comes first, and the oldest goes.
    let mut moved = [key ^ word, word];
    for [checked, rule] in &set.0 {
        let old = [checked.load(Relaxed), rule.load(Relaxed)];
        checked.store(moved[0], Relaxed);
        rule.store(moved[1], Relaxed);
        moved = old;
    }
    rule
}
