//! Reading the seccomp filters of running processes.

use std::path::PathBuf;
use std::process::Command;
use std::{env, fs, thread};

use libc::*;
use profiler_capture::process;
use profiler_capture::seccomp::{Call, Filters, Outcome};

use crate::support::{Lab, Process, run, until};

const KILLS: Outcome = Outcome::Harms("would kill the process");

struct Programs {
    _lab: Lab,
    filtered: PathBuf,
    threads: PathBuf,
}

impl Programs {
    fn build() -> Self {
        let lab = Lab::new();
        let filtered = lab.build_with("gcc", "filtered.c", &["-lseccomp"]);
        Self { filtered, threads: lab.build("gcc", "filtered_threads.c"), _lab: lab }
    }

    /// Runs the fixture with these threads, under these profiles.
    fn start(&self, profiles: &[&str], threads: &[&str]) -> Process {
        self.start_in(&mut Command::new("env"), profiles, threads)
    }

    fn start_in(&self, outer: &mut Command, profiles: &[&str], threads: &[&str]) -> Process {
        for profile in profiles {
            outer.arg(&self.filtered).arg(profile);
        }
        let mut process = Process::start(outer.arg(&self.threads).args(threads));
        process.await_stdout("ready");
        process
    }

    /// Also checks the count against the kernel's, and that the process ends well.
    fn filters(&self, profiles: &[&str], threads: &[&str]) -> Filters {
        let target = self.start(profiles, threads);
        let filters = Filters::of(target.pid()).unwrap();
        let counts = process::threads(target.pid()).into_iter().map(process::seccomp_filters);
        assert_eq!(Some(filters.count()), counts.max());
        target.finish().succeeded();
        filters
    }
}

fn call(number: i64) -> Call {
    Call { name: "call", number, arguments: [None; 6] }
}

fn call_with(number: i64, position: usize, value: c_int) -> Call {
    let mut call = call(number);
    call.arguments[position] = Some(value as u64);
    call
}

#[test]
fn dockers_and_systemds_filters_allow_code_to_be_mapped_from_a_memfd() {
    let programs = Programs::build();
    let [docker, systemd] = ["docker", "systemd"].map(|it| programs.filters(&[it], &["plain"]));
    let (allowed, fails) = (Outcome::Allowed, Outcome::Fails);
    for (call, expected) in [
        (call(SYS_memfd_create), [allowed, allowed]),
        (call(SYS_ftruncate), [allowed, allowed]),
        (call_with(SYS_fcntl, 1, F_ADD_SEALS), [allowed, allowed]),
        (call_with(SYS_mmap, 2, PROT_READ | PROT_EXEC), [allowed, allowed]),
        (call_with(SYS_mmap, 2, PROT_WRITE | PROT_EXEC), [allowed, fails]),
        (call(SYS_mmap), [allowed, fails]),
        (call_with(SYS_mprotect, 2, PROT_READ | PROT_EXEC), [allowed, fails]),
        (call_with(SYS_clone, 0, SIGCHLD), [allowed, allowed]),
        (call(SYS_clone), [fails, allowed]),
        (call(SYS_bpf), [fails, KILLS]),
    ] {
        assert_eq!([docker.outcome(&call), systemd.outcome(&call)], expected, "{call:?}");
    }
    assert_eq!((docker.count(), systemd.count()), (1, 3));
}

#[test]
fn every_filter_of_a_stack_is_read() {
    let programs = Programs::build();
    let filters = programs.filters(&["kill:memfd_create", "fail:ftruncate", "docker"], &[]);
    let outcomes =
        [SYS_memfd_create, SYS_ftruncate, SYS_close].map(|it| filters.outcome(&call(it)));
    assert_eq!(outcomes, [KILLS, Outcome::Fails, Outcome::Allowed]);

    for (kind, at_least) in [("largest", 7), ("deepest", 1000)] {
        let filters = programs.filters(&[], &[kind]);
        assert!(filters.count() >= at_least, "{kind}: {}", filters.count());
        let outcomes = [SYS_memfd_create, SYS_close].map(|it| filters.outcome(&call(it)));
        assert_eq!(outcomes, [KILLS, Outcome::Allowed]);
    }
}

