//! Tests of the public interface. Those under `llvm` need clang, lld and LLVM 19 and 22.

mod bad_input;
mod contexts;
mod llvm;
mod promotion;
mod round_trip;
mod scale;
mod statistics;
mod support;
mod vectors;
mod verification;
