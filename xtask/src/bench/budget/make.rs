//! One long `make -j` of small compiles. A gate between the rounds lets the client time each.

use std::fmt::Write;
use std::fs;
use std::time::Duration;

use anyhow::Result;

use super::in_turn::Asked;
use super::stage::Side;
use crate::fixtures;

const JOBS: usize = 4;
/// More than a fast machine finishes. Far more would slow make, which visits them all for each job.
const ROUNDS_A_SECOND: f64 = 30.0;

pub fn start(side: &Side, length: Duration) -> Result<Asked> {
    for program in ["/usr/bin/make", "/usr/bin/gcc", "/usr/bin/as"] {
        side.copy(program)?;
    }
    side.copy_from_gcc("-print-prog-name=cc1")?;
    side.copy(fixtures::path("programs/small_unit.c"))?;
    side.compile("asked")?;

    let mut rules = String::from("gate0: ; ./asked gate\n");
    let rounds = (ROUNDS_A_SECOND * length.as_secs_f64()).ceil() as usize;
    for round in 1..=rounds {
        let jobs = Vec::from_iter((0..JOBS).map(|job| format!("job{round}-{job}"))).join(" ");
        let compile = "./gcc -B./ -O1 -pipe -c small_unit.c -o /dev/null";
        writeln!(rules, "{jobs}: gate{} ; {compile}", round - 1)?;
        writeln!(rules, "gate{round}: {jobs} ; ./asked gate")?;
    }
    fs::write(side.path("Makefile"), rules)?;

    let mut make = side.command(&[], "make");
    make.env_remove("MAKEFLAGS").args(["--silent", "--no-builtin-rules"]);
    make.arg(format!("--jobs={JOBS}")).arg(format!("gate{rounds}"));
    Asked::start(side, make)
}
