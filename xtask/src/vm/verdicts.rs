//! Tallies the lines of `fixtures/guest/run-checks`. A check without a verdict has not passed.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};

pub struct Verdicts<'a> {
    passed: BTreeMap<&'a str, Option<bool>>,
}

impl<'a> Verdicts<'a> {
    pub fn expecting(checks: &'a [String]) -> Self {
        Self { passed: checks.iter().map(|check| (check.as_str(), None)).collect() }
    }

    pub fn read(&mut self, line: &str) {
        if let Some((name, verdict)) =
            line.strip_prefix("check ").and_then(|it| it.split_once(": "))
            && let Some(passed) = self.passed.get_mut(name)
        {
            *passed = Some(verdict.starts_with("ok"));
        }
    }

    pub fn are_complete(&self) -> bool {
        self.passed.values().all(Option::is_some)
    }

    pub fn require_all_passed(&self) -> Result<()> {
        let faults = self.passed.iter().filter_map(|(name, passed)| match passed {
            Some(true) => None,
            Some(false) => Some(format!("{name} failed")),
            None => Some(format!("{name} did not run")),
        });
        let faults: Vec<_> = faults.collect();
        ensure!(faults.is_empty(), "{}", faults.join(", "));
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_check_passes_only_by_its_own_verdict() {
        let checks = ["good", "bad", "silent"].map(String::from);
        let mut verdicts = Verdicts::expecting(&checks);
        for line in ["check good: ok (1 s)", "check bad: FAILED (2 s)", "    check silent: ok"] {
            verdicts.read(line);
        }
        let faults = verdicts.require_all_passed().unwrap_err().to_string();
        assert_eq!(faults, "bad failed, silent did not run");
    }
}
