//! What two sides of memprofd must agree on, defined once.

#![no_std]

pub mod mib;
