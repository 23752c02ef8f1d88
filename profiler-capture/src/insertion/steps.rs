//! The writes of an insertion, in their order.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use profiler_common::shim::insertion::{Patch, Setup, VERSION};
use profiler_profile::elf::Import;

use super::bootstrap::Diversion;
use super::checks;
use super::control::Control;
use super::loader::Loaded;
use super::memory::Memory;
use super::plan::{Insertion, patiently};
use super::slots::Slots;
use crate::arch::stub::{ENTER, ERROR_BYTE, MAP};
use crate::process::{self, Mapping};

/// A thread that has looked a symbol up just before it changed gets this long to fill its slot.
const BINDING_TIME: Duration = Duration::from_millis(10);

/// If no file of the program's start has called the allocator for this long, its plugins may.
const PLUGINS_AFTER: Duration = Duration::from_secs(1);

/// Called while the process has not done its part, with the time so far. An error ends the insertion.
pub type Waiting<'a> = &'a mut dyn FnMut(Duration) -> Result<()>;

impl Insertion {
    /// Leaves the sampler in the process, asleep.
    pub fn carry_out(self, waiting: Waiting) -> Result<()> {
        wait_until(waiting, || Ok(self.memory.try_lock()))?;
        let mut waiting = |time| self.check_filters().and_then(|()| waiting(time));
        let control = self.make_ready(&mut waiting).inspect_err(|_| _ = self.disarm())?;
        // The sampler takes these at its next sample.
        if control.is_idle(&self.memory)? {
            control.queue(&self.memory, &self.slots_to_replace(control)?)?;
        }
        Ok(())
    }

    fn make_ready(&self, waiting: Waiting) -> Result<Control> {
        let control = match self.state()? {
            (ENTER, base) => self.sampler_at(base)?.1,
            _ => self.load(waiting)?,
        };
        control.forget_patcher_of_parent(&self.memory, self.info.inner_pid)?;
        if control.status(&self.memory)?.is_ready == 0 {
            self.redirect(control, waiting)?;
        }
        Ok(control)
    }

    /// The stub's command, and the rest of its word.
    fn state(&self) -> Result<(u8, u64)> {
        // A read can be torn too.
        loop {
            let word = self.memory.word(self.bootstrap.state)?;
            if self.memory.word(self.bootstrap.state)? == word {
                return Ok((word as u8, word & !0xff));
            }
        }
    }

    fn check_filters(&self) -> Result<()> {
        let filters = process::seccomp_filters(self.info.pid);
        ensure!(filters <= self.filters, "it has just installed a seccomp filter; try again");
        Ok(())
    }

    fn command(&self, command: u8) -> Result<()> {
        self.check_filters()?;
        self.memory.write(self.bootstrap.state, &[command])
    }

    /// Until the sampler is ready, it then does nothing more.
    fn disarm(&self) -> Result<()> {
        let (command, result) = self.state()?;
        let is_unready = || self.sampler_at(result).is_ok_and(|it| !it.1.is_ready(self.info.pid));
        if (command == MAP && result << 8 == 0) || (command == ENTER && is_unready()) {
            self.memory.write(self.bootstrap.state, &[0])?;
        }
        Ok(())
    }

    /// Its code, and its control block.
    fn sampler_at(&self, base: u64) -> Result<(Mapping, Control)> {
        let code =
            process::executable_mappings(self.info.pid)?.into_iter().find(|it| it.start == base);
        let control = code.as_ref().and_then(Control::after);
        code.zip(control).context("the last word of its stack is in use")
    }

