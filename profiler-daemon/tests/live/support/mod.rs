//! What the live tests share.

mod daemon;
mod held_thread;
mod json;
mod lab;
mod ledger;
pub mod llvm;
mod process;
mod profile;
mod receiver;
mod service;
mod terminal;

pub use daemon::Daemon;
pub use held_thread::HeldThread;
pub use json::{Object, nullable};
pub use lab::{Lab, NOBODY, Recording, memprofd};
pub use ledger::Ledger;
pub use process::{Finished, PATIENCE, Process, maps, maps_ring, poll_every, run, until};
pub use profile::{Context, Frame, Profile};
pub use receiver::{Received, Receiver};
pub use service::Service;
pub use terminal::Terminal;
