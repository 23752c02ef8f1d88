//! The built `memprofd`, run on real processes under the real kernel. `scripts/test` runs these.

#[path = "../../../fixtures/mod.rs"]
mod fixtures;
mod support;

mod accesses;
mod attach;
mod counts;
mod daemon;
mod errors;
mod governor;
mod hints;
mod llvm;
mod real_programs;
mod record;
mod stacks;
mod terminal;