#[test]
fn one_thread_among_many_decides() {
    let programs = Programs::build();
    for (kind, words) in
        [("kill", "kill the process"), ("strict", "strict"), ("dispatch", "Dispatch")]
    {
        for threads in [&["plain", kind, "plain"][..], &["plain", kind], &[kind, "leave"]] {
            let filters = programs.filters(&[], threads);
            let outcome = filters.outcome(&call(SYS_memfd_create));
            assert!(matches!(outcome, Outcome::Harms(it) if it.contains(words)), "{outcome:?}");
            assert!(!filters.is_empty());
        }
    }
    let filters = programs.filters(&["docker"], &["plain", "kill", "plain"]);
    assert_eq!((filters.outcome(&call(SYS_memfd_create)), filters.count()), (KILLS, 2));
}

#[test]
fn threads_that_come_and_go_hide_no_filter() {
    let programs = Programs::build();
    let target = programs.start(&["docker"], &["churn", "late", "churn"]);
    for _ in 0..50 {
        let filters = Filters::of(target.pid()).unwrap();
        let outcomes = [SYS_memfd_create, SYS_close].map(|it| filters.outcome(&call(it)));
        assert_eq!(outcomes, [KILLS, Outcome::Allowed]);
    }
    target.finish().succeeded();
}

#[test]
fn a_target_in_a_nested_namespace_is_read_and_its_neighbour_is_not() {
    let programs = Programs::build();
    let [plain, filtered] = [&[][..], &["kill"]].map(|threads| {
        let mut unshare = Command::new("unshare");
        programs.start_in(unshare.args(["--map-root-user", "--pid", "--kill-child"]), &[], threads)
    });
    let [of_plain, of_filtered] = [&plain, &filtered].map(|outer| {
        let child = fs::read_to_string(format!("/proc/{0}/task/{0}/children", outer.pid()));
        Filters::of(child.unwrap().trim().parse().unwrap()).unwrap()
    });
    assert!(of_plain.is_empty());
    assert_eq!(of_plain.outcome(&call(SYS_memfd_create)), Outcome::Allowed);
    assert_eq!(of_filtered.outcome(&call(SYS_memfd_create)), KILLS);
}

#[test]
fn the_same_holds_from_inside_a_pid_namespace() {
    let mut inside = Command::new("unshare");
    inside.args(["--pid", "--kill-child", "--mount-proc"]).arg(env::current_exe().unwrap());
    let tests = run(inside.arg("seccomp::a_target_in_a_nested_namespace_is_read"));
    assert!(tests.stdout.contains("1 passed"), "{tests}");
}

#[test]
fn only_a_filter_needs_bpf() {
    let programs = Programs::build();
    let targets = ["plain", "strict", "kill"].map(|kind| programs.start(&[], &["plain", kind]));
    let pids = targets.each_ref().map(Process::pid);
    let without_capabilities = thread::spawn(move || {
        let (version_3_of_this_thread, none) = ([0x2008_0522u32, 0], [0u32; 6]);
        // SAFETY: both arrays have the size that this version takes.
        assert_eq!(unsafe { syscall(SYS_capset, &version_3_of_this_thread, &none) }, 0);
        pids.map(Filters::of)
    });
    let [plain, strict, filtered] = without_capabilities.join().unwrap();
    assert!(plain.unwrap().is_empty());
    assert!(matches!(strict.unwrap().outcome(&call(SYS_close)), Outcome::Harms(_)));
    let error = format!("{:#}", filtered.unwrap_err());
    assert!(
        error.starts_with("cannot read the seccomp filters") && error.contains("BPF"),
        "{error}"
    );
}

#[test]
fn what_is_not_a_running_process_is_an_error() {
    let mut target = Programs::build().start(&[], &["kill"]);
    let pid = target.pid();
    let error = |pid| format!("{:#}", Filters::of(pid).unwrap_err());
    assert!(error(0).contains("no process"), "{}", error(0));
    assert!(error(process::threads(pid)[1]).contains("is a thread"));

    target.close_input();
    until(|| process::threads(pid).is_empty().then_some(()));
    assert!(error(pid).contains("has exited"), "{}", error(pid));
}
