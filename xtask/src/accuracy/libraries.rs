//! The C sources of real programs, which cargo fetches in the crates that bundle them.

use std::fs;
use std::path::PathBuf;

use anyhow::Result;

use super::cache::Cache;
use crate::command::CommandExt;
use crate::workspace::Workspace;

pub struct Library {
    package: &'static str,
    version: &'static str,
    /// The path within the crate.
    folder: &'static str,
    /// Source files in the directory that are not part of the library.
    left_out: &'static [&'static str],
    pub defines: &'static [&'static str],
}

pub const SQLITE: Library = Library {
    package: "libsqlite3-sys",
    version: "0.41.0",
    folder: "sqlite3",
    left_out: &["wasm32-wasi-vfs.c"],
    defines: &["-DSQLITE_THREADSAFE=0", "-DSQLITE_OMIT_LOAD_EXTENSION"],
};

pub const LUA: Library = Library {
    package: "lua-src",
    version: "551.1.1",
    folder: "lua-5.4.9",
    left_out: &[],
    // Otherwise hashing and sorting depend on addresses and on the time.
    defines: &["-DLUA_USE_POSIX", "-Dluai_makeseed(L)=0", "-Dl_randomizePivot()=0"],
};

pub struct Fetched {
    pub folder: PathBuf,
    pub sources: Vec<PathBuf>,
}

impl Library {
    pub fn fetch(&self, workspace: &Workspace, cache: &Cache) -> Result<Fetched> {
        let Self { package, version, .. } = self;
        let manifest = format!(
            "[workspace]\n\
             [package]\nname = 'sources'\nedition = '2024'\n\
             [lib]\npath = 'none.rs'\n\
             [dependencies]\n{package} = {{ version = '={version}', default-features = false }}\n"
        );
        let project = cache.get(package, &[manifest.as_bytes()], |project| {
            fs::create_dir(project)?;
            fs::write(project.join("Cargo.toml"), &manifest)?;
            let mut vendor = workspace.cargo("vendor");
            vendor.current_dir(project).arg("--respect-source-config").capture().map(drop)
        })?;

        let folder = project.join("vendor").join(package).join(self.folder);
        let mut sources = workspace.files(&folder)?;
        sources.retain(|file| {
            file.extension().is_some_and(|extension| extension == "c")
                && !self.left_out.iter().any(|name| file.ends_with(name))
        });
        Ok(Fetched { folder, sources })
    }
}
