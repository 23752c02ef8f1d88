//! Marks the profiles whose process has exited while no daemon was following it. Without the mark,
//! its live bytes would seem to last for ever.

use std::collections::BTreeMap;
use std::fs;
use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::Result;
use profiler_capture::process;
use profiler_profile::export;
use profiler_profile::history::{Time, exit_mark_of};
use profiler_profile::snapshot::{Ending, Snapshot};

use super::folders;

/// By snapshot file: the pid and the start of each process that is no longer followed.
#[derive(Default)]
pub struct UnseenExits(BTreeMap<PathBuf, (u32, u64)>);

impl UnseenExits {
    /// Adds what earlier daemons have left. Reports tell of a reboot by the boot id.
    pub fn add_stored(&mut self, profiles: &Path) {
        let boot_id = procfs::sys::kernel::random::boot_id().ok();
        for file in folders(profiles).map(|folder| export::snapshot_in(&folder)) {
            if let Ok(Snapshot { process, capture, .. }) = Snapshot::read_head(&file)
                && matches!(capture.ending, Ending::Running | Ending::Detached)
                && Some(process.boot_id) == boot_id
                && !exit_mark_of(&file).exists()
            {
                self.0.insert(file, (process.pid, process.start_ticks));
            }
        }
    }

    pub fn note_written(&mut self, file: &Path, Snapshot { process, capture, .. }: &Snapshot) {
        match capture.ending {
            Ending::Detached => self.0.insert(file.to_owned(), (process.pid, process.start_ticks)),
            _ => self.0.remove(file),
        };
    }

    /// A mark that cannot be written is tried again.
    pub fn mark(&mut self, now: Time) {
        self.0.retain(|file, &mut (pid, start_ticks)| {
            let runs = match process::stat(pid) {
                Ok(stat) => stat.starttime == start_ticks && stat.state != 'Z',
                Err(_) => process::exists(pid),
            };
            file.exists() && (runs || write_mark(file, now).is_err())
        });
    }
}

fn write_mark(snapshot_file: &Path, now: Time) -> Result<()> {
    let mark = exit_mark_of(snapshot_file);
    export::write_atomically(&mark, |out| writeln!(out, "{}", now.0))?;
    // The profile's age is that of its newest file.
    Ok(fs::File::open(mark)?.set_modified(snapshot_file.metadata()?.modified()?)?)
}
