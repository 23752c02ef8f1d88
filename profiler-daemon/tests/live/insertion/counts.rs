//! Every way to an allocator leads through the sampler.

use std::process::Command;

use super::{
    assert_is_true, filtered, foretold, insert, leave, maps, obey, only_child, running, start,
};
use crate::fixtures::current_allocators;
use crate::support::{Daemon, Lab, Ledger, NOBODY, Profile, until};

/// One plugin's slots are replaced, and the loader binds those of one that comes later.
fn check(lab: &Lab, command: &mut Command) -> Profile {
    let mut last = None;
    for (before, after) in [("l", "rp"), ("", "lpr")] {
        let mut target = start(command);
        target.obey(before);
        let attach = insert(lab, target.pid());
        let truth = obey(&mut target, after);
        assert_is_true(last.insert(leave(lab, attach)), &truth);
        target.finish().succeeded();
    }
    last.unwrap()
}

#[test]
fn counts_are_true_with_lazy_binding_full_relro_and_other_ways_to_link() {
    let lab = Lab::new();
    for flags in
        [["-Wl,-z,lazy", "-pie"], ["-Wl,-z,now,-z,relro", "-fno-plt"], ["-fno-pie", "-no-pie"]]
    {
        let profile = check(&lab, &mut running(&lab, "g++", &flags));
        assert_eq!(profile.cut_stacks, 0);
        assert_eq!(profile.context_of("site_plugin").functions()[..2], ["take", "site_plugin()"]);
    }
}

#[test]
fn counts_are_true_on_musl() {
    let lab = Lab::new();
    let mut command = running(&lab, "musl-gcc", &[]);
    check(&lab, &mut command);
    check(&lab, &mut crate::fixtures::wrap(Command::new("/lib/ld-musl-x86_64.so.1"), &command));
}

#[test]
fn counts_are_true_under_each_shared_allocator_and_an_exception_passes() {
    let lab = Lab::new();
    let command = running(&lab, "g++", &[]);
    let debian = ["libjemalloc.so.2", "libtcmalloc_minimal.so.4", "libmimalloc.so.2"];
    let current = ["lib/libjemalloc.so", "lib/libtcmalloc.so", "lib/libmimalloc.so"];
    for library in debian.map(String::from).into_iter().chain(current.map(current_allocators)) {
        eprintln!("{library}");
        // Debian builds mimalloc as C, and its `new` then aborts where it should throw.
        let mut command = crate::fixtures::wrap(Command::new("env"), &command);
        command.envs((library == debian[2]).then_some(("NEW_ABORTS", "1")));
        let mut target = start(command.env("LD_PRELOAD", library));
        let attach = insert(&lab, target.pid());
        let truth = obey(&mut target, "rlp");
        assert_is_true(&leave(&lab, attach), &truth);
        target.finish().succeeded();
    }
}

#[test]
fn the_usual_filters_of_docker_and_systemd_are_no_obstacle() {
    let lab = Lab::new();
    for profile in ["docker", "systemd"] {
        let mut target = start(&mut filtered(&lab, profile, &running(&lab, "gcc", &[])));
        assert!(foretold(target.pid()).contains("can put the sampler into it"));
        let attach = insert(&lab, target.pid());
        let truth = obey(&mut target, "rlp");
        assert_is_true(&leave(&lab, attach), &truth);
        target.finish().succeeded();
    }
}

#[test]
fn libraries_that_compare_their_hooks_with_malloc_and_free_are_no_obstacle() {
    let lab = Lab::new();
    let mut command = running(&lab, "gcc", &[]);
    let mut target = start(command.env("LD_PRELOAD", "libxml2.so.2 libgnutls.so.30"));
    assert!(["libxml2", "libgnutls"].iter().all(|it| maps(target.pid()).contains(it)));
    let attach = insert(&lab, target.pid());
    let truth = obey(&mut target, "r");
    assert_is_true(&leave(&lab, attach), &truth);
}

