//! The daemon is killed at random moments. `MEMPROFD_KILLS` sets how often.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::time::Duration;

use crate::support::{Daemon, Lab, Service, memprofd, run, until};

#[test]
fn no_kill_tears_a_file_loses_an_earlier_one_or_harms_a_target() {
    let kills = std::env::var("MEMPROFD_KILLS").map_or(10, |count| count.parse().unwrap());
    let lab = Lab::new();
    let program = lab.build("gcc", "service.c");
    let (mut quiet, mut busy) = (Service::start(&program), Service::start(&program));
    busy.0.send("b");
    let (mut random, mut stored) = (fastrand::Rng::with_seed(1), BTreeSet::<PathBuf>::new());
    let mut read_earlier = BTreeSet::new();
    let files = |pattern| glob::glob(lab.path(pattern).to_str().unwrap()).unwrap().flatten();
    for round in 0..kills {
        let daemon = Daemon::start(&lab, &["--interval", "100ms"]);
        // On a busy machine, every kill could otherwise come before the first write.
        if round % 2 == 0 {
            until(|| files("state/profiles/*/heap.snapshot").find(|it| !stored.contains(it)));
        }
        for _ in 0..random.u32(..300) {
            quiet.obey('k');
            // This sleep only makes the moment of the kill random. It waits for nothing.
            std::thread::sleep(Duration::from_micros(random.u64(..8000)));
        }
        drop(daemon);
        until(|| (!quiet.has_breakpoint() && !busy.has_breakpoint()).then_some(()));
        let latest = files("state/profiles/*/heap.*").filter(|it| it.is_file());
        let earlier = files("state/profiles/*/heap.history/*.earlier*");
        let now = BTreeSet::from_iter(latest.chain(files("state/builds/*/merged.*")));
        assert!(now.is_superset(&stored), "lost: {:?}", stored.difference(&now));
        for file in now.iter().filter(|it| !stored.contains(*it) || it.ends_with("merged.profdata"))
        {
            match file.ends_with("heap.pb.gz") {
                true => run(std::process::Command::new("gzip").arg("--test").arg(file)),
                false => run(memprofd().arg("verify").arg(file)),
            };
        }
        // Thinning may delete these, but none may be torn.
        for file in earlier.filter(|it| read_earlier.insert(it.clone())) {
            run(memprofd().arg("report").arg(file));
        }
        stored = now;
    }
    assert!(stored.len() >= kills, "only {} files were written", stored.len());
    busy.obey('\n');
    quiet.0.finish().succeeded();
}
