//! A barrier that holds the copies until all have reached it and memprofd has probed them.
//!
//! A copy waits by reading the FIFO `gate` in its folder, which any program can do.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::Result;

const MAX_WAIT_FOR_PROBES: Duration = Duration::from_secs(60);

struct Gate {
    folder: PathBuf,
    /// Set while the copy is waiting.
    writer: Option<File>,
}

pub struct Gates {
    gates: Vec<Gate>,
    all_wait_since: Option<Instant>,
    /// Whether all copies have once been alive and probed at the same moment.
    pub have_met: bool,
    pub have_given_up: bool,
}

impl Gates {
    pub fn new(folders: &[PathBuf]) -> Self {
        let gates = folders.iter().map(|it| Gate { folder: it.clone(), writer: None }).collect();
        Self { gates, all_wait_since: None, have_met: false, have_given_up: false }
    }

    /// The processes that must be profiled: each copy's first process, and any that the copy
    /// listed.
    pub fn watched(&self) -> Result<Vec<Vec<u32>>> {
        self.gates.iter().map(|it| Ok([it.pids("pid")?, it.pids("watched")?].concat())).collect()
    }

    /// Sends each waiting copy an empty line. Some allocate for it, which an insertion needs.
    pub fn nudge(&self) {
        for mut writer in self.gates.iter().filter_map(|it| it.writer.as_ref()) {
            // A copy that has died is noticed elsewhere.
            let _ = writer.write_all(b"\n");
        }
    }

    pub fn tend(&mut self, has_probed: impl FnOnce(&[Vec<u32>]) -> Result<bool>) -> Result<()> {
        let mut has_lost_a_copy = false;
        for gate in &mut self.gates {
            gate.notice_reader()?;
            has_lost_a_copy |= gate.has_ended()?;
        }
        if !has_lost_a_copy {
            if self.gates.iter().any(|gate| gate.writer.is_none()) {
                return Ok(());
            }
            let since = *self.all_wait_since.get_or_insert_with(Instant::now);
            if has_probed(&self.watched()?)? {
                self.have_met = true;
            } else if since.elapsed() > MAX_WAIT_FOR_PROBES {
                self.have_given_up = true;
            } else {
                return Ok(());
            }
        }
        self.all_wait_since = None;
        self.gates.iter_mut().try_for_each(Gate::open)
    }
}

impl Gate {
    fn notice_reader(&mut self) -> Result<()> {
        if self.writer.is_none() {
            let mut options = File::options();
            match options.write(true).custom_flags(libc::O_NONBLOCK).open(self.folder.join("gate"))
            {
                Ok(writer) => self.writer = Some(writer),
                Err(error) if matches!(error.raw_os_error(), Some(libc::ENOENT | libc::ENXIO)) => {}
                Err(error) => return Err(error.into()),
            }
        }
        Ok(())
    }

    fn open(&mut self) -> Result<()> {
        if let Some(writer) = self.writer.take() {
            // Do this first, so that the copy can create its next gate and its children find none.
            fs::remove_file(self.folder.join("gate"))?;
            drop(writer);
        }
        Ok(())
    }

    fn has_ended(&self) -> Result<bool> {
        Ok(self.pids("pid")?.iter().any(|pid| !Path::new("/proc").join(pid.to_string()).exists()))
    }

    fn pids(&self, file: &str) -> Result<Vec<u32>> {
        let text = fs::read_to_string(self.folder.join(file)).or_else(empty_if_missing)?;
        Ok(text.split_whitespace().map(str::parse).collect::<Result<_, _>>()?)
    }
}

fn empty_if_missing(error: io::Error) -> io::Result<String> {
    if error.kind() == ErrorKind::NotFound { Ok(String::new()) } else { Err(error) }
}
