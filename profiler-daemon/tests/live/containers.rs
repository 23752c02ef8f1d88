//! Targets in namespaces of their own, with files of their own.

use std::process::Command;

use crate::support::{Daemon, Lab, Ledger, Process, Service, memprofd, run, until};

/// Returns the pid of the only child of a process.
fn child_of(pid: u32) -> u32 {
    std::fs::read_to_string(format!("/proc/{pid}/task/{pid}/children"))
        .unwrap()
        .trim()
        .parse()
        .unwrap()
}

#[test]
fn a_target_on_overlayfs_with_its_own_libc_and_namespaces_is_profiled_from_outside() {
    let lab = Lab::new();
    lab.build("musl-gcc", "service.c");
    let script = "mkdir -p lower/lib layers root && mv service lower/ && mount -t tmpfs none layers
        cp -L /lib/ld-musl-x86_64.so.1 lower/lib/ && mkdir layers/upper layers/work
        mount -t overlay -o lowerdir=lower,upperdir=layers/upper,workdir=layers/work none root
        exec chroot root /service";
    let mut container = Command::new("unshare");
    container.args(["--map-root-user", "--mount", "--pid", "--kill-child", "sh", "-ec", script]);
    let mut service = Service::start_with(container.current_dir(lab.dir()));
    let pid = child_of(service.pid());

    let mut attach = memprofd();
    attach.args(["attach", "--exact", &pid.to_string(), "-o"]).arg(lab.output_dir());
    let mut attach = Process::start(&mut attach);
    attach.await_stderr("memprofd: attached");
    let truth = service.keep_blocks();
    service.0.finish().succeeded();
    attach.finish().succeeded();

    let profile = lab.profile();
    profile.assert_true_to(&truth);
    assert_eq!((profile.pid, profile.inner_pid), (pid, 1));
}

#[test]
fn the_symbolizer_stays_inside_a_limit_that_would_kill_its_whole_container() {
    let lab = Lab::new();
    let program = lab.build("g++", "wrapped_containers.cc");
    let finds_lines = |kills_all: &str, limit: &str| {
        let script = format!(
            r#"mount -t tmpfs none /sys/fs/cgroup; cd /sys/fs/cgroup
            echo {kills_all} >memory.oom.group; echo {limit} >memory.max; exec "$@""#
        );
        let mut doctor = Command::new("unshare");
        doctor.args(["--mount", "sh", "-ec", &script, "sh"]).arg(memprofd().get_program());
        run(doctor.arg("doctor").arg(&program)).stdout.contains("ok       debug info")
    };
    assert!(!finds_lines("1", "1048576"));
    assert!(
        finds_lines("0", "1048576") && finds_lines("1", "max") && finds_lines("1", "2147483648")
    );
}

#[test]
fn equal_inode_numbers_on_two_file_systems_are_not_confused() {
    let lab = Lab::new();
    lab.build_with("gcc", "functions.c", &["-static"]);
    lab.build_with("musl-gcc", "family.c", &["-static"]);
    let script = r#"for name in functions family; do
            mkdir $name.d && mount -t tmpfs none $name.d && cp $name $name.d/program
        done
        test "$(stat -c %i functions.d/program)" = "$(stat -c %i family.d/program)"
        functions.d/program >functions.out & family.d/program >family.out; wait"#;
    let mut both = Command::new("unshare");
    both.args(["--mount", "sh", "-ec", script]);
    run(lab.record_command(&[], &both).current_dir(lab.dir()));

    let profiles = lab.profiles();
    for name in ["functions", "family"] {
        let truth =
            Ledger::printed_in(&std::fs::read_to_string(lab.path(&format!("{name}.out"))).unwrap());
        let program = lab.path(&format!("{name}.d/program"));
        profiles.iter().find(|it| it.exe == program).unwrap().assert_true_to(&truth);
    }
}

#[test]
fn containers_of_one_image_share_the_cap_on_links_and_a_copy_of_the_image_does_not() {
    let lab = Lab::new();
    lab.build("gcc", "service.c");
    for image in ["image", "copy"] {
        std::fs::create_dir(lab.path(image)).unwrap();
        crate::fixtures::copy_libc(&lab.path(image)).unwrap();
    }
    std::fs::create_dir(lab.path("root")).unwrap();
    let script = "mount -t tmpfs none root && mkdir root/upper root/work root/lib
        mount -t overlay -o lowerdir=$0,upperdir=root/upper,workdir=root/work none root/lib
        LD_LIBRARY_PATH=root/lib exec ./service";
    let [copy, containers @ ..] = ["copy", "image", "image", "image"].map(|image| {
        let mut container = Command::new("unshare");
        container.args(["--mount", "sh", "-ec", script, image]).current_dir(lab.dir());
        Service::start_with(&mut container)
    });
    let daemon = Daemon::start(&lab, &["--max-links", "2"]);
    until(|| {
        let entries = daemon.processes();
        let probed = entries.iter().filter(|it| it["state"] == "probed");
        let (copies, others): (Vec<_>, Vec<_>) = probed.partition(|it| it["pid"] == copy.pid());
        assert!(others.len() <= 2, "{entries:?}");
        let have_had_turns = entries.iter().filter(|it| it["windows"].as_u64() > Some(0)).count();
        (have_had_turns > containers.len() && (copies.len(), others.len()) == (1, 2)).then_some(())
    });
}