#[test]
fn a_container_needs_nothing_that_can_be_written_and_no_root() {
    let lab = Lab::new();
    running(&lab, "musl-gcc", &[]);
    let script = format!(
        "mkdir -p root/lib && cp running running_plugin root && cp -L /lib/ld-musl-x86_64.so.1 root/lib
        chmod -R a+rX root && mount --bind root root && mount -o remount,ro,bind,nosuid root
        exec chroot --userspec {NOBODY}:{NOBODY} root /running /running_plugin"
    );
    let mut container = Command::new("unshare");
    container.args(["--mount", "--pid", "--net", "--kill-child", "sh", "-ec", &script]);
    let mut target = start(container.current_dir(lab.dir()));
    let attach = insert(&lab, only_child(target.pid()));
    let truth = obey(&mut target, "rlp");
    assert_is_true(&leave(&lab, attach), &truth);
    target.finish().succeeded();
}

#[test]
fn a_process_that_allocates_only_in_a_plugin_gets_it_too() {
    let lab = Lab::new();
    let mut target = start(running(&lab, "gcc", &[]).arg("busy-plugin"));
    let attach = insert(&lab, target.pid());
    let truth = obey(&mut target, "rp");
    assert_is_true(&leave(&lab, attach), &truth);
}

#[test]
fn a_free_by_an_old_address_is_a_counted_loss_and_no_leak() {
    let lab = Lab::new();
    let mut target = start(&mut running(&lab, "gcc", &[]));
    let mut attach = super::attach_with(&lab, target.pid(), "64KiB", "run");
    // Few of the blocks are samples, so few reuses of an address are.
    let attach = super::attached(attach.arg("--insert"));
    let truth = obey(&mut target, &"s".repeat(200));
    let profile = leave(&lab, attach);
    assert_eq!((&*profile.basis, profile.safeguards()), ("lower_bound", vec!["stale_pointer"]));
    let (measured, truth) =
        (Ledger::measured_in(&profile).of("site_stale"), truth.of("site_stale"));
    assert!(measured.alloc_bytes > truth.alloc_bytes / 2, "{measured:?}");
    assert_eq!(measured.live_bytes, 0);
    assert!(profile.context_of("site_stale").censored_count > 0);
}

#[test]
fn an_old_address_of_malloc_in_a_register_is_a_counted_loss() {
    let lab = Lab::new();
    let target = start(running(&lab, "gcc", &[]).arg("register"));
    leave(&lab, insert(&lab, target.pid()));
    let daemon = Daemon::start(&lab, &[]);
    daemon.await_state(target.pid(), "probed");
    let profile = until(|| Some(daemon.snapshot(target.pid())).filter(|it| it.lost_events > 0));
    assert_eq!((&*profile.basis, profile.safeguards()), ("lower_bound", vec!["stale_pointer"]));
}

#[test]
fn the_protection_of_every_page_is_as_before() {
    let lab = Lab::new();
    let target = start(&mut running(&lab, "gcc", &["-Wl,-z,now,-z,relro"]));
    let pages = |maps: String| {
        let of_line = |line: &str| {
            let (start, rest) = line.split_once('-').unwrap();
            let [start, end] = [start, &rest[..12]].map(|it| u64::from_str_radix(it, 16).unwrap());
            let protection = rest[13..17].to_owned();
            (start..end).step_by(4096).map(move |page| (page, protection.clone()))
        };
        Vec::from_iter(
            maps.lines().filter(|it| it.contains(" /") && !it.contains("memfd")).flat_map(of_line),
        )
    };
    let descriptors = || std::fs::read_dir(format!("/proc/{}/fd", target.pid())).unwrap().count();
    let before = (pages(maps(target.pid())), descriptors());
    leave(&lab, insert(&lab, target.pid()));
    assert_eq!((pages(maps(target.pid())), descriptors()), before);
}