    /// Has a thread map the sampler, fills that in, and leads the triggers there.
    fn load(&self, waiting: Waiting) -> Result<Control> {
        let (Self { memory, bootstrap, image, loader, .. }, pid) = (self, self.info.pid);
        let (command, result) = self.state()?;
        let has_failed = |result: u64| result.to_le_bytes()[ERROR_BYTE] != 0;
        let is_ours = result << 8 == 0 || self.sampler_at(result).is_ok();
        ensure!(command <= MAP && is_ours, "the last word of its stack is in use");
        let mut diversions = bootstrap.of_symbols(memory, &self.start.files, &self.functions);
        diversions.extend(self.diversions(&self.start.files, true));
        self.force.run(pid, memory, bootstrap.state, |memory| {
            bootstrap.write_code(memory)?;
            diversions.iter().try_for_each(|it| it.write(memory))
        })?;
        if result == 0 || has_failed(result) {
            memory.write(bootstrap.state + ERROR_BYTE as u64, &[0])?;
            self.command(MAP)?;
        }
        let (mut plugins, mut looked) = (self.later_files()?, Instant::now());
        wait_until(waiting, || {
            // Only one that has stayed all this time, since its slots are written without a lock.
            if looked.elapsed() > PLUGINS_AFTER {
                let mut lasting = self.later_files()?;
                let before = std::mem::replace(&mut plugins, lasting.clone());
                looked = Instant::now();
                lasting.retain(|it| before.iter().any(|old| old.dynamic == it.dynamic));
                // An allocator's symbols are as they were, and may have been bound meanwhile.
                let mut more = self.diversions(&self.start.files, true);
                more.extend(self.diversions(&lasting, false));
                let write = |memory: &Memory| more.iter().try_for_each(|it| it.write(memory));
                (!more.is_empty())
                    .then(|| self.force.run(pid, memory, bootstrap.state, write))
                    .transpose()?;
            }
            Ok(self.state()?.1 != 0)
        })?;
        let base = self.state()?.1;
        if has_failed(base) {
            let error = std::io::Error::from_raw_os_error(base.to_le_bytes()[ERROR_BYTE].into());
            bail!("it could not map the sampler: {error}");
        }
        let (code, control) = self.sampler_at(base)?;
        image.fill(pid, &code, loader.variable)?;
        let [try_lock, unlock] = self.functions.mutex_functions.unwrap_or_default();
        let setup = Setup {
            version: VERSION,
            function_count: self.functions.wrapped.len() as u64,
            main_stack_top: self.main_stack_top,
            files_of_start: self.start.entries as u64,
            loader_lock: loader.lock.unwrap_or(0),
            try_lock,
            unlock,
        };
        control.set_up(memory, setup, &image.with_entry_points(base, &self.functions.wrapped)?)?;
        self.command(ENTER)?;
        Ok(control)
    }

    /// An allocator's calls to itself come while it holds its locks, and so are left alone. So is
    /// a slot that would differ from a variable with which it is compared.
    fn diversions(&self, files: &[Loaded], are_of_start: bool) -> Vec<Diversion> {
        let is_allocator = |index| are_of_start && self.functions.allocators.contains(&index);
        let others = files.iter().enumerate().filter(|(index, file)| {
            !is_allocator(*index) && !self.comparing.contains(&file.dynamic)
        });
        others.flat_map(|(_, file)| self.bootstrap.of_slots(&self.memory, file)).collect()
    }

    fn later_files(&self) -> Result<Vec<Loaded>> {
        patiently(|| self.loader.later_files(&self.memory, self.start.entries))
    }

    /// Leads all calls to the wrappers. The triggers' own slots come in the last batch.
    fn redirect(&self, control: Control, waiting: Waiting) -> Result<()> {
        let mut apply = |patches: &[Patch<u64>]| {
            checks::tracers(self.info.pid)?;
            self.check_filters()?;
            control.queue(&self.memory, patches)?;
            wait_until(waiting, || control.is_idle(&self.memory))
        };
        apply(&[])?;
        let mut symbols = self.slots(control)?.of_symbols(&self.start.files)?;
        if !symbols.is_empty() {
            // A library that is being loaded may have got the old addresses.
            let executable = self.loader.lock.map(|_| self.start.files[0].dynamic);
            symbols.extend(executable.map(|unloadable| Patch { unloadable, ..Patch::default() }));
            apply(&symbols)?;
            std::thread::sleep(BINDING_TIME);
        }
        apply(&self.slots_to_replace(control)?)?;
        let later = self.later_files()?;
        let calls_unwrapped = |file: &Loaded| {
            let imports = file.elf().imports(|name| self.functions.unwrapped.contains(name));
            imports.iter().flatten().any(|it| matches!(it.1, Import::Named(true, None)))
        };
        control.set_ready(&self.memory, self.start.files.iter().chain(&later).any(calls_unwrapped))
    }

    fn slots(&self, control: Control) -> Result<Slots<'_>> {
        let (wrappers, triggers) = (control.wrappers(&self.memory)?, &self.bootstrap.triggers);
        Slots::new(self.info.pid, &self.memory, &self.functions, wrappers, triggers)
    }

    fn slots_to_replace(&self, control: Control) -> Result<Vec<Patch<u64>>> {
        let (slots, mut patches) = (self.slots(control)?, Vec::new());
        // These come first, since the sampler may have to come back for the loader's lock.
        for file in self.later_files()? {
            let unloadable = self.loader.lock.map_or(0, |_| file.dynamic);
            patches.extend(
                slots.of_data(&file, false)?.into_iter().map(|it| Patch { unloadable, ..it }),
            );
        }
        for (index, file) in self.start.files.iter().enumerate() {
            patches.extend(slots.of_data(file, self.functions.allocators.contains(&index))?);
        }
        Ok(patches)
    }
}

fn wait_until(waiting: Waiting, mut is_done: impl FnMut() -> Result<bool>) -> Result<()> {
    let begun = Instant::now();
    while !is_done()? {
        waiting(begun.elapsed())?;
        let nap =
            (begun.elapsed() / 8).clamp(Duration::from_micros(200), Duration::from_millis(50));
        std::thread::sleep(nap);
    }
    Ok(())
}
