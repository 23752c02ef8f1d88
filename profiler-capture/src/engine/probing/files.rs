//! Follows the files that a process maps and unmaps, and whether they can be probed safely.

use std::collections::BTreeSet;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::{Context, Result};
use profiler_common::slot::MAX_ALLOCATOR_FILES;

use super::{Hold, Probing};
use crate::process::{MappedFile, Mapping};
use profiler_profile::file::FileId;
use profiler_profile::snapshot::Safeguard;

/// A file with the offsets at which it may have breakpoints.
pub struct ProbedFile {
    pub file: Arc<MappedFile>,
    pub offsets: BTreeSet<u64>,
}

impl Probing {
    pub fn probes_executable(&self) -> bool {
        self.files_of(self.source()).any(|file| file.id == self.exe)
    }

    /// Why it must get no probes, if that is so.
    pub fn refusal(&self) -> Option<Safeguard> {
        let is_traced = self.slot.is_traced.load(Relaxed) != 0;
        let was_ever_moved = self.linking.was_ever_moved(self.exe);
        self.risks.refusal(self.probes_executable(), is_traced, was_ever_moved)
    }

    pub fn safeguards(&self) -> BTreeSet<Safeguard> {
        self.risks.safeguards.iter().copied().chain(self.refusal()).collect()
    }

    /// Takes every probe off for good, where calls would be missed anyway.
    pub fn give_up(&mut self, reason: Safeguard) {
        if self.risks.abandoned_for.replace(reason).is_none() {
            self.slot.lost.late_probes.fetch_add(1, Relaxed);
            self.pause();
        }
    }

    pub fn note_moved_code(&mut self, path: &Path, executable: &Arc<MappedFile>) {
        self.linking.note_moved(executable.id);
        // It may have moved before the first reading of the mappings.
        let _too_many = self.add_allocator(path, executable);
        if self.probes_executable() {
            self.give_up(Safeguard::CodeMoved);
        }
    }

    pub fn probed_files(&self) -> Vec<ProbedFile> {
        let probed = |file: &Arc<MappedFile>| {
            let (own, usual) = (self.points(file), self.linking.registry.search(file));
            // A child inherits its parent's breakpoints, whatever its own would be.
            let lists = [&own.sites, &usual.sites, &own.usdt_probes, &own.wider, &own.narrower];
            let offsets = lists.into_iter().flatten().map(|site| site.file_offset).collect();
            ProbedFile { file: Arc::clone(file), offsets }
        };
        self.allocators().map(probed).collect()
    }

    /// If the file has something to probe: its index, and whether it is new.
    fn add_allocator(
        &mut self,
        path: &Path,
        file: &Arc<MappedFile>,
    ) -> Result<Option<(usize, bool)>> {
        let points = self.points(file);
        self.maps_go_code |= points.is_go;
        self.risks.note_file((file.id, path, points), file.id == self.exe);
        if points.is_empty() {
            return Ok(None);
        }
        let known = self.position(file.id);
        let index = known.or_else(|| self.allocators.iter().position(Option::is_none));
        let index =
            index.with_context(|| format!("it maps more than {MAX_ALLOCATOR_FILES} allocators"))?;
        self.allocators[index] = Some(Arc::clone(file));
        Ok(Some((index, known.is_none())))
    }

    fn position(&self, file: FileId) -> Option<usize> {
        self.allocators.iter().position(|it| it.as_ref().is_some_and(|it| it.id == file))
    }

    /// Lets go of a file that is no longer mapped. A link would keep it on the disk too.
    pub fn forget(&mut self, file: FileId) {
        self.risks.forget_file(file);
        let Some(index) = self.position(file) else { return };
        self.allocators[index] = None;
        self.slot.allocator_code[index].iter().rev().for_each(|bound| bound.store(0, Relaxed));
        self.unlink_files(|it| it == file);
    }

    /// The window stays open.
    pub fn unlink_files(&mut self, is_chosen: impl Fn(FileId) -> bool) {
        let Some(linked) = &mut self.linked else { return };
        for (file, links) in linked.files.extract_if(.., |(it, _)| is_chosen(it.id)) {
            file.linked_processes.fetch_sub(1, Relaxed);
            self.forgotten.push(file.id);
            self.linking.close(links, Vec::new(), Arc::clone(&self.slot));
        }
    }

    /// A tracer removes a plugin's probes before it can be loaded again.
    pub(super) fn spares(&self, file: FileId) -> bool {
        self.slot.is_traced.load(Relaxed) == 0 && self.risks.is_plugin(file)
    }

    pub fn is_unlinking_any_file(&self) -> bool {
        !self.forgotten.is_empty() && self.is_unlinking()
    }

    pub fn is_unlinking_file(&mut self, file: FileId) -> bool {
        if !self.is_unlinking() {
            self.forgotten.clear();
        }
        self.forgotten.contains(&file)
    }

    /// Takes note of a mapping, and probes the allocator in its file if there is one.
    pub fn consider(&mut self, mapping: &Mapping, file: &Arc<MappedFile>) -> Result<()> {
        let added = self.add_allocator(&mapping.path, file)?;
        if let Some(reason) = self.refusal().filter(|_| self.is_on()) {
            self.give_up(reason);
        }
        let Some((index, is_new)) = added else { return Ok(()) };
        let [start, end] = &self.slot.allocator_code[index];
        // A file may be mapped in several parts.
        if end.load(Relaxed) == 0 || mapping.start < start.load(Relaxed) {
            start.store(mapping.start, Relaxed);
        }
        end.fetch_max(mapping.end, Relaxed);
        if !is_new || !self.is_on() {
            return Ok(());
        }
        // Blocks that one source has reported would not be ended by the other.
        if self.is_deferred()
            || (self.hold == Hold::Starting && self.best_source(&self.method) != self.source())
        {
            self.unlink(Vec::new());
            self.link_files()?;
        } else {
            self.link_file(Arc::clone(file))?;
        }
        let is_late =
            self.hold == Hold::None && self.files_of(self.source()).any(|it| it.id == file.id);
        self.slot.lost.late_probes.fetch_add(is_late.into(), Relaxed);
        Ok(())
    }
}
