//! The daemon's store with several users and on a full disk, and files that are written across mounts.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::symlink;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use nix::sched::{CloneFlags, unshare};
use nix::sys::signal::Signal;
use nix::unistd::setresuid;

use crate::support::{Daemon, Lab, Ledger, Profile, Service, memprofd, run, until};

/// A mount that only this thread and its children see.
struct Mount(PathBuf);

impl Mount {
    fn new(arguments: &[&str], at: PathBuf) -> Self {
        unshare(CloneFlags::CLONE_NEWNS).unwrap();
        run(Command::new("mount").args(["--make-rprivate", "/"]));
        run(Command::new("mount").args(arguments).arg(&at));
        Self(at)
    }

    fn small_disk(at: PathBuf) -> Self {
        fs::create_dir_all(&at).unwrap();
        Self::new(&["-t", "tmpfs", "-o", "size=2m", "small"], at)
    }

    fn fill(&self) {
        let mut filler = File::create(self.0.join("filler")).unwrap();
        let error = io::copy(&mut io::repeat(0), &mut filler).unwrap_err();
        assert_eq!(error.kind(), io::ErrorKind::StorageFull);
    }

    fn make_room(&self) {
        fs::remove_file(self.0.join("filler")).unwrap();
    }
}

impl Drop for Mount {
    fn drop(&mut self) {
        let _ = Command::new("umount").arg("--lazy").arg(&self.0).status();
    }
}

fn probed(program: &Path, daemon: &Daemon) -> Service {
    let service = Service::start(program);
    daemon.await_state(service.pid(), "probed");
    service
}

/// Lets it allocate once more, and exit.
fn end(mut service: Service) -> (u32, Ledger) {
    let ended = (service.pid(), service.keep_blocks());
    service.0.finish().succeeded();
    ended
}

fn await_failure(daemon: &Daemon) {
    until(|| daemon.metric(&["write_failures_total"]).filter(|&failures| failures > 0.0));
}

fn await_last_profile(daemon: &Daemon, (pid, truth): &(u32, Ledger)) {
    let is_last = |it: &Profile| it.pid == *pid && it.ending == "exited";
    until(|| daemon.stored().into_iter().find(is_last)).assert_true_to(truth);
}

fn merged_allocations(lab: &Lab) -> u64 {
    allocations_in(&lab.path("state/builds"))
}

fn allocations_in(path: &Path) -> u64 {
    let report = run(memprofd().args(["report", "--format", "json"]).arg(path)).stdout;
    let report: serde_json::Value = serde_json::from_str(&report).unwrap();
    report["processes"][0]["alloc_count"].as_u64().unwrap()
}

#[test]
fn a_build_takes_in_other_users_when_a_reload_names_them() {
    let lab = Lab::new();
    let (config, program) = (lab.path("memprofd.toml"), lab.build("gcc", "service.c"));
    fs::write(&config, "").unwrap();
    let daemon = Daemon::start(&lab, &["--config", config.to_str().unwrap()]);

    let mut drops_root = probed(&program, &daemon);
    drops_root.obey('u');
    drops_root.keep_blocks();
    daemon.snapshot(drops_root.pid());
    end(drops_root);

    let mut command = Command::new(&program);
    // SAFETY: the closure makes one system call, which gives the ids of a set-user-ID program.
    unsafe { command.pre_exec(|| Ok(setresuid(4343.into(), 0.into(), 0.into())?)) };
    let mut set_user_id = Service::start_with(&mut command);
    daemon.await_state(set_user_id.pid(), "probed");
    set_user_id.keep_blocks();
    daemon.snapshot(set_user_id.pid());
    end(probed(&program, &daemon));

    let build = fs::read_dir(lab.path("state/builds")).unwrap().next().unwrap().unwrap().path();
    let await_merge = |users: &str, allocations| {
        let has_users = || fs::read_to_string(build.join("merged-users")).unwrap() == users;
        until(|| (has_users() && merged_allocations(&lab) == allocations).then_some(()));
    };
    await_merge("4242\n", 200);
    for (list, users, allocations) in
        [("'all'", "0\n4242\n4343\n", 400), ("'root', 4343", "0\n4343\n", 200)]
    {
        fs::write(&config, format!("merge_users = [{list}]")).unwrap();
        daemon.process.signal(Signal::SIGHUP);
        await_merge(users, allocations);
    }
    assert!(daemon.stop().stderr.contains("leaves out uid 4343"));
}

#[test]
fn last_profiles_that_meet_a_full_disk_are_written_once_there_is_room() {
    let lab = Lab::new();
    let (disk, program) = (Mount::small_disk(lab.path("state")), lab.build("gcc", "service.c"));
    let daemon = Daemon::start(&lab, &[]);
    let [mut stored, unstored] = [(); 2].map(|()| probed(&program, &daemon));
    stored.keep_blocks();
    daemon.snapshot(stored.pid());

    disk.fill();
    let ended = [stored, unstored].map(end);
    until(|| fs::read_dir(lab.path("run/unwritten")).ok()?.flatten().nth(1));
    disk.make_room();
    ended.iter().for_each(|it| await_last_profile(&daemon, it));
    daemon.stop();
    assert_eq!(merged_allocations(&lab), 300);
}

