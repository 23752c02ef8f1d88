//! The built `memprofd`, run on real processes under the real kernel. `scripts/test` runs these.

#[path = "../../../fixtures/mod.rs"]
mod fixtures;
#[path = "../../../fixtures/resident.rs"]
mod resident;
mod support;
#[path = "../../../fixtures/watchful.rs"]
mod watchful;

mod accesses;
mod allocator_functions;
mod allocators;
mod attach;
mod budget;
mod candidates;
mod containers;
mod counts;
mod cross_check;
mod crowds;
mod daemon;
mod doctor;
mod earlier_samples;
mod errors;
mod estimates;
mod faults;
mod governor;
mod harmless;
mod hints;
mod history;
mod in_process;
mod insertion;
mod insertion_stress;
mod labels;
mod limits;
mod lives;
mod llvm;
mod memory;
mod moved_code;
mod other_tools;
mod otlp;
mod page_evidence;
mod placed_blocks;
mod plugins;
mod python;
mod real_programs;
mod record;
mod replay;
mod sample_ring;
mod sampling;
mod seccomp;
mod sessions;
mod shim;
mod siblings;
mod sites;
mod stacks;
mod stopped;
mod store;
mod stripped;
mod terminal;
