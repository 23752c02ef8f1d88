//! What the copies of a program have produced, as lines that must not depend on memprofd.

use std::fs;
use std::process::Command;

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};
use tempfile::TempDir;

#[derive(Default, Serialize, Deserialize)]
pub struct Results {
    copies: Vec<String>,
}

impl Results {
    pub fn add_copy(&mut self, lines: String) {
        self.copies.push(lines);
    }

    /// Whether this unprofiled run can serve as the baseline.
    pub fn ensure_sound(&self) -> Result<()> {
        for copy in &self.copies {
            let failed: Vec<&str> = marked(copy, "fail ").collect();
            ensure!(failed.is_empty(), "these failed:\n{}", failed.join("\n"));
            ensure!(marked(copy, "pass ").next().is_some(), "no test ran");
        }
        Ok(())
    }

    /// What each copy has done, such as `9 tests, 4000 transactions`.
    pub fn work(&self) -> String {
        let copy = self.copies.first().map_or("", String::as_str);
        let count = marked(copy, "pass ").chain(marked(copy, "fail ")).count();
        // A program that reports its work is not a test suite, so its verdicts are only our own
        // checks.
        match marked(copy, "did ").next() {
            Some(work) if count == 1 => format!("{work}, 1 check"),
            Some(work) => format!("{work}, {count} checks"),
            None => format!("{count} tests"),
        }
    }

    /// A unified diff, or `None` where the results are the same.
    pub fn difference(&self, profiled: &Self) -> Result<Option<String>> {
        if self.copies == profiled.copies {
            return Ok(None);
        }
        let folder = TempDir::new()?;
        let mut diff = Command::new("diff");
        diff.current_dir(folder.path()).arg("--unified=0");
        for (name, results) in [("alone", self), ("profiled", profiled)] {
            fs::write(folder.path().join(name), results.numbered())?;
            diff.args(["--label", name, name]);
        }
        Ok(Some(String::from_utf8_lossy(&diff.output()?.stdout).into_owned()))
    }

    fn numbered(&self) -> String {
        let copies = (1..).zip(&self.copies);
        copies
            .flat_map(|(n, copy)| copy.lines().map(move |it| format!("copy {n}: {it}\n")))
            .collect()
    }
}

fn marked<'a>(lines: &'a str, mark: &'a str) -> impl Iterator<Item = &'a str> {
    lines.lines().filter_map(move |line| line.strip_prefix(mark))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn results(copies: [&str; 2]) -> Results {
        Results { copies: copies.map(str::to_owned).into() }
    }

    #[test]
    fn a_run_that_fails_or_tests_nothing_is_no_truth() {
        assert!(results(["pass a\nskip b\n", "pass a\nskip b\n"]).ensure_sound().is_ok());
        assert!(results(["pass a\n", "pass a\nfail b\n"]).ensure_sound().is_err());
        assert!(results(["pass a\n", "skip a\nexit 0\n"]).ensure_sound().is_err());
    }

    #[test]
    fn a_change_in_one_copy_is_shown() {
        let alone = results(["pass a\n", "pass a\n"]);
        assert_eq!(alone.difference(&alone).unwrap(), None);
        let diff = alone.difference(&results(["pass a\n", "skip a\n"])).unwrap().unwrap();
        assert!(diff.ends_with("-copy 2: pass a\n+copy 2: skip a\n"), "{diff}");
    }
}
