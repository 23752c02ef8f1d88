//! The whole loop of `examples/hints`: profile a plain build, rebuild, and see the hints arrive.

use std::process::Command;

use crate::fixtures;
use crate::support::{Lab, memprofd, run};

#[test]
fn of_two_contexts_through_one_new_only_the_untouched_one_is_hinted_cold() {
    let lab = Lab::new();
    let mut example = Command::new(fixtures::path("../examples/hints/run"));
    example.arg(lab.dir()).env("MEMPROFD", memprofd().get_program()).env("CXX", "clang++-22");
    let printed = run(&mut example).stdout;

    for line in ["plain hint archive none", "hinted hint archive 1", "hinted hint sessions 128"] {
        assert!(printed.lines().any(|it| it == line), "no {line:?} in:\n{printed}");
    }
    assert!(printed.contains("The cold hint arrives for"), "{printed}");
    let pages = |label| fixtures::figure::<u64>(&printed, label).unwrap();
    assert!(2 * pages("hinted pages") < pages("plain pages"), "{printed}");
}