#[test]
fn the_history_leaves_the_end_of_a_disk_free_but_keeps_the_last_snapshot_before_an_exit() {
    let lab = Lab::new();
    let disk = Mount::small_disk(lab.path("state"));
    let daemon = Daemon::start(&lab, &[]);
    let mut service = probed(&lab.build("gcc", "service.c"), &daemon);
    service.keep_blocks();
    let folder = run(daemon.client("snapshot").arg(service.pid().to_string())).stdout;
    let earlier =
        || fs::read_dir(Path::new(folder.trim()).join("heap.history")).map_or(0, Iterator::count);
    disk.fill();
    let filler = File::options().write(true).open(disk.0.join("filler")).unwrap();
    filler.set_len(filler.metadata().unwrap().len() - (96 << 10)).unwrap();
    service.keep_blocks();
    daemon.snapshot(service.pid());
    assert_eq!(earlier(), 0);
    await_last_profile(&daemon, &end(service));
    assert_eq!(earlier(), 1);
    assert!(daemon.stop().stderr.contains("will have a gap: the disk is nearly full"));
}

#[test]
fn they_outlive_a_daemon_that_is_stopped_or_killed_meanwhile() {
    for signal in [Signal::SIGTERM, Signal::SIGKILL] {
        let lab = Lab::new();
        let disk = Mount::small_disk(lab.path("state"));
        let daemon = Daemon::start(&lab, &[]);
        let service = probed(&lab.build("gcc", "service.c"), &daemon);
        disk.fill();
        let ended = end(service);
        await_failure(&daemon);
        daemon.process.signal(signal);
        daemon.process.finish();

        disk.make_room();
        let daemon = Daemon::start(&lab, &[]);
        await_last_profile(&daemon, &ended);
        daemon.stop();
        assert_eq!(merged_allocations(&lab), 100);
    }
}

#[test]
fn a_stop_on_a_full_disk_trades_derived_files_for_a_snapshot_so_a_reboot_loses_nothing() {
    let lab = Lab::new();
    let disk = Mount::small_disk(lab.path("state"));
    let daemon = Daemon::start(&lab, &[]);
    let mut service = probed(&lab.build("gcc", "service.c"), &daemon);
    service.keep_blocks();
    let folder = run(daemon.client("snapshot").arg(service.pid().to_string())).stdout;
    disk.fill();
    let ended = end(service);
    await_failure(&daemon);
    daemon.stop();
    fs::remove_dir_all(lab.path("run")).unwrap();

    disk.make_room();
    let daemon = Daemon::start(&lab, &[]);
    await_last_profile(&daemon, &ended);
    daemon.stop();
    assert_eq!(run(memprofd().args(["verify", folder.trim()])).stdout.matches(": ok").count(), 3);
    assert_eq!(merged_allocations(&lab), 200);
}

#[test]
fn record_saves_a_snapshot_elsewhere_if_its_disk_fills() {
    let lab = Lab::new();
    let disk = Mount::small_disk(lab.output_dir());
    fs::create_dir(lab.path("spare")).unwrap();
    let mut record = lab.record_command(&[], &Command::new(lab.build("gcc", "service.c")));
    let mut service = Service::start_with(record.env("TMPDIR", lab.path("spare")));
    let truth = service.keep_blocks();
    disk.fill();
    let failed = service.0.finish();
    assert!(!failed.status.success() && failed.stderr.contains("/spare/memprofd-"), "{failed}");
    Profile::all_under(&lab.path("spare"))[0].assert_true_to(&truth);
}

#[test]
fn profiles_and_builds_may_be_on_different_mounts() {
    for mount in ["state/profiles", "elsewhere"] {
        let lab = Lab::new();
        let disk = Mount::small_disk(lab.path(mount));
        fs::create_dir_all(lab.path("state")).unwrap();
        if mount == "elsewhere" {
            symlink(&disk.0, lab.path("state/profiles")).unwrap();
        }
        fs::create_dir(disk.0.join("lost+found")).unwrap();
        let daemon = Daemon::start(&lab, &[]);
        let mut service = probed(&lab.build("gcc", "service.c"), &daemon);
        let truth = service.keep_blocks();
        daemon.snapshot(service.pid()).assert_true_to(&truth);
        daemon.stop();
        assert_eq!(merged_allocations(&lab), 100);
        assert!(disk.0.join("lost+found").exists());
    }
}

#[test]
fn an_output_may_be_on_another_mount_behind_a_link_or_a_mount_itself() {
    let lab = Lab::new();
    let disk = Mount::small_disk(lab.output_dir());
    let count = lab.record(&lab.build("gcc", "functions.c")).profile.alloc_count();
    let [plain, linked, bound] = ["plain", "linked", "bound"].map(|name| disk.0.join(name));
    symlink(&linked, lab.path("link")).unwrap();
    for file in [&bound, &lab.path("mount")] {
        fs::write(file, [0; 100_000]).unwrap();
    }
    let _mount = Mount::new(&["--bind", bound.to_str().unwrap()], lab.path("mount"));

    for (output, file) in
        [(&plain, &plain), (&lab.path("link"), &linked), (&lab.path("mount"), &bound)]
    {
        run(memprofd().args(["merge", "--format", "snapshot", "-o"]).args([output, &disk.0]));
        assert_eq!(allocations_in(file), count);
        run(memprofd().args(["report", "-o"]).args([output, &disk.0]));
        assert!(fs::read_to_string(file).unwrap().starts_with("== "));
    }
}
