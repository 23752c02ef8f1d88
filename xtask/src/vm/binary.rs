//! Which `memprofd` a test runs.

use std::path::{self, PathBuf};

use anyhow::Result;

use crate::command::CommandExt;
use crate::workspace::Workspace;

#[derive(clap::Args)]
pub struct Binary {
    /// Test this binary instead of the dev build
    #[arg(long, value_name = "PATH")]
    memprofd: Option<PathBuf>,
}

impl Binary {
    pub fn path(&self, workspace: &Workspace) -> Result<PathBuf> {
        if let Some(given) = &self.memprofd {
            return Ok(path::absolute(given)?);
        }
        workspace.cargo("build").args(["--package", "memprofd"]).run()?;
        Ok(workspace.target_dir.join("debug/memprofd"))
    }
}
