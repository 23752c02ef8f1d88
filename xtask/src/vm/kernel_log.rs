//! Finds oopses, warnings and stalls in what a guest's kernel wrote to its console.

use anyhow::{Result, ensure};

/// `fixtures/guest/run-checks` logs this.
const START: &str = "guest-checks: starting";

/// Parts of the lines with which the kernel begins its reports.
const FAULTS: [&str; 17] = [
    "Oops",
    "BUG",
    "WARNING:",
    "[ cut here ]",
    "Kernel panic",
    "general protection",
    "detected stall",
    "expedited stall",
    "detected expedited",
    "kthread starved",
    "soft lockup",
    "LOCKUP",
    "blocked for more than",
    "BPF private stack",
    "verifier bug",
    "uprobe: ",
    "ref_ctr",
];

/// The number of the first line that reports a fault. A log that the checks never reached is an
/// error, since an empty one would pass.
pub fn first_fault(lines: &[&str]) -> Result<Option<usize>> {
    // At boot, the kernel warns in capitals of the emulated processor's side channels.
    let is_fault =
        |line: &&str| FAULTS.iter().any(|it| line.contains(it)) && !line.contains("hw-vuln");
    let fault = lines.iter().position(is_fault);
    let has_started = lines.iter().any(|line| line.contains(START));
    ensure!(has_started || fault.is_some(), "the kernel's log lacks `{START}`");
    Ok(fault)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_kind_of_report_is_a_fault() {
        for report in [
            "[ 21.1] BUG: kernel NULL pointer dereference, address: 0000000000000000",
            "[ 21.1] WARNING: CPU: 0 PID: 1 at kernel/events/uprobes.c:1",
            "[ 21.1] rcu: INFO: rcu_preempt detected stalls on CPUs/tasks:",
            "[ 21.1] rcu: INFO: rcu_preempt self-detected stall on CPU",
            "[ 21.1] INFO: task unlink:77 blocked for more than 120 seconds.",
            "[ 21.1] uprobe: app:9 failed to handle uretprobe, sending SIGILL.",
        ] {
            assert_eq!(first_fault(&[START, report]).unwrap(), Some(1), "{report}");
        }
    }

    #[test]
    fn a_quiet_log_passes_but_an_empty_one_does_not() {
        let oom_kill = "[ 9.9] Memory cgroup out of memory: Killed process 7 (leak)";
        assert_eq!(first_fault(&[START, oom_kill]).unwrap(), None);
        assert!(first_fault(&[]).is_err());
    }
}
