//! The test programs, split into a half for fitting and a held-out half.

use super::libraries::{LUA, Library, SQLITE};

/// Constants may be fitted to one half. The other shows whether they hold elsewhere.
#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Half {
    Fit,
    HeldOut,
}

impl Half {
    pub fn name(self) -> &'static str {
        match self {
            Self::Fit => "fit",
            Self::HeldOut => "held-out",
        }
    }
}

pub struct Program {
    pub name: &'static str,
    pub half: Half,
    /// The real code that the program drives. A synthetic program has none.
    pub library: Option<&'static Library>,
    pub busy_fields: Option<BusyFields>,
}

/// The few fields of a struct that take nearly all of its accesses.
pub struct BusyFields {
    pub allocated_in: &'static str,
    /// In units of 8 bytes.
    pub indices: [usize; 2],
}

pub static PROGRAMS: [Program; 12] = [
    synthetic("arrays", Half::Fit),
    synthetic("trees", Half::Fit),
    synthetic("misses", Half::Fit),
    synthetic("io_buffers", Half::Fit),
    Program {
        busy_fields: Some(BusyFields { allocated_in: "new_record", indices: [3, 11] }),
        ..synthetic("fields", Half::Fit)
    },
    real("sqlite", Half::Fit, &SQLITE),
    synthetic("copies", Half::HeldOut),
    synthetic("hash_tables", Half::HeldOut),
    synthetic("graphs", Half::HeldOut),
    synthetic("sleeper", Half::HeldOut),
    synthetic("threads", Half::HeldOut),
    real("lua", Half::HeldOut, &LUA),
];

const fn synthetic(name: &'static str, half: Half) -> Program {
    Program { name, half, library: None, busy_fields: None }
}

const fn real(name: &'static str, half: Half, library: &'static Library) -> Program {
    Program { name, half, library: Some(library), busy_fields: None }
}
