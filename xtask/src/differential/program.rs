//! A program's script in `fixtures/differential/programs`, and its cached build.

use std::fs;
use std::path::PathBuf;
use std::process::{Command, Stdio};

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use crate::command::CommandExt;
use crate::workspace::Workspace;

const STEP: &str = "fixtures/differential/step";
const SCRIPTS: &str = "fixtures/differential/programs";

#[derive(Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Workload {
    Full,
    /// A workload that starts few processes.
    Small,
}

impl Workload {
    pub fn name(self) -> &'static str {
        match self {
            Self::Full => "full",
            Self::Small => "small",
        }
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Program {
    pub name: String,
    pub executable: PathBuf,
    step: PathBuf,
    built: PathBuf,
}

impl Program {
    pub fn names(workspace: &Workspace) -> Result<Vec<String>> {
        let scripts = workspace.files(SCRIPTS)?;
        let name = |script: &PathBuf| Some(script.file_stem()?.to_str()?.to_owned());
        Ok(scripts.iter().filter_map(name).collect())
    }

    pub fn build(workspace: &Workspace, name: &str) -> Result<Self> {
        let mut program = Self {
            name: name.to_owned(),
            executable: PathBuf::new(),
            step: workspace.root.join(STEP),
            built: workspace.target_dir.join("differential").join(name),
        };
        let script = fs::read_to_string(workspace.root.join(SCRIPTS).join(format!("{name}.sh")))?;
        let inputs = script + &program.step("describe_inputs").capture()?.stdout;
        let stamp = program.built.join("inputs");
        if !fs::read_to_string(&stamp).is_ok_and(|earlier| earlier == inputs) {
            if program.built.exists() {
                fs::remove_dir_all(&program.built)?;
            }
            fs::create_dir_all(&program.built)?;
            program.step("build").current_dir(&program.built).capture()?;
            fs::write(stamp, inputs)?;
            // This runs as root, and the folder's owner must still be able to clean it.
            let mut chown = Command::new("chown");
            chown.args(["--recursive", "--reference"]).arg(&workspace.target_dir);
            chown.arg(workspace.target_dir.join("differential")).run()?;
        }
        let executable = program.step("executable").capture()?.stdout;
        program.executable = fs::canonicalize(&executable)
            .with_context(|| format!("{executable} is missing; run scripts/install-test-tools"))?;
        Ok(program)
    }

    /// The caller's environment is left out: it could name another python, a proxy or a preload.
    pub fn step(&self, step: &str) -> Command {
        let mut command = Command::new("/bin/bash");
        command.arg(&self.step).args([&self.name, step]).stdin(Stdio::null());
        command.env_clear().env("PATH", "/usr/sbin:/usr/bin:/sbin:/bin").env("LC_ALL", "C.UTF-8");
        command.env("BUILT", &self.built);
        command
    }
}
