//! A CPython interpreter in a file and in a process, and the reading of its code objects from outside.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use profiler_common::python::{self, Code, Description, LAYOUTS, Layout, Memory, View};
use profiler_common::slot::PythonRuntime;
use profiler_profile::elf::Symbol;
use profiler_profile::snapshot::Python;

use super::{MappedFile, Mapping, environment, proc_path};

/// Every version defines this. Each file's symbols are read anyway, so only those with it are searched.
pub const PYTHON_SYMBOL: &[u8] = b"PyGILState_GetThisThreadState";

#[derive(Clone, Copy, Debug, Default)]
pub struct PythonBuild {
    /// 0 before 3.11.
    hex_version: u32,
    is_free_threaded: bool,
    /// The address that the file gives `_PyRuntime`, and the index of the layout, if that is known.
    runtime: Option<(u64, usize)>,
}

impl PythonBuild {
    pub fn read(file: &MappedFile) -> Self {
        let (names, mut found) = (["Py_Version", "PyCode_Type", "_PyRuntime"], [None; 3]);
        let note = |symbol: Symbol| {
            let place = names.iter().zip(&mut found).find(|it| it.0.as_bytes() == symbol.name);
            place.into_iter().for_each(|it| *it.1 = Some(symbol.vaddr));
        };
        let _a_damaged_table_has_none = file.for_each_symbol(note);
        let ([version_at, type_at, runtime], mut version, mut code_type) =
            (found, [0u64], [0u64; 8]);
        let read = |at: Option<u64>, into: &mut [u64]| {
            file.elf.read_at(at?, bytemuck::cast_slice_mut(into))
        };
        let is_read = read(version_at, &mut version).and_then(|()| read(type_at, &mut code_type));
        let layout = is_read.and_then(|()| Layout::find(version[0], &code_type));
        // This holds for a version with an unknown layout too.
        let is_free_threaded = file.elf.exports_any(|name| name == b"_Py_DecRefShared");
        Self { hex_version: version[0] as u32, is_free_threaded, runtime: runtime.zip(layout) }
    }

    pub fn describe(self, pid: u32) -> Python {
        let arguments = std::fs::read(proc_path(pid, "cmdline")).unwrap_or_default();
        let uses_malloc = asks_for_malloc(&environment(pid), &arguments);
        let Self { hex_version, is_free_threaded, runtime } = self;
        Python { hex_version, has_frames: runtime.is_some(), uses_malloc, is_free_threaded }
    }
}

fn asks_for_malloc(environment: &[u8], arguments: &[u8]) -> bool {
    let (mut words, mut ignores_environment) = (arguments.split(|&it| it == 0).skip(1), false);
    while let Some(letters) = words.next().and_then(|it| it.strip_prefix(b"-")) {
        // These take the rest of the word or the next one as a value, and the first two end the options.
        let end = letters.iter().position(|it| b"cmWX-".contains(it)).unwrap_or(letters.len());
        ignores_environment |= letters[..end].iter().any(|it| b"EI".contains(it));
        match letters[end..] {
            [b'c' | b'm', ..] => break,
            [b'W' | b'X'] => _ = words.next(),
            _ => {}
        }
    }
    !ignores_environment
        && environment.split(|&it| it == 0).any(|it| it.starts_with(b"PYTHONMALLOC=malloc"))
}

/// An interpreter whose layout is known, as one process has mapped it.
#[derive(Clone)]
pub struct Interpreter {
    pub file: Arc<MappedFile>,
    bias: u64,
    pub runtime: PythonRuntime,
}

impl Interpreter {
    /// `code` is a mapping of the file's code.
    pub fn new(build: PythonBuild, file: &Arc<MappedFile>, code: &Mapping) -> Option<Self> {
        let ((runtime, layout), first) = (build.runtime?, file.elf.segments.first()?);
        let bias = code.bias().wrapping_add(first.file_offset.wrapping_sub(first.vaddr));
        let runtime = PythonRuntime::new(runtime.wrapping_add(bias), layout);
        Some(Self { file: Arc::clone(file), bias, runtime })
    }

    pub fn reader(&self, pid: u32) -> CodeReader<'_> {
        CodeReader {
            interpreter: self,
            memory: File::open(proc_path(pid, "mem")).ok(),
            buffer: [0; 32],
        }
    }
}

pub struct CodeReader<'a> {
    interpreter: &'a Interpreter,
    memory: Option<File>,
    buffer: [u64; 32],
}

impl CodeReader<'_> {
    /// Gives the pieces of a description, unless other code has come to that address.
    pub fn pieces(&mut self, address: u64, id: u64) -> Option<Vec<(Code, Vec<u8>)>> {
        let layout = &LAYOUTS[self.interpreter.runtime.layout()];
        let is_there =
            |reader: &mut Self| (python::identify(reader, layout, address)? == id).then_some(());
        is_there(self)?;
        let (mut description, mut pieces) = (Description::default(), Vec::new());
        description.read(self, layout, address, id)?;
        while let Some(source) = description.next_piece() {
            let mut bytes = vec![0; description.code.piece_bytes.into()];
            self.read(source, &mut bytes)?;
            pieces.push((description.code, bytes));
        }
        is_there(self).map(|()| pieces)
    }

    /// Up to 3.12, some modules' code is compiled into the file, and so outlasts the process.
    fn read(&self, address: u64, into: &mut [u8]) -> Option<()> {
        let Interpreter { file, bias, .. } = self.interpreter;
        let from_memory = self.memory.as_ref().and_then(|it| it.read_exact_at(into, address).ok());
        from_memory.or_else(|| file.elf.read_at(address.wrapping_sub(*bias), into))
    }
}

impl Memory for CodeReader<'_> {
    fn view(&mut self, address: u64, bytes: u8) -> Option<View<'_>> {
        let mut buffer = [0; 32];
        self.read(address, &mut bytemuck::bytes_of_mut(&mut buffer)[..bytes.into()])?;
        self.buffer = buffer;
        // SAFETY: the buffer is aligned, and larger than any view.
        Some(unsafe { View::new(self.buffer.as_ptr()) })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn malloc_is_used_only_if_the_variable_is_set_and_not_ignored() {
        let asks = |value: &str, arguments: &str| {
            let environment = format!("A=1\0PYTHONMALLOC={value}\0");
            asks_for_malloc(environment.as_bytes(), arguments.replace(' ', "\0").as_bytes())
        };
        assert!(
            asks("malloc", "python3 app.py -I")
                && asks("malloc_debug", "python3 -u -Werror::ImportWarning")
        );
        assert!(!asks("pymalloc", "python3") && !asks("malloc", "python3 -u -sE app.py"));
        assert!(asks("malloc", "python3 -mapp -I") && !asks("malloc", "python3 -W ignore -I"));
    }
}
