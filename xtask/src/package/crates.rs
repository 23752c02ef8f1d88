//! The licences of the crates that are compiled into memprofd.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::PathBuf;

use anyhow::{Context, Result};
use serde::Deserialize;

use crate::command::CommandExt;
use crate::workspace::Workspace;

pub const FILE: &str = "CRATE-LICENSES";

const PLATFORM: &str = "x86_64-unknown-linux-gnu";
const PREFIXES: [&str; 5] = ["COPYING", "COPYRIGHT", "LICENCE", "LICENSE", "NOTICE"];

#[derive(Deserialize)]
struct Metadata {
    packages: Vec<Crate>,
}

#[derive(Deserialize)]
struct Crate {
    name: String,
    version: String,
    license: Option<String>,
    /// `None` for our own.
    source: Option<String>,
    manifest_path: PathBuf,
}

/// A list of the crates, and then each distinct text under the names of the crates that ship it.
pub fn licences(workspace: &Workspace) -> Result<String> {
    let (mut list, mut texts) = (String::new(), BTreeMap::<String, BTreeSet<String>>::new());
    for Crate { name, version, license, manifest_path, .. } in linked(workspace)? {
        list += &format!("{name} {version}: {}\n", license.as_deref().unwrap_or("see below"));
        for entry in fs::read_dir(manifest_path.parent().context("a file has a folder")?)? {
            let entry = entry?;
            let file_name = entry.file_name().to_string_lossy().to_uppercase();
            if entry.path().is_file() && PREFIXES.iter().any(|it| file_name.starts_with(it)) {
                let text = String::from_utf8_lossy(&fs::read(entry.path())?).into_owned();
                texts.entry(text).or_default().insert(name.clone());
            }
        }
    }
    let sections = texts.into_iter().map(|(text, names)| {
        format!("\n==== {} ====\n\n{}\n", Vec::from_iter(names).join(", "), text.trim_end())
    });
    Ok(list + &String::from_iter(sections))
}

fn linked(workspace: &Workspace) -> Result<Vec<Crate>> {
    let mut tree = workspace.cargo("tree");
    tree.args(["--locked", "--package=memprofd", "--edges=normal,no-proc-macro", "--prefix=none"]);
    let tree = tree.args(["--target", PLATFORM]).capture()?.stdout;
    let mut metadata = workspace.cargo("metadata");
    metadata.args(["--locked", "--format-version=1", "--filter-platform", PLATFORM]);
    let mut crates = serde_json::from_str::<Metadata>(&metadata.capture()?.stdout)?.packages;
    crates.retain(|it| {
        let words = [it.name.as_str(), &format!("v{}", it.version)];
        it.source.is_some() && tree.lines().any(|line| line.split(' ').take(2).eq(words))
    });
    Ok(crates)
}
